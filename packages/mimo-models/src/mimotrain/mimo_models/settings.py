"""The `model` section of a config: one description for every layout. Imports no torch."""

import json
from typing import Annotated, Self

from pydantic import Field, model_validator

from .errors import ModelError as ModelError
from .families.base.encoder_settings import EncoderSettings as EncoderSettings
from .families.base.exported_classes import has_exported_projector
from .families.base.language import LanguageFamily
from .families.base.language_settings import LanguageSettings as LanguageSettings
from .families.base.native import transformer_splits
from .families.base.towers import ReplicatedTower
from .families.base.whole import WholeFamily
from .huggingface.export_sources import with_module_sources
from .huggingface.files import is_at_hand, read_config
from .huggingface.module_folders import projector_width
from .module_settings import Settings
from .roles import PreparesInputs, SteersTraining


class ModelSettings(Settings):
    """A language model and any number of encoders."""

    from_pretrained: SteersTraining[Annotated[str, Field(min_length=1)] | None] = None
    """A whole model, or any export. Short for the from_pretrained of language, and of encoders.image or the export's
    encoders."""
    language: LanguageSettings
    """The language model."""
    encoders: PreparesInputs[dict[str, EncoderSettings]] = Field(default={})
    """Encoders, under names of your choice. None gives a text model. An item's tokens follow their order."""

    @model_validator(mode="before")
    @classmethod
    def _share_source(cls, values: object) -> object:
        values = with_module_sources(values) if isinstance(values, dict) else values
        if not (isinstance(values, dict) and values.get("from_pretrained")):
            return values

        def sourced(module: object) -> object:
            return {"from_pretrained": values["from_pretrained"]} | module if isinstance(module, dict) else module

        encoders = values.get("encoders") or {}
        if isinstance(encoders, dict):
            encoders = encoders | {"image": sourced(encoders.get("image") or {})}
        return values | {"language": sourced(values.get("language") or {}), "encoders": encoders}

    def module(self, name: str) -> LanguageSettings | EncoderSettings:
        return self.language if name == "language" else self.encoders[name]

    def feature_width(self, name: str) -> int:
        """Returns the width of the encoder `name`'s rows: the embedding's part, then each of its deepstack levels."""
        return (1 + self.encoders[name].family.deepstack_levels) * self.language.hidden_size

    def check_pretrained(self, *, download: bool = True) -> None:
        """Raises unless each module is the pretrained model that it names. Without `download`, only if it is local."""
        modules = {"model.language": self.language, **{f"model.encoders.{n}": e for n, e in self.encoders.items()}}
        for key, module in modules.items():
            if module.from_pretrained and (download or is_at_hand(module.from_pretrained)):
                module.check_pretrained(key)

    def has_pretrained_projector(self, name: str) -> bool:
        """Tells whether an encoder comes from a model or an export whose projector has the shape of this one's."""
        encoder = self.encoders[name]
        if not (source := encoder.from_pretrained):
            return False
        if projector_width(read_config(source)) != self.language.hidden_size:
            return False
        theirs = encoder.read_pretrained(source).get("projector")
        return has_exported_projector(encoder) or bool(
            theirs and encoder.projector.model_dump(include=set(theirs)) == theirs
        )

    @property
    def bidirectional_media(self) -> tuple[str, ...]:
        """The encoders whose placeholders the language model lets see the rest of their image."""
        return tuple(name for name, each in self.encoders.items() if each.type in self.language.family.sees_ahead_in)

    @property
    def needed_tokens(self) -> tuple[str, ...]:
        """The special tokens that the tokenizer must have for the model to be one of transformers' whole classes."""
        pairs = ((whole, encoder) for whole in WholeFamily.registry.values() for encoder in self.encoders.values())
        return tuple(token for whole, encoder in pairs for token in whole.needed_tokens(self.language, encoder))

    @property
    def user_classes(self) -> dict[str, str]:
        """The classes of the user's that the model names, by their keys in a config."""
        types = {f"model.encoders.{name}.type": encoder.type for name, encoder in self.encoders.items()}
        types |= {f"model.encoders.{name}.projector.type": e.projector.type for name, e in self.encoders.items()}
        return {key: kind for key, kind in types.items() if ":" in kind}

    @property
    def has_own_buffers(self) -> bool:
        """Whether a module may have buffers that do not follow from its settings, and that a checkpoint must hold."""
        return bool(self.user_classes or self.language.family.buffer_names)

    @property
    def remote_code(self) -> list[str]:
        """The classes that the pretrained language model brings along, and that building it would run."""
        return self.language.family.remote_code

    def split_sizes(self, name: str) -> dict[str, int]:
        """Returns the sizes that tensor parallelism splits in the module called `name`, by their keys."""
        if name == "language":
            return self.language.family.split_sizes()
        encoder, key = self.encoders[name], f"model.encoders.{name}"
        if isinstance(encoder.family, ReplicatedTower):
            return {}
        sizes = transformer_splits(key, encoder, encoder.family.block.sublayers)
        return sizes | {f"{key}.projector's width, model.language.hidden_size": self.language.hidden_size}

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        for name in self.encoders:
            if name == "language" or not name.replace("-", "_").isidentifier():
                raise ValueError(f"an encoder cannot be named {name!r}: use letters, digits, _ and -, not 'language'")
            if (levels := self.encoders[name].family.deepstack_levels) > self.language.num_layers:
                raise ValueError(
                    f"the encoder {name} has {levels} deepstack levels, each of which is added after a block of its "
                    f"own, but model.language.num_layers is {self.language.num_layers}"
                )
        if self.language.frozen and all(e.frozen and e.projector.frozen for e in self.encoders.values()):
            raise ValueError("every module is frozen, so there is nothing to train")
        return self

    @model_validator(mode="after")
    def _check_media_in_second_tier(self) -> Self:
        """That tier takes placeholders as text, which is not what some pretrained models do with their own tower's."""
        model_type = json.loads(self.language.transformers_config or "{}").get("model_type")
        if native := LanguageFamily.by_model_type().get(model_type):
            for name, encoder in self.encoders.items():
                sees_ahead = encoder.type in native.sees_ahead_in
                if sees_ahead or (native.mrope_section and encoder.family.media_class.mrope):
                    need = "attention in both directions" if sees_ahead else "M-RoPE positions"
                    raise ValueError(
                        f"the tokens of the encoder {name} need {need} in this model, which architecture "
                        f"transformers cannot give them. Use architecture {native.name}"
                    )
        return self

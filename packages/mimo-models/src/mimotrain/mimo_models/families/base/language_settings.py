"""A language model's settings."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...any_decoder.config import read_settings
from ...any_decoder.family import TransformersFamily
from ...errors import ModelError, UnsupportedOption, require
from ...huggingface.files import read_config
from ...huggingface.module_folders import RecordedLanguage
from ...lazy import PreTrainedConfig
from ...lora import AdaptableSettings, LinearLayer, LoraSettings, check_targets
from ...module_settings import merged
from ...roles import ChangesFunction, ShapesWeights, SteersTraining, UsersChoice
from ...sublayers.attention import AttentionSettings
from ...sublayers.delta_net import DeltaNetSettings
from ...sublayers.experts import ExpertSettings
from ...sublayers.latent_attention import LatentAttentionSettings
from .decoder import DecoderFamily
from .language import LanguageFamily
from .rope_scaling import RopeScaling
from .whole import WholeFamily


def _check_architecture(name: str) -> str:
    if name not in (known := [*sorted(LanguageFamily.registry), TransformersFamily.name]):
        raise ValueError(f"{name!r} is none of {', '.join(known)}")
    return name


class BlockKind(NamedTuple):
    linear_attention: bool
    experts: bool


class LanguageSettings(AdaptableSettings, AttentionSettings, DeltaNetSettings, ExpertSettings, LatentAttentionSettings):
    """The `model.language` section of a config."""

    architecture: ShapesWeights[Annotated[str, AfterValidator(_check_architecture)]] = "llama"
    """The model's family. docs/language-models.md lists them. transformers is any other causal decoder, and is what
    from_pretrained chooses if no native family fits."""
    transformers_config: ShapesWeights[str | None] = None
    """Under architecture transformers, the text of the model's config.json. from_pretrained fills it in."""
    num_query_groups: ShapesWeights[PositiveInt | None] = None
    """Key and value heads. Default: num_attention_heads."""
    kv_channels: ShapesWeights[PositiveInt | None] = None
    """Size of one head. Default: hidden_size / num_attention_heads."""
    rotary_base: ChangesFunction[PositiveFloat] = 10000.0
    """Base of the rotary position embedding."""
    rope_scaling: ChangesFunction[UsersChoice[RopeScaling | None]] = None
    """Stretches the rotary embedding. It may be added to a pretrained model that has none. Of a model's own, the
    factor may be changed."""
    rotary_percent: ChangesFunction[Annotated[float, Field(gt=0, le=1)] | None] = None
    """The share of each head that is rotated. Default: the family's."""
    mrope_section: ChangesFunction[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None] = None
    """For M-RoPE: how many frequencies follow time, height and width. Default: the family's proportions."""
    max_position_embeddings: SteersTraining[PositiveInt | None] = None
    """The context length that an export states, if it is more than data.seq_length."""
    vocab_size: ShapesWeights[PositiveInt | None] = None
    """Rows of the embedding that take part in the loss. Default: the tokenizer's size. A pretrained model's grows to
    that size."""
    make_vocab_size_divisible_by: SteersTraining[PositiveInt] = 128
    """Each rank's share of the embedding is padded to a multiple of this. Padding never affects a result."""
    share_embeddings_and_output_weights: ShapesWeights[bool] = True
    """Use the embedding as the output layer."""
    lora: ShapesWeights[UsersChoice[LoraSettings | None]] = None
    """Train low-rank adapters, and leave the rest of the language model as it is."""

    @classmethod
    def _completed(cls, values: dict[str, object]) -> dict[str, object]:
        source, architecture = values.get("from_pretrained"), values.get("architecture")
        has_sizes = all(name in values for name, field in cls.model_fields.items() if field.is_required())
        is_spelt_out = has_sizes and (architecture != TransformersFamily.name or values.get("transformers_config"))
        if source and isinstance(source, str) and not is_spelt_out:
            values = merged(cls.read_pretrained(source, architecture), values)
        given = values.get("rope_scaling")
        # Without a type, the keys are changes to the model's own scaling.
        is_partial = isinstance(given, dict) and "rope_type" not in given
        if (
            is_partial
            and source
            and isinstance(source, str)
            and (own := cls.read_pretrained(source).get("rope_scaling"))
        ):
            return merged({"rope_scaling": dict(own)}, values)
        return values

    @classmethod
    def read_pretrained(cls, source: str, architecture: object = None) -> dict[str, Any]:
        """Reads a model as a native family if one fits, unless `architecture` decides the tier."""
        config = read_config(source)
        objection = cls.native_objection(config)
        is_native = architecture != TransformersFamily.name if architecture else not objection
        if is_native:
            return super().read_pretrained(source)
        try:
            return read_settings(source) | {"architecture": TransformersFamily.name}
        except UnsupportedOption as error:
            if objection and not architecture and config.model_type in WholeFamily.registry:
                return super().read_pretrained(source)  # Its refusal names the option.
            wholes = f" Of multimodal models, these are read: {', '.join(sorted(WholeFamily.registry))}."
            raise ModelError(f"{source} has {error}{wholes if 'text_config' in config.sub_configs else ''}") from None

    def stated_by(self, source: str) -> dict[str, Any]:
        return self.read_pretrained(source, self.architecture)

    @classmethod
    def native_objection(cls, config: PreTrainedConfig) -> str | None:
        """Tells why no native family takes a model, if none does."""
        if config.model_type not in {*LanguageFamily.by_model_type(), *WholeFamily.registry}:
            return f"no native family has the model_type {config.model_type}"
        try:
            cls._read(config)
        except UnsupportedOption as error:
            return f"for its native family, it has {str(error).removesuffix('.')}"
        return None

    @classmethod
    def _read(cls, config: PreTrainedConfig) -> dict[str, object]:
        families, wholes = LanguageFamily.by_model_type(), WholeFamily.registry
        require("model_type", config.model_type, sorted({*families, *wholes}))
        text = config.get_text_config()
        require("model_type", text.model_type, sorted(families))
        # transformers goes by the outer config. The inner one may hold its class's default.
        tied = bool(getattr(config, "tie_word_embeddings", False))
        values = families[text.model_type].read(text) | RecordedLanguage.read(config)
        return values | {"share_embeddings_and_output_weights": tied}

    def _free_keys(self, pretrained: Mapping[str, object]) -> set[str]:
        keys, stored_vocab_size = {"max_position_embeddings"}, pretrained["vocab_size"]
        if self.vocab_size and isinstance(stored_vocab_size, int) and self.vocab_size > stored_vocab_size:
            keys.add("vocab_size")
        # Adding a scaling, or changing its factor, is how a model's context is made longer.
        ours, theirs = self.rope_scaling, pretrained.get("rope_scaling")
        if ours and isinstance(theirs, RopeScaling):
            ours = ours.model_copy(update={"factor": theirs.factor})
        if theirs is None or ours == theirs:
            keys.add("rope_scaling")
        return keys

    @property
    def family(self) -> DecoderFamily:
        return _family(self)

    @property
    def native(self) -> LanguageFamily:
        """The family, for code that only a native one reaches."""
        assert isinstance(self.family, LanguageFamily)
        return self.family

    def _family_uses(self, key: str) -> bool:
        return key in self.family.keys

    @property
    def head_size(self) -> int:
        return self.latent_head_size or self.kv_channels or super().head_size

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """The channels at the start of each head that are rotated, or under latent attention at its end."""
        if self.latent_head_size:
            return self.qk_pos_emb_head_dim
        return int(self.head_size * (self.rotary_percent or self.family.rotary_percent))

    @property
    def mrope_sections(self) -> tuple[int, int, int] | None:
        """The frequencies that follow time, height and width, or None if a token has a single position."""
        if not (usual := self.family.mrope_section):
            return None
        count = self.rotary_size // 2
        height, width = (count * share // sum(usual) for share in usual[1:])
        return self.mrope_section or (count - height - width, height, width)

    @property
    def blocks(self) -> list[BlockKind]:
        """A summary of `family.blocks`."""
        return [BlockKind(self.has_delta_net(index), self.has_experts(index)) for index in range(self.num_layers)]

    @property
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return self.family.linear_layers

    @property
    def derived(self) -> dict[str, object]:
        rotary_percent = self.rotary_percent or self.family.rotary_percent
        rotary = {"rotary_percent": rotary_percent, "mrope_section": self.mrope_sections}
        return super().derived | rotary | self.family.window_settings

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.family.check()
        if self.lora and self.lora.targets and not self.family.remote_code:
            check_targets(self.family.linear_layers, self.lora)
        return self


@functools.lru_cache(maxsize=16)  # A search for layouts asks for the same blocks' costs thousands of times.
def _family(settings: LanguageSettings) -> DecoderFamily:
    return LanguageFamily.registry.get(settings.architecture, TransformersFamily)(settings)

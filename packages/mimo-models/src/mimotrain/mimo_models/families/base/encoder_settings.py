"""The settings of an encoder and its projector."""

import contextlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, field_validator, model_validator

from ...errors import require
from ...huggingface.module_folders import OWN_CLASS, RecordedEncoder
from ...lazy import PreTrainedConfig
from ...lora import AdaptableSettings, LinearLayer, LoraSettings, check_targets
from ...module_settings import Settings, merged
from ...roles import ChangesFunction, PreparesInputs, SetsUpRun, ShapesWeights, UsersChoice
from .encoder import Activation, EncoderFamily
from .exported_classes import with_exported_options
from .towers import EncoderWithProjector, PublishedEncoder, TowerWithProjector
from .user_code import CLASS_FORM, is_class_name, name_of
from .whole import WholeFamily


def _as_json(value: object, *, reads_text: bool = False) -> object:
    """Returns a mapping with lists for its tuples and, under `reads_text`, with the number that any text spells."""
    if isinstance(value, dict):
        return {key: _as_json(item, reads_text=reads_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, reads_text=reads_text) for item in value]
    if reads_text and isinstance(value, str):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower(), parse_constant=str), int | float):
                return parsed
    return value


TypeName = Annotated[str, BeforeValidator(name_of)]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_as_json)]
ProcessorOptions = Annotated[dict[str, JsonValue], BeforeValidator(partial(_as_json, reads_text=True))]
"""No processor takes a number or a truth value as text, and "false" would count as true."""
NO_SIZES = {"num_layers": 1, "hidden_size": 1, "num_attention_heads": 1}


class ProjectorSettings(Settings):
    """Maps an encoder's features to the language model's width."""

    type: ShapesWeights[TypeName] = "mlp"
    """linear; mlp, which is two layers with a GELU between them; your own class, as FILE.py:CLASS; or one that the
    encoder's type brings, which is then the default."""
    pool: ShapesWeights[PositiveInt] = 1
    """Join n x n patches, or n audio frames, side by side into one token."""
    bias: ShapesWeights[bool] = True
    """Whether linear and mlp have biases."""
    options: ShapesWeights[Options] = Field(default={})
    """Keyword arguments for your own class."""
    frozen: SetsUpRun[bool] = False
    """Keep the weights as they are."""

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        families = EncoderFamily.registry.values()
        own = {each.projector_type for each in families if issubclass(each, EncoderWithProjector)}
        known = ["linear", "mlp", *sorted(own)]
        if not is_class_name(self.type) and self.type not in known:
            raise ValueError(f"type {self.type!r} is none of {', '.join(known)}, {CLASS_FORM}")
        if self.options and not is_class_name(self.type):
            raise ValueError(f"options do nothing for type {self.type}. Remove them")
        return self


class EncoderSettings(AdaptableSettings):
    """An entry of `model.encoders`: an encoder and its projector."""

    type: ShapesWeights[TypeName]
    """The encoder's family, which also gives the modality, or your own class as FILE.py:CLASS."""
    options: ShapesWeights[Options] = Field(default={})
    """Keyword arguments for your own class, or further values of the config of a tower of transformers'."""
    processor: PreparesInputs[ProcessorOptions] = Field(default={})
    """Keyword arguments for the model's own processor."""
    video_processor: PreparesInputs[ProcessorOptions] = Field(default={})
    """Keyword arguments for videos alone, such as fps and num_frames."""
    activation: ChangesFunction[Activation | None] = None
    """In the MLPs. Default: the type's own."""
    image_size: ShapesWeights[PositiveInt] = 224
    """Side of the square that images are resized to, in pixels."""
    patch_size: ShapesWeights[PositiveInt] = 16
    """Side of a patch, in pixels. Each patch becomes one token."""
    keep_class_token: ChangesFunction[UsersChoice[bool]] = False
    """Project CLIP's class token too, which is LLaVA's cls_patch."""
    pad_to_square: PreparesInputs[bool] = False
    """Pad an image with the mean colour before resizing it, so that none of it is cropped or stretched."""
    num_mel_bins: ShapesWeights[PositiveInt] = 80
    """Frequency bands of Whisper's spectrogram."""
    max_source_positions: ShapesWeights[Annotated[int, Field(ge=2)]] = 1500
    """Whisper's window, in tokens of 20 ms. Every clip is padded to it, and a longer one takes several."""
    feature_layer: ShapesWeights[UsersChoice[int]] = -1
    """The hidden state that is projected, counted as in transformers: -1 follows the last block, -2 the one before."""
    projector: UsersChoice[ProjectorSettings] = Field(default_factory=ProjectorSettings)
    """The projector."""
    lora: SetsUpRun[LoraSettings | None] = None
    """Train low-rank adapters in the tower's blocks, and leave the rest of the tower as it is. The projector follows
    its own frozen."""

    @field_validator("type")
    @classmethod
    def _check_type(cls, name: str) -> str:
        return name if is_class_name(name) else EncoderFamily.check_name(name)

    @classmethod
    def _completed(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "num_layers" not in values:  # Otherwise they are spelt out, as stored ones are.
            values = with_exported_options(values)
        if is_class_name(str(name_of(values.get("type")))):
            return NO_SIZES | values  # A user's class does not need them, since it takes `options`.
        values = super()._completed(values)
        family = EncoderFamily.registry.get(str(values.get("type")))
        return merged(family.defaults, values) if family else values

    @classmethod
    def _read(cls, config: PreTrainedConfig) -> dict[str, Any]:
        if config.model_type == OWN_CLASS:
            return RecordedEncoder.read(config)
        families, wholes = PublishedEncoder.by_model_type(), WholeFamily.registry
        require("model_type", config.model_type, sorted({*families, *wholes}))
        tower = getattr(config, "vision_config", config)
        require("model_type", tower.model_type, sorted(families))
        family, whole = families[tower.model_type], wholes.get(config.model_type)
        values = family.read(tower) | RecordedEncoder.read(tower)
        return values | whole.read_encoder(config, family.name) if whole else values

    def _free_keys(self, pretrained: dict[str, Any]) -> set[str]:
        return super()._free_keys(pretrained) | {"processor", "video_processor"}

    @property
    def family(self) -> EncoderFamily:
        return EncoderFamily.registry[CLASS_FORM if is_class_name(self.type) else self.type](self)

    @property
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return self.family.linear_layers

    @property
    def modality(self) -> Literal["image", "audio"]:
        return self.family.media_class.modality

    @property
    def has_own_projector(self) -> bool:
        """Whether the projector is of a kind that an encoder's family brings."""
        return self.projector.type not in ("linear", "mlp") and not is_class_name(self.projector.type)

    @property
    def tower_holds_projector(self) -> bool:
        """Whether the projector's weights are among those of the tower's class in transformers."""
        return self.has_own_projector and isinstance(self.family, TowerWithProjector)

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def positions(self) -> int:
        """The tokens that the blocks see for one item."""
        return self.family.positions

    @property
    def image_tokens(self) -> int:
        """The placeholders of an image at `image_size`."""
        side = self.image_size // self.patch_size
        return self.family.placeholders(side, side)

    @property
    def derived(self) -> dict[str, Any]:
        return super().derived | {"activation": self.activation or self.family.activation}

    @property
    def used_layers(self) -> int:
        """Blocks up to the feature layer. Later ones are never built."""
        return self.feature_layer % (self.num_layers + 1)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        _ = self.head_size  # It raises unless the heads divide the width.
        family = self.family
        family.check()
        if self.has_own_projector and not (isinstance(family, EncoderWithProjector) and family.uses_own_projector):
            raise ValueError(f"projector.type {self.projector.type} does not go with type {self.type}")
        if self.keep_class_token and self.projector.pool > 1:
            raise ValueError("keep_class_token does not go with projector.pool, which joins patches alone")
        if self.patch_size > self.image_size:
            raise ValueError(f"patch_size {self.patch_size} is larger than image_size {self.image_size}")
        if not 1 <= abs(self.feature_layer) <= self.num_layers:
            raise ValueError(
                f"feature_layer {self.feature_layer} names no block: use 1 to {self.num_layers}, "
                f"or -1 to -{self.num_layers}"
            )
        if self.lora:
            check_targets(self.linear_layers, self.lora)
        return self

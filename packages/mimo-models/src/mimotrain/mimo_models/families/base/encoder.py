"""An encoder's settings, and what its family declares."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from .family import ModuleFamily, require
from .settings import Settings, TransformerSettings
from .whole import WholeFamily

if TYPE_CHECKING:
    from torch import Tensor

Activation = Literal["quick_gelu", "gelu", "gelu_pytorch_tanh"]


class ProjectorSettings(Settings):
    """Maps an encoder's features to the language model's width."""

    type: Literal["linear", "mlp"] = "mlp"
    """One linear layer, or two with a GELU between them."""
    frozen: bool = False
    """Keep the weights as they are."""


class EncoderSettings(TransformerSettings):
    """An entry of `model.encoders`: an encoder and its projector."""

    type: str
    """The encoder's family, which also gives the modality. docs/pretrained.md lists them."""
    activation: Activation | None = None
    """In the MLPs. Default: the type's own."""
    image_size: PositiveInt = 224
    """Side of the square that images are resized to, in pixels."""
    patch_size: PositiveInt = 16
    """Side of a patch, in pixels. Each patch becomes one token."""
    keep_class_token: bool = False
    """Project CLIP's class token too, which is LLaVA's cls_patch."""
    pad_to_square: bool = False
    """Pad an image with the mean colour before resizing it, so that none of it is cropped or stretched."""
    num_mel_bins: PositiveInt = 80
    """Frequency bands of Whisper's spectrogram."""
    max_source_positions: Annotated[int, Field(ge=2)] = 1500
    """Whisper's window, in tokens of 20 ms. Every clip is padded to it, and a longer one is a bad record."""
    feature_layer: int = -1
    """The hidden state that is projected, counted as in transformers: -1 follows the last block, -2 the one before."""
    projector: ProjectorSettings = ProjectorSettings()
    """The projector."""

    @field_validator("type")
    @classmethod
    def _check_type(cls, name: str) -> str:
        return EncoderFamily.check_name(name)

    @classmethod
    def _read(cls, config: Any) -> dict[str, Any]:
        families, wholes = EncoderFamily.by_model_type(), WholeFamily.by_model_type()
        require("model_type", config.model_type, sorted({*families, *wholes}))
        tower = getattr(config, "vision_config", config)
        require("model_type", tower.model_type, sorted(families))
        values = families[tower.model_type].read(tower)
        whole = wholes.get(config.model_type)
        return values | whole.read_encoder(config, values) if whole else values

    def _free_keys(self, pretrained: dict[str, Any]) -> set[str]:
        return {"feature_layer", "keep_class_token"}

    @property
    def family(self) -> "EncoderFamily":
        return EncoderFamily.registry[self.type](self)

    @property
    def modality(self) -> Literal["image", "audio"]:
        return self.family.modality

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def positions(self) -> int:
        """The tokens that the blocks see for one item."""
        return self.family.positions

    @property
    def image_tokens(self) -> int:
        return self.patches + self.keep_class_token

    @property
    def derived(self) -> dict[str, Any]:
        return super().derived | {"activation": self.activation or self.family.activation}

    @property
    def used_layers(self) -> int:
        """Blocks up to the feature layer. Later ones are never built."""
        return self.feature_layer % (self.num_layers + 1)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        _ = self.head_size
        self.family.check()
        if self.patch_size > self.image_size:
            raise ValueError(f"patch_size {self.patch_size} is larger than image_size {self.image_size}")
        if not 1 <= abs(self.feature_layer) <= self.num_layers:
            raise ValueError(
                f"feature_layer {self.feature_layer} names no block: use 1 to {self.num_layers}, "
                f"or -1 to -{self.num_layers}"
            )
        return self


class EncoderFamily(ModuleFamily[EncoderSettings]):
    """An encoder: a stem that turns an item into tokens, then pre-norm blocks with LayerNorm and biases."""

    registry: ClassVar[dict[str, type["EncoderFamily"]]] = {}
    modality: ClassVar[Literal["image", "audio"]]
    activation: ClassVar[Activation]
    """The default for the MLPs."""
    sampling_rate: ClassVar[int | None] = None
    """Samples per second, for audio."""

    @property
    def positions(self) -> int:
        """The tokens that the blocks see for one item."""
        raise NotImplementedError

    @property
    def dropped_tokens(self) -> int:
        """The tokens at the start of an item that are not projected."""
        return 0

    @property
    def has_final_norm(self) -> bool:
        """Whether a norm follows the feature layer."""
        return False

    @property
    def max_size(self) -> int | None:
        """The longest clip, in samples."""
        return None

    def count(self, size: int) -> int:
        """Returns the placeholders of one item. `size` is a clip's number of samples."""
        return self.positions - self.dropped_tokens

    def build_stem(self) -> Any:
        """Returns a module from the processor's tensors to [items, positions, width]."""
        raise NotImplementedError

    def stem_flops(self) -> int:
        """Returns the FLOPs of the stem's forward pass over one item."""
        raise NotImplementedError

    def stem_parameters(self) -> tuple[int, int]:
        """Returns how many of the stem's parameters can learn, and how many never do."""
        raise NotImplementedError

    def load_processor(self, source: str | None) -> Any:
        """Returns the processor of the pretrained model `source`, or else transformers' default for this family."""
        raise NotImplementedError

    def prepare(self, processor: Any, item: Any) -> dict[str, "Tensor"]:
        """Returns the input tensors for one RGB image, or for one mono clip at `sampling_rate`."""
        raise NotImplementedError

    def config(self) -> Any:
        """Returns transformers' config for this encoder, which ends at the feature layer."""
        raise NotImplementedError

    def build_exported(self) -> Any:
        """Returns the transformers model that an export of this encoder alone is saved as."""
        import transformers

        return transformers.AutoModel.from_config(self.config())

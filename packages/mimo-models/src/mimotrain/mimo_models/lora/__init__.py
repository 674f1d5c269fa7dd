"""Low-rank adapters. This file has their settings and names, and imports no torch.

`convert.py` adds them to a module that is built on megatron-core, and `plain.py` to a plain torch module. The layers
know nothing of them.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from ..errors import ModelError
from ..module_settings import Probability, Settings, TransformerSettings
from ..parameters.tensors import Shape
from ..roles import ChangesFunction, ShapesWeights, SteersTraining

LORA_A, LORA_B = ".lora_a", ".lora_b"
"""What follows a linear layer's logical name in those of its adapter's two matrices, [rank, in] and [out, rank]."""
LORA_ROWS = ".lora_rows"
"""What follows the embedding's or the output layer's name in that of the rows that replace its new tokens'."""


def is_adapter(name: str) -> bool:
    """Tells whether a logical parameter belongs to an adapter."""
    return name.endswith((LORA_A, LORA_B, LORA_ROWS))


class LoraSettings(Settings):
    """Low-rank adapters, which are trained in place of a module's own weights."""

    rank: ShapesWeights[PositiveInt] = 16
    """Rows of each adapter's first matrix."""
    alpha: ChangesFunction[PositiveFloat | None] = None
    """An adapter's output is multiplied by alpha / rank. Default: twice the rank."""
    targets: ShapesWeights[Annotated[tuple[str, ...], Field(min_length=1)] | None] = None
    """The linear layers, under transformers' names, such as [q_proj, v_proj]. Default: all-linear, which is all in
    the blocks. Routers and routed experts are never among them."""
    dropout: SteersTraining[Probability] = 0.0
    """Dropout on each adapter's input. The layer's own weight sees the whole input."""

    @field_validator("targets", mode="before")
    @classmethod
    def _read_all_linear(cls, targets: object) -> object:
        return None if targets in ("all-linear", ["all-linear"], ("all-linear",)) else targets

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class LinearLayer(NamedTuple):
    """A layer that can get an adapter."""

    target: str
    """What `targets` calls it."""
    shape: Shape
    """Its outputs and its inputs."""
    transposed: bool = False
    """Whether its weight is stored the other way round, as [inputs, outputs]."""


class AdaptableSettings(TransformerSettings):
    """What the language model and the encoders have in common as modules that take adapters."""

    lora: LoraSettings | None = None
    """Each kind of module declares this again, with its role."""

    @property
    @abstractmethod
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        """Those that LoRA may adapt, by their logical names."""

    @property
    def trains_own_weights(self) -> bool:
        return not (self.frozen or self.lora)

    @property
    def adapted_layers(self) -> dict[str, Shape]:
        """The linear layers that have an adapter, by their logical names, each with its outputs and inputs."""
        return _adapted_layers(self.linear_layers, self.lora) if self.lora else {}

    def has_same_adapters(self, other: "AdaptableSettings") -> bool:
        """Tells whether both have adapters of one rank and scale on the same layers, or neither has any."""
        if not (self.lora and other.lora):
            return not (self.lora or other.lora)
        same_size = (self.lora.rank, self.lora.scale) == (other.lora.rank, other.lora.scale)
        # Only `other` is asked for its layers: these may be a stored run's settings, whose remote code has moved.
        return same_size and _adapted_layers(other.linear_layers, self.lora) == other.adapted_layers

    @model_validator(mode="after")
    def _check_not_frozen(self) -> Self:
        if self.lora and self.frozen:
            raise ValueError("frozen would freeze lora's adapters too, and lora leaves the rest alone. Remove frozen")
        return self


def _adapted_layers(layers: Mapping[str, LinearLayer], lora: LoraSettings) -> dict[str, Shape]:
    """Returns the outputs and inputs of each of a family's layers that gets an adapter, by its logical name."""
    return {name: layer.shape for name, layer in layers.items() if not lora.targets or layer.target in lora.targets}


def check_targets(layers: Mapping[str, LinearLayer], lora: LoraSettings) -> None:
    known = {layer.target for layer in layers.values()}
    if not known:
        raise ModelError("lora has nothing to adapt, because the model's blocks have no linear layers")
    if unknown := set(lora.targets or ()) - known:
        raise ModelError(f"lora.targets has {min(unknown)}, which is none of this model's {', '.join(sorted(known))}")

"""What each kind of sublayer declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field, PositiveInt

from ..lazy import Device, Dtype, Linears, Tensor
from ..module_settings import TransformerSettings
from ..parameters.tensors import Shape, TensorSpecs

type LayerFrequency = PositiveInt | tuple[Annotated[int, Field(ge=0, le=1)], ...]


class SublayerSettings(TransformerSettings):
    """A kind's own keys. `LanguageSettings` inherits from every subclass, so a config has them all side by side."""

    @abstractmethod
    def _family_uses(self, key: str) -> bool:
        """Tells whether the model's family lists an optional key."""

    @property
    @abstractmethod
    def trains_own_weights(self) -> bool:
        """False if the model is frozen, also beside adapters."""

    def _check_length(self, key: str, frequency: LayerFrequency | None) -> None:
        if isinstance(frequency, tuple) and len(frequency) != self.num_layers:
            raise ValueError(f"{key} lists {len(frequency)} blocks, but num_layers is {self.num_layers}")


class Kernel(NamedTuple):
    """The kernel that a sublayer has chosen on a device."""

    name: str
    warning: str | None = None
    """Why it is a slow one, if the user can do something about that."""


@dataclass(frozen=True)
class Sublayer[S: TransformerSettings](ABC):
    """One half of a block, without its norm. A subclass's fields are the choices that it leaves to a family.

    Its `tensors` give the names in checkpoints and exports, each rank's pieces, the layers that LoRA adapts, and the
    counts of parameters and FLOPs. Building a module that has other tensors is an error.
    """

    name: ClassVar[str]
    """What its logical names start with, inside a block."""
    transformers_names: ClassVar[Mapping[str, str]]
    """transformers' word for each part of a logical name, where that differs."""
    needs_every_token: ClassVar[bool] = False
    """Whether leaving out tokens whose output nothing reads would change the loss."""

    settings: S
    renames: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Where a family departs from `transformers_names`."""

    @abstractmethod
    def tensors(self) -> TensorSpecs:
        """Returns the module's tensors, with logical names that lack `name`."""

    @abstractmethod
    def module(self, linears: Linears, seq_length: int) -> object:
        """Returns what megatron-core's layer builds it from: a mixer's `ModuleSpec`, or an MLP's builder."""

    @abstractmethod
    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        """Returns the values that a rank keeps for the backward pass, for each token of a context-parallel rank.

        Sequence parallelism goes with `tp`. If `tiled`, the rank is one tile of bitwise numerics' virtual layout.
        """

    def buffers(self) -> tuple[str, ...]:
        """Returns the logical names of what checkpoints and exports hold of it beside its parameters."""
        return ()

    def megatron_config(self) -> Mapping[str, object]:
        """Returns the keys of `TransformerConfig` that its module reads. All of a model's layers share them."""
        return {}

    def split_sizes(self) -> dict[str, int]:
        """Returns the sizes that tp must divide, by their keys. Every model's attention heads are checked anyway."""
        return {}

    def initial_weight(self, name: str, shape: Shape) -> Tensor | None:
        """Returns the starting values of one of the logical parameters in `tensors`, or None for the usual ones."""
        return None

    def kernel(self, device: Device, dtype: Dtype) -> Kernel | None:
        """Returns its kernel, if it chooses between several."""
        return None

    @cached_property
    def active_weights(self) -> int:
        """The weights in the matrices that one token passes through."""
        return sum(tensor.size for tensor in self.tensors().values() if tensor.is_matrix)

    @property
    def narrow_values(self) -> float:
        """Those of `saved_values` that lie between whole layers. On tiles, they are too narrow for tp to share."""
        return 0

    @property
    def pair_flops(self) -> int:
        """The forward pass's FLOPs for each pair of a token and one that it attends to."""
        return 0

    @property
    def reach(self) -> int | None:
        """The most tokens that one attends to, if that is not its whole sample."""
        return None

    @property
    def state_flops(self) -> int:
        """The forward pass's FLOPs for each token, in products that have no weights."""
        return 0

    def _saved_input(self, values: float) -> float:
        """Returns what a linear layer keeps of its input, which only a weight's or an adapter's gradient needs."""
        return 0 if self.settings.frozen else values


type AnySublayer = Sublayer[TransformerSettings]

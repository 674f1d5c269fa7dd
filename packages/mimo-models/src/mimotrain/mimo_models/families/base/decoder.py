"""What the rest of the code asks of a language model's family, in either tier."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ...lazy import Device, Dtype, PreTrainedModel, Tensor
from ...lora import LinearLayer
from ...parameters.tensors import TensorSpecs
from ...sublayers.base import Kernel
from .family import ModuleFamily

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

    from ...description import ModelDescription
    from ...export import Export
    from ...modules.generation import Prompt
    from ...modules.specs import BuildOptions
    from ...parameters.pieces import WeightSource
    from ...settings import ModelSettings
    from .language_settings import LanguageSettings


class BlockCosts(Protocol):
    """The members of `Block` that estimates read."""

    def parameters(self, tp: int, ep: int = 1) -> tuple[float, float]: ...

    def matrix_weights(self, tp: int) -> float: ...

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float: ...


class SublayerCosts(Protocol):
    """The members of `Sublayer` that estimates read."""

    @property
    def active_weights(self) -> int: ...

    @property
    def pair_flops(self) -> int: ...

    @property
    def state_flops(self) -> int: ...

    @property
    def reach(self) -> int | None: ...

    def kernel(self, device: Device, dtype: Dtype) -> Kernel | None: ...


class Continuation(Protocol):
    """The members of `Generation`."""

    def start(self, prompts: Sequence["Prompt"]) -> Tensor: ...

    def keep(self, rows: Sequence[int]) -> None: ...

    def step(self, tokens: Sequence[int]) -> Tensor: ...

    def close(self) -> None: ...


class DecoderFamily(ModuleFamily["LanguageSettings"]):
    """A native `LanguageFamily`, which is built of our sublayers, or the one that runs transformers' own modules."""

    settings: "LanguageSettings"
    whole_because: ClassVar[str | None] = None
    """Set in a family that only data parallelism can share out. It completes "tp does not work with ..."."""
    fits_whole_models: ClassVar[bool] = True
    """Whether transformers' multimodal classes compute it rightly, with an output layer of their own."""
    rotary_percent: ClassVar[float] = 1.0
    """The default of that key."""
    mrope_section: ClassVar[tuple[int, int, int] | None] = None
    """The published models' value, in a family whose tokens have positions in time, height and width."""
    mrope_interleaved: ClassVar[bool] = False
    """Whether the three axes take turns over the frequencies, or have one section after the other."""
    sees_ahead_in: ClassVar[tuple[str, ...]] = ()
    """The types of encoder whose placeholders see all of their unbroken run, in both directions."""

    @property
    @abstractmethod
    def tier(self) -> list[str]:
        """Tells the user how the model runs, and why."""

    @property
    def remote_code(self) -> list[str]:
        """The model's own classes, which building it runs. Checking the settings never does."""
        return []

    @property
    def window_settings(self) -> dict[str, object]:
        """The values that the keys of a sliding window stand for."""
        return {}

    @abstractmethod
    def check_length(self, seq_length: int) -> None:
        """Raises ModelError if it cannot take samples of that length."""

    # Costs and splits

    @property
    @abstractmethod
    def blocks(self) -> Sequence[BlockCosts]: ...

    @property
    @abstractmethod
    def sublayers(self) -> Sequence[SublayerCosts]: ...

    @property
    @abstractmethod
    def outer_parameters(self) -> int:
        """Those outside the blocks, the embedding and the output layer."""

    @property
    def weights_for_targets(self) -> int:
        """Those of the blocks' active weights that only targets pass through."""
        return 0

    @abstractmethod
    def split_sizes(self) -> dict[str, int]:
        """Returns the sizes that tp must divide, by their keys in a config."""

    @property
    @abstractmethod
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        """Those that LoRA may adapt, by their logical names."""

    # The module and its weights

    @abstractmethod
    def build(
        self, description: "ModelDescription", groups: "ProcessGroupCollection", options: "BuildOptions", device: Device
    ) -> list[Any]:
        """Returns this rank's chunks, without their weights."""

    @abstractmethod
    def add_adapters(self, chunk: Any, specs: TensorSpecs, new_tokens: tuple[int, ...]) -> TensorSpecs:
        """Gives a chunk LoRA's adapters and the rows of `new_tokens`. Takes its tensors, and returns the new ones."""

    @abstractmethod
    def pretrained_weights(self, model: "ModelSettings", initial: "WeightSource") -> "WeightSource": ...

    @abstractmethod
    def pretrained_rows(self) -> int:
        """Returns the rows of the embedding in `from_pretrained`."""

    @abstractmethod
    def has_own_output_layer(self) -> bool:
        """Tells whether `from_pretrained`, whose config ties the output layer, stores one that differs."""

    @property
    def buffer_names(self) -> Collection[str]:
        """Those of a chunk's `own_buffers`, which start from a weight source too."""
        return ()

    def describe_passes(self, chunk: Any) -> str | None:
        """Tells how a chunk computes, unless that is by our `Kernels`."""
        return None

    @abstractmethod
    def generation(self, chunk: Any) -> Continuation: ...

    # Export

    @property
    @abstractmethod
    def exports(self) -> bool:
        """Whether a class in transformers computes this model."""

    @abstractmethod
    def save(self, export: "Export", folder: Path) -> list[str]:
        """Writes the trained language model alone, if it `exports`, and returns notes for the user."""

    @abstractmethod
    def joined_class(self) -> tuple[type[PreTrainedModel], dict[str, object]]:
        """Returns the class in `standalone/` that joins it to encoders, and further values for that one's config."""

    @abstractmethod
    def skeleton(self, source: str) -> PreTrainedModel:
        """Returns the model in a folder that holds this one, without its weights."""

    @abstractmethod
    def module_paths(self, skeleton: PreTrainedModel, layers: Collection[str]) -> dict[str, str]:
        """Returns where `skeleton` has these linear layers, or the `embedding` or the `output` layer."""

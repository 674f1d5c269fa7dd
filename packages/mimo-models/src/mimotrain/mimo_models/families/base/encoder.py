"""What the family of every encoder declares."""

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from ...lora import LinearLayer
from ...standalone.items import pooled_count
from ...sublayers.attention import Attention
from ...sublayers.block import Block
from ...sublayers.mlp import MLP
from .family import ModuleFamily
from .media import Inputs, ItemTensors, MediaProcessor

if TYPE_CHECKING:
    from .encoder_settings import EncoderSettings

Activation = Literal["quick_gelu", "gelu", "gelu_pytorch_tanh"]


class EncoderFamily(ModuleFamily["EncoderSettings"]):
    """An encoder, which takes an item as one or more units: tiles, frames or windows.

    A family is either a `MegatronTower` or a `ReplicatedTower`, and names the `MediaProcessor` that makes its inputs.
    Only that processor may read a pretrained model's files.
    """

    registry: ClassVar[dict[str, type["EncoderFamily"]]] = {}
    settings: "EncoderSettings"
    activation: ClassVar[Activation] = "gelu"
    """The default for the MLPs."""
    gated: ClassVar[bool] = False
    """Whether a block has RMSNorm and SwiGLU, or LayerNorm and a plain MLP."""
    defaults: ClassVar[dict[str, object]] = {}
    """The settings whose defaults differ for this family."""

    @property
    @abstractmethod
    def media_class(self) -> type[MediaProcessor]:
        """What turns items into this encoder's inputs."""

    def load_media(self) -> MediaProcessor:
        return self.media_class(self)

    @abstractmethod
    def split_items(self, inputs: Inputs, lengths: list[int]) -> list[ItemTensors]:
        """Returns each item's own tensors, given each one's placeholders."""

    @property
    def code_digest(self) -> str:
        """Changes with any code, other than this package's, that decides the features."""
        return ""

    @property
    def linear_layers(self) -> dict[str, LinearLayer]:
        """Those that LoRA may adapt, by their logical names."""
        return {}

    # Sizes and costs.

    @property
    @abstractmethod
    def positions(self) -> int:
        """The tokens that the blocks see for one unit of the usual size."""

    def placeholders(self, rows: int, columns: int) -> int:
        """Returns the placeholders of a grid of tokens. Those of audio are one row."""
        return pooled_count(rows, columns, self.settings.projector.pool) + self.settings.keep_class_token

    @property
    def pooled_tokens(self) -> int:
        """The tokens that are put side by side for one placeholder."""
        pool = self.settings.projector.pool
        return pool * pool if self.media_class.modality == "image" else pool

    @property
    def feature_size(self) -> int:
        """The width of the rows that the projector takes."""
        return self.settings.hidden_size * self.pooled_tokens

    @property
    def deepstack_levels(self) -> int:
        """The further features of each placeholder. Level i is added to the hidden states after block i."""
        return 0

    @cached_property
    def block(self) -> Block:
        """Every block is like this. Of a replicated tower's, it gives only the costs."""
        attention = Attention(self.settings, causal=False, qkv_bias=True, output_bias=True)
        return Block(attention, MLP(self.settings, gated=self.gated, bias=True), "rms" if self.gated else "layer")

    def block_flops(self, tokens: int, pairs: int) -> int:
        """`pairs` are those of a token and one that it attends to."""
        return sum(2 * tokens * each.active_weights + pairs * each.pair_flops for each in self.block.sublayers)

    def slices(self, tp: int) -> int:
        """Returns the number of parts that `tp` tensor-parallel ranks split the encoder into."""
        return 1

    @abstractmethod
    def flops(self, positions: int) -> float:
        """Returns the FLOPs of a forward pass over one unit of `positions` tokens."""

    def grid_flops(self, rows: int, columns: int) -> float:
        """Returns the same for a unit with this grid of tokens."""
        return self.flops(rows * columns)

    @abstractmethod
    def parameters(self, tp: int) -> tuple[float, float]:
        """Returns how many of a rank's parameters can learn, and how many never do. The projector's are left out."""

    def matrix_weights(self, tp: int) -> float:
        """Returns how many of a rank's parameters that can learn are in hidden matrices."""
        return self.settings.used_layers * self.block.matrix_weights(self.slices(tp))

    def saved_values(self, tp: int) -> float:
        """Returns the values per token that a block keeps for the backward pass, on one rank."""
        width = self.settings.hidden_size
        # The outputs of the widening layers, and the others' inputs.
        inner = sum(each.active_weights for each in self.block.sublayers) // width
        if self.settings.derived["activation"] == "quick_gelu":  # It keeps its sigmoid too.
            inner += self.settings.ffn_size
        return inner / self.slices(tp) + 4 * width  # The inputs and outputs of the two norms are not split.

    def projector_weights(self, width: int) -> int:
        """Returns the weights in the projector's matrices. A user's own is counted as one linear layer."""
        second_layer = width * width if self.settings.projector.type == "mlp" else 0
        return width * self.feature_size + second_layer

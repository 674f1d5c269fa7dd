"""What this package needs of a model. Any `torch.nn.Module` with these members will do; nothing is inherited.

A chunk is the part of a module that one rank runs as one pipeline stage. Under interleaving, a rank has several.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Module, Parameter

type MicroBatch = Mapping[str, Any]
"""What the forward step takes. The runner itself reads only `modality_inputs` and, if bitwise, `sample_ids`."""
type Media = Mapping[str, Any]
"""One encoder's items in a micro-batch or a round: their `inputs`, `lengths`, and where they come from and go."""
type EncoderInputs = Mapping[str, Tensor] | Tensor
"""The items' tensors on an encoder's first stage, and the previous stage's hidden states on the others."""


class Chunk(Protocol):
    """What `wrap` needs of any chunk: a `torch.nn.Module` with a config.

    The FSDPs gather one `TransformerLayer` at a time, or else one module of the classes in the chunk's `fsdp_units`.
    """

    config: TransformerConfig
    training: bool

    def modules(self) -> Iterator[Module]: ...

    def parameters(self) -> Iterator[Parameter]: ...

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]: ...


class LanguageChunk(Chunk, Protocol):
    """One pipeline stage of the language model."""

    vp_stage: int | None
    """Which of the rank's chunks this is, or None without interleaving."""
    pre_process: bool
    """Whether this stage embeds the tokens, and so takes the media. It is read only if the model has encoders."""
    first_choices: Tensor | None
    """The likeliest token at each target of the latest forward pass, [1, T]. It is read only in evaluation."""

    def set_input_tensor(self, hidden: Tensor | None, /) -> None:
        """Takes the previous stage's output, for the next forward pass."""

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cu_seqlens: Tensor,
        labels: Tensor | None,
        loss_mask: Tensor | None,
        media: Sequence[tuple[Tensor, Tensor]],
        /,
    ) -> Tensor:
        """Returns what the loss function takes or, before the last stage, the hidden states for the next one.

        `media` has a pair for each encoder: positions in the row, [placeholders], and features, [placeholders, hidden].
        If the chunk has `bidirectional_media`, which names encoders, the keyword `bidirectional` has the positions of
        their placeholders. A micro-batch's `forks` come by that keyword. Every stage gets both, on the host.
        """


class Freezable(Protocol):
    """The part of an encoder's settings that the schedule reads."""

    @property
    def frozen(self) -> bool:
        """Whether no gradient goes further back than the projector."""


class EncoderChunk(Chunk, Protocol):
    """One pipeline stage of an encoder."""

    width: int
    """The size of one feature, which is the language model's hidden size."""
    post_process: bool
    """Whether this is the last stage, which returns features."""

    @property
    def settings(self) -> Freezable:
        """The encoder's settings. They are read only if it has ranks of its own."""

    def blank_inputs(self) -> Mapping[str, Tensor]:
        """Returns the inputs of one item without content. Under FSDP, a replica without items runs on these.

        The item has one placeholder, unless the chunk has a `blank_length`.
        """

    def __call__(self, inputs: EncoderInputs, lengths: list[int], /) -> Tensor:
        """Returns the items' features, [sum(lengths), width], or, before the last stage, hidden states."""


class SplittableEncoderChunk(EncoderChunk, Protocol):
    """An encoder's stage that can take its items one at a time, as a `BitwiseStep` has it do."""

    def split_items(self, inputs: EncoderInputs, lengths: list[int], /) -> Sequence[EncoderInputs]:
        """Returns each item's own part of `inputs`."""


class WrappedChunk(Protocol):
    """A chunk inside one of megatron-core's data-parallel wrappers."""

    module: Module
    ddp_config: DistributedDataParallelConfig

    def __call__(self, *args: object, **kwargs: object) -> Tensor: ...

    def train(self, mode: bool, /) -> object: ...

    def zero_grad_buffer(self) -> None: ...

    def no_sync(self) -> AbstractContextManager[None]:
        """Returns a context in which backward passes add up gradients without reducing them."""

    def finish_grad_sync(self) -> None:
        """Reduces the gradients over the replicas, or waits for the reduction that is under way."""

"""What the app needs of the chunks that mimo-models builds, beyond what the schedules need."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self, cast

from torch import Tensor
from torch.nn import Parameter

from mimotrain.mimo_models import Piece
from mimotrain.schedules import EncoderChunk, LanguageChunk, ParallelModule


class CheckpointedChunk(Protocol):
    """A chunk whose parameters can be saved and loaded under any layout."""

    pieces: Mapping[str, Sequence[Piece]]
    """For each parameter, by name, the parts of logical parameters that it holds."""

    def get_parameter(self, name: str, /) -> Parameter: ...


class LanguageModel(LanguageChunk, Protocol):
    """A stage of the language model, as the default forward step and generation use it."""

    summed_loss: bool
    """Set to promise that the loss is the masked sum of the returned losses, which lets the output layer save work."""

    def generate(
        self, tokens: Tensor, media: Sequence[tuple[Tensor, Tensor]], position_ids: Tensor | None, /
    ) -> Generator[int, None, None]:
        """Yields the likeliest token after one sample's `tokens`, [1, T], then the one after that, and so on."""


class Encoder(EncoderChunk, Protocol):
    """A stage of an encoder, as the feature cache, the throughput and generation use it."""

    def take_reused(self) -> int:
        """Returns how many placeholders' features came from the cache or an earlier item since the last call."""

    def eval(self) -> Self: ...

    def keep_features(self, folder: Path, /) -> None:
        """Starts to cache features in `folder`. The weights must be final."""


def checkpointed_chunks(module: ParallelModule) -> list[CheckpointedChunk]:
    """Returns this rank's chunks of any module."""
    return cast(list[CheckpointedChunk], module.unwrapped)


def encoder_of(module: ParallelModule) -> Encoder:
    """Returns this rank's stage of an encoder. Encoders are not interleaved, so there is only one."""
    return cast(Encoder, module.unwrapped[0])

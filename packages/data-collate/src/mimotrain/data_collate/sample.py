"""One sample, as the model sees it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .modalities.encoder import MediaEncoder
from .modalities.files import MediaFile, Span
from .settings import DataSettings


class MediaItem(NamedTuple):
    """A file as one encoder sees it, and the run of placeholders that its features replace."""

    encoder: str
    path: str
    start: int
    length: int
    size: int = 0
    """A clip's samples at the encoder's rate."""
    content: bytes | memoryview | Span | None = None
    """The encoded file, if it is not one of its own at `path`."""

    @property
    def file(self) -> MediaFile:
        return MediaFile(self.path, self.content)


@dataclass(frozen=True, slots=True)
class Sample:
    tokens: NDArray[np.int32]
    """One more than the sample's length: the inputs are all but the last, and the labels all but the first."""

    targets: NDArray[np.bool_]
    """Which labels count in the loss."""

    media: tuple[MediaItem, ...] = ()

    def __len__(self) -> int:
        return len(self.targets)

    def media_for(self, encoder: str) -> list[MediaItem]:
        return [item for item in self.media if item.encoder == encoder]


class Samples(Protocol):
    """What decoding and packing ask of a corpus."""

    settings: DataSettings
    encoders: dict[str, MediaEncoder]
    pad_id: int

    def sample(self, sample_id: int) -> Sample: ...

    def name_of(self, sample_id: int) -> str: ...


def padding(pad_id: int, length: int) -> Sample:
    return Sample(np.full(length + 1, pad_id, dtype=np.int32), np.zeros(length, dtype=np.bool_))

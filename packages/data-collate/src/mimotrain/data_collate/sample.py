"""Defines a sample, as the model sees it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .modalities.files import MediaItem


@dataclass(frozen=True, slots=True)
class Sample:
    """A conversation, a pair or a window of text, as T input tokens with their labels and media."""

    tokens: NDArray[np.int32]
    """[T + 1]: the inputs are all but the last, and the labels all but the first."""

    targets: NDArray[np.bool_]
    """[T], which labels count in the loss."""

    media: tuple[MediaItem, ...] = ()

    fork: tuple[int, int] | None = None
    """A pair's (shared, second). The inputs before `second` are the prompt and the chosen answer. The others go on
    from the first `shared` inputs, which hold all media, with the prompt's last token and the rejected answer."""

    def __len__(self) -> int:
        return len(self.targets)

    def media_for(self, encoder: str) -> list[MediaItem]:
        return [item for item in self.media if item.encoder == encoder]

    def branches(self) -> list["Sample"]:
        """Returns a pair's chosen and rejected conversations, each with the prompt. Any other sample is its own."""
        if self.fork is None:
            return [self]
        shared, second = self.fork
        chosen = np.append(self.tokens[:second], self.tokens[-1]), self.targets[:second]
        rejected = np.delete(self.tokens, slice(shared, second)), np.delete(self.targets, slice(shared, second))
        return [Sample(*chosen, self.media), Sample(*rejected, self.media)]


def padding_sample(pad_id: int, length: int) -> Sample:
    """Returns a sample of `length` pad tokens, without targets."""
    return Sample(np.full(length + 1, pad_id, dtype=np.int32), np.zeros(length, dtype=np.bool_))


def item_name(sample_name: str, item: MediaItem) -> str:
    return f"{sample_name}: {item.modality} {item.path}"


def decode_failure(sample_name: str, item: MediaItem, error: Exception) -> str:
    """Returns the message for an item that could not be decoded."""
    return f"{item_name(sample_name, item)} cannot be read: {error}"

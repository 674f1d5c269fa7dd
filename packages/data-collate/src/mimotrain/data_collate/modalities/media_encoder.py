"""Describes an encoder of the model to the data pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

type ModalityName = Literal["image", "audio"]


@dataclass(frozen=True)
class MediaEncoder:
    """Says how many placeholders an item takes for one encoder, and how its input tensors are made.

    Where two encoders share a modality, a marker expands to each one's placeholders in turn.
    """

    modality: ModalityName

    count: Callable[[int], int]
    """Gives an item's number of placeholders from its size: a clip's samples at `sampling_rate`, or 0 for an image."""

    prepare: Callable[[Any], dict[str, "Tensor"]]
    """Gives the input tensors, with no batch axis, of an RGB Pillow image, or of a clip as a mono float32 array of
    the size that `count` got. Picklable, because loader workers call it."""

    sampling_rate: int | None = None
    """Samples per second. An audio encoder must have one."""

    max_size: int | None = None
    """An audio encoder's window, in samples. A longer clip is a bad record."""

    def __post_init__(self) -> None:
        if self.modality == "audio" and (self.sampling_rate or 0) < 1:
            raise ValueError(f"an audio encoder needs a positive sampling_rate: got {self.sampling_rate}")

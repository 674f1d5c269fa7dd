"""What the data needs to know about the model's encoders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

type Modality = Literal["image", "audio"]

MARKERS: dict[Modality, str] = {"image": "<image>", "audio": "<audio>"}


@dataclass(frozen=True)
class MediaEncoder:
    """One encoder's needs. Where two share a modality, a marker expands to each one's placeholders in turn."""

    modality: Modality

    count: Callable[[int], int]
    """Gives an item's number of placeholders from its size, which is 0 for an image."""

    prepare: Callable[["Image"], dict[str, "Tensor"]]
    """Gives an RGB image's input tensors, with no batch axis. Picklable, because loader workers call it."""

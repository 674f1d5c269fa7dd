"""Lists the modalities."""

from .audio import AudioModality
from .base import Modality
from .image import ImageModality
from .media_encoder import ModalityName
from .video import VideoModality

MODALITIES: dict[ModalityName, Modality] = {
    each.name: each for each in (ImageModality(), VideoModality(), AudioModality())
}
"""In the order in which items without a marker are put before a question."""

MARKERS = {name: modality.marker for name, modality in MODALITIES.items()}

_BY_EXTENSION = {extension: name for name, modality in MODALITIES.items() for extension in modality.extensions}


def modality_of(file_name: str) -> ModalityName | None:
    """Returns the modality that a file's extension belongs to, if any."""
    _, dot, extension = file_name.rpartition(".")
    return _BY_EXTENSION.get(extension.lower()) if dot else None

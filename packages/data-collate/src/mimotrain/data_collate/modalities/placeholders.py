"""Works out the placeholders that a media file needs, without decoding it."""

from collections.abc import Mapping

from ..settings import DataSettings
from .files import MediaFile, MediaItem
from .media_encoder import MediaEncoder, ModalityName
from .registry import MODALITIES


def place_file(
    file: MediaFile, modality: ModalityName, start: int, encoders: Mapping[str, MediaEncoder], settings: DataSettings
) -> list[MediaItem]:
    """Returns an item for each encoder of the file's modality, one after another from position `start`."""
    takers = {name: encoder for name, encoder in encoders.items() if encoder.modality == modality}
    items = []
    for (name, encoder), size in zip(takers.items(), MODALITIES[modality].probe(file, takers, settings), strict=True):
        items.append(MediaItem(name, file.path, start, encoder.count(size), size, file.content, file.time_range))
        start += items[-1].length
    return items

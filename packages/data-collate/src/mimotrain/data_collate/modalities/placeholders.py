"""Works out the placeholders that a media file needs, without decoding it."""

import math
from collections.abc import Mapping

from ..sample import MediaItem
from ..settings import DataError
from .audio import measure_audio
from .encoder import MediaEncoder, Modality
from .files import MediaFile


def place_file(
    file: MediaFile, modality: Modality, start: int, encoders: Mapping[str, MediaEncoder], max_seconds: float = math.inf
) -> list[MediaItem]:
    """Return an item for each encoder of the file's modality, one after another from `start`."""
    path, duration = file.path, measure_audio(file) if modality == "audio" else None
    if duration and (seconds := duration.frames / duration.rate) > max_seconds:
        raise DataError(f"audio {path} lasts {seconds:.7g} s, more than data.max_audio_seconds ({max_seconds:g}).")
    items = []
    for name, encoder in encoders.items():
        if encoder.modality != modality:
            continue
        size = 0
        if duration and (rate := encoder.sampling_rate):
            size = duration.samples_at(rate)
            if encoder.max_size is not None and size > encoder.max_size:
                raise DataError(
                    f"audio {path} lasts {size / rate:.7g} s, but encoder {name!r} takes at most "
                    f"{encoder.max_size / rate:.7g} s. Split the clip, or use an encoder with a longer window."
                )
        items.append(MediaItem(name, path, start, encoder.count(size), size, file.content))
        start += items[-1].length
    return items

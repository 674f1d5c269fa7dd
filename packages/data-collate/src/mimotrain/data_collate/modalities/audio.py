"""The audio modality. soundfile and soxr load native libraries, so they are imported when first needed."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..settings import DataError, DataSettings
from .base import Modality
from .files import MediaFile, MediaItem
from .media_encoder import MediaEncoder

if TYPE_CHECKING:
    from soundfile import SoundFile

# libsndfile opens half of a WAV or AIFF file as a shorter clip, and says so only in its log.
_MISSING_BYTES = re.compile(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe cannot go back to fill in the size, and declares about 2 or 4 GiB.
_STREAMED_BYTES = 0x7F000000
_UNKNOWN_FRAMES = 2**63 - 1


class AudioModality(Modality):
    """Sound clips. A clip's size is its number of samples at the encoder's rate."""

    name = "audio"
    marker = "<audio>"
    noun = "an audio clip"
    extensions = ("wav", "flac", "ogg", "opus", "mp3", "aif", "aiff", "m4a", "aac")
    keys = ("audio", "audios")
    part_types = ("audio", "audio_url")
    probe_reads_file = True

    def probe(self, file: MediaFile, encoders: Mapping[str, MediaEncoder], settings: DataSettings) -> list[int]:
        duration, limit = measure_audio(file), settings.max_audio_seconds
        if (seconds := duration.frames / duration.rate) > limit:
            raise DataError(f"audio {file.path} lasts {seconds:.7g} s, more than data.max_audio_seconds ({limit:g}).")
        sizes = []
        for name, encoder in encoders.items():
            rate = encoder.sampling_rate
            assert rate
            size = duration.samples_at(rate)
            if encoder.max_size is not None and size > encoder.max_size:
                raise DataError(
                    f"audio {file.path} lasts {size / rate:.7g} s, but encoder {name!r} takes at most "
                    f"{encoder.max_size / rate:.7g} s. Split the clip, or use an encoder with a longer window."
                )
            sizes.append(size)
        return sizes

    def decode(self, item: MediaItem, encoder: MediaEncoder, settings: DataSettings) -> NDArray[np.float32]:
        assert encoder.sampling_rate
        return read_audio(item.file, encoder.sampling_rate, item.size)

    def blank(self, item: MediaItem) -> NDArray[np.float32]:
        return np.zeros(item.size, dtype=np.float32)

    def example_sizes(self, encoder: MediaEncoder) -> Sequence[int]:
        sizes = [*range(1, 1024), *range(1024, encoder.max_size or 1 << 20, 997)]
        return [size for size in sizes if size <= (encoder.max_size or size)]


class Duration(NamedTuple):
    """A clip's length, as a number of frames at the file's own sampling rate."""

    frames: int
    rate: int

    def samples_at(self, rate: int) -> int:
        """Returns the length at another rate, rounded up so that the shortest clip still has a sample."""
        return -(-self.frames * rate // self.rate)


def measure_audio(clip: MediaFile) -> Duration:
    """Returns a clip's duration from its header. Raises DataError if that shows the file to be unusable."""
    path = clip.path
    try:
        with _open(clip) as file:
            duration, sizes = Duration(file.frames, file.samplerate), _MISSING_BYTES.search(file.extra_info)
    except DataError as error:
        raise DataError(f"audio {path} cannot be read: {error}") from error
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_BYTES:
        raise DataError(f"audio {path} is cut short: it holds {sizes[2]} of its {sizes[1]} bytes of sound.")
    if duration.frames == _UNKNOWN_FRAMES:
        raise DataError(f"audio {path} does not state its length, and may be cut short. Save it again.")
    if not duration.frames:
        raise DataError(f"audio {path} holds no samples.")
    return duration


def read_audio(source: MediaFile, rate: int, size: int) -> NDArray[np.float32]:
    """Decodes a clip to mono at `rate`, [size]. Raises unless that gives the `size` that its header promised."""
    import soxr

    with _open(source) as file:
        if Duration(file.frames, file.samplerate).samples_at(rate) != size:
            raise DataError("its length has changed since it was indexed. Start again, and it is indexed anew.")
        channels = file.read(file.frames, dtype="float32", always_2d=True)
        found = Duration(len(channels), file.samplerate)
    if found.samples_at(rate) != size:
        raise DataError(f"it decodes to {found.frames / found.rate:g} s, but its header gave {size / rate:g} s.")
    if not np.isfinite(channels).all():
        raise DataError("some of its samples are NaN or infinite.")
    clip = channels.mean(axis=1)
    if found.rate == rate:
        return clip
    # soxr rounds its length to the nearest sample, so silence is added for it to reach the one rounded up.
    return soxr.resample(np.pad(clip, (0, found.rate // rate + 1)), found.rate, rate)[:size]


def _open(clip: MediaFile) -> "SoundFile":
    import soundfile

    try:
        opened = clip.opened()
        return soundfile.SoundFile(os.fsencode(opened) if isinstance(opened, str) else opened)
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file, which has no header.
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise DataError(f"{cause}. Formats include WAV, FLAC, Ogg, MP3 and AIFF.") from error

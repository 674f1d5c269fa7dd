"""Says where a media item's bytes are: in a file of their own, inside a shard, or in the record itself."""

import io
from typing import NamedTuple


class Span(NamedTuple):
    """A range of bytes in a larger file, such as a member of a tar."""

    file: str
    offset: int
    size: int


class TimeRange(NamedTuple):
    """The part of a clip that a record means, in seconds."""

    start: float | None
    """None if the record gives only a duration, which may be a rounded note of the whole clip's."""
    duration: float | None
    """None for all that follows `start`."""


class MediaFile(NamedTuple):
    """An encoded image or clip."""

    path: str
    """The file's path. Where there is `content`, it is only a name for messages."""
    content: bytes | memoryview | Span | None = None
    time_range: TimeRange | None = None

    def opened(self) -> str | io.BytesIO:
        """Returns the path or a stream of the bytes, either of which a decoder takes."""
        if isinstance(self.content, Span):
            with open(self.content.file, "rb") as shard:
                shard.seek(self.content.offset)
                return io.BytesIO(shard.read(self.content.size))
        return self.path if self.content is None else io.BytesIO(self.content)


class MediaItem(NamedTuple):
    """A file as one encoder sees it, and the placeholders in a sample that its features replace."""

    encoder: str
    path: str
    start: int
    """The position of its first placeholder in the sample."""
    length: int
    """The number of its placeholders."""
    size: int = 0
    """What `Modality.probe` measured: a clip's samples at the encoder's rate, or 0 for an image."""
    content: bytes | memoryview | Span | None = None
    """The encoded file, if it is not one of its own at `path`."""
    time_range: TimeRange | None = None

    @property
    def file(self) -> MediaFile:
        return MediaFile(self.path, self.content, self.time_range)

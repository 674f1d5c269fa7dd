"""Finds an image or a clip: in a file of its own, inside a shard, or in the record itself."""

import base64
import binascii
import io
import os
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..settings import DataError
from .encoder import Modality

_EXTENSIONS: dict[str, Modality] = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "avif", "jp2"), "image"),
    **dict.fromkeys(("jfif", "jpe", "pgm", "pbm", "heic", "heif"), "image"),
    **dict.fromkeys(("wav", "flac", "ogg", "opus", "mp3", "aif", "aiff", "m4a", "aac"), "audio"),
}


class Span(NamedTuple):
    file: str
    offset: int
    size: int


class MediaFile(NamedTuple):
    path: str
    """Where there is `content`, only a name for messages."""
    content: bytes | memoryview | Span | None = None

    def opened(self) -> str | io.BytesIO:
        """Return what a decoder takes."""
        if isinstance(self.content, Span):
            with open(self.content.file, "rb") as shard:
                shard.seek(self.content.offset)
                return io.BytesIO(shard.read(self.content.size))
        return self.path if self.content is None else io.BytesIO(self.content)


def modality_of(name: str) -> Modality | None:
    _, dot, extension = name.rpartition(".")
    return _EXTENSIONS.get(extension.lower()) if dot else None


class MediaFinder:
    def __init__(self, root: str | Path) -> None:
        # Absolute, because media are opened later, perhaps from another working directory.
        self._root = str(Path(root).expanduser().absolute())
        self.looked_at: list[tuple[str, Modality]] = []
        """The paths tried since the caller last cleared this. Its verdict on a record depends on them."""

    def find(self, value: object, modality: Modality) -> MediaFile:
        name = "in the record"
        if isinstance(value, dict) and value.keys() & {"bytes", "path", "url"}:
            name = value.get("path") or value.get("url") or name
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, MediaFile):
            return value
        if isinstance(value, Image.Image):
            value.save(buffer := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F") else "PNG")
            value = buffer.getvalue()
        if isinstance(value, bytes):
            return MediaFile(str(name), value)
        if isinstance(value, Path):
            value = str(value)
        if isinstance(value, str) and value.startswith("data:"):
            try:
                return MediaFile("in the record", base64.b64decode(value.partition(";base64,")[2]))
            except (binascii.Error, ValueError) as error:
                raise DataError(f"its {modality} is not valid base64: {error}.") from error
        if not isinstance(value, str) or not value.strip().replace("\xa0", " ").isprintable():
            raise DataError(f"{modality!r} is {value!r:.80}, not a path or a list of paths.")
        if value.startswith(("http://", "https://")):
            raise DataError(f"{modality} {value:.200} is an address. Download it, and give its path.")
        return MediaFile(self._locate(value, modality))

    def _locate(self, name: str, modality: Modality) -> str:
        # Checked now because it is cheap, and a wrong media_root should not wait for step 1 to show.
        for spelling in dict.fromkeys((name, name.strip().removeprefix("file://").replace("\\", "/"))):
            path = os.path.join(self._root, spelling)
            if os.path.isfile(path):
                self.looked_at.append((path, modality))
                if not os.path.getsize(path):
                    raise DataError(f"{modality} {path} is an empty file.")
                return path
        self.looked_at += [(os.path.join(self._root, name), modality), (path, modality)]
        raise DataError(
            f"{modality} {path} does not exist. Paths are relative to the data file, or to data.media_root."
        )

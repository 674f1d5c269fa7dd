"""Finds the media that a record names or embeds."""

import base64
import binascii
import io
import os
from pathlib import Path

from PIL import Image

from ..modalities.files import MediaFile
from ..modalities.media_encoder import ModalityName
from ..settings import DataError


class MediaFinder:
    """Resolves the media of one data file, whose paths are relative to `root`."""

    def __init__(self, root: str | Path) -> None:
        # Absolute, because media are opened later, perhaps from another working directory.
        self._root = str(Path(root).expanduser().absolute())
        self.looked_at: list[tuple[str, ModalityName]] = []
        """The paths tried since the caller last cleared this. Whether a record is bad depends on them."""

    def find(self, value: object, modality: ModalityName) -> MediaFile:
        """Returns the file for a path, a `data:` URI, bytes, a Pillow image or a mapping that holds one of these."""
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

    def _locate(self, name: str, modality: ModalityName) -> str:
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

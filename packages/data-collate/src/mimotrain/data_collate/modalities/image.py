"""The image modality, which reads a file as the upright RGB picture that a viewer shows."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..settings import DataError, DataSettings
from .base import Modality
from .files import MediaFile, MediaItem
from .media_encoder import MediaEncoder

# Not every format that Pillow knows: for some it hands the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO")
_BLANK_SIZE = (32, 32)


class ImageModality(Modality):
    """Still pictures. An encoder gives every one the same number of placeholders, so none is opened for the index."""

    name = "image"
    marker = "<image>"
    noun = "an image"
    extensions = (
        *("jpg", "jpeg", "jfif", "jpe", "png", "webp", "gif", "bmp", "tif", "tiff"),
        *("ppm", "pgm", "pbm", "avif", "jp2", "heic", "heif"),
    )
    keys = ("image", "images")
    other_keys = ("image_path", "image_paths", "image_file", "image_files", "image_url", "image_urls", "img")
    part_types = ("image", "image_url")
    probe_reads_file = False

    def probe(self, file: MediaFile, encoders: Mapping[str, MediaEncoder], settings: DataSettings) -> list[int]:
        return [0] * len(encoders)

    def decode(self, item: MediaItem, encoder: MediaEncoder, settings: DataSettings) -> Image.Image:
        return read_image(item.file.opened(), settings.max_image_pixels)

    def blank(self, item: MediaItem) -> Image.Image:
        return Image.new("RGB", _BLANK_SIZE, "white")

    def example_sizes(self, encoder: MediaEncoder) -> Sequence[int]:
        return [0]


def read_image(source: str | io.BytesIO, max_pixels: int) -> Image.Image:
    """Decodes the whole file, whatever its extension says, so that damage anywhere in it raises."""
    # Pillow's own limit is below what phones now take. It is raised, and not removed, as it also guards other code.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    limit = f"more than data.max_image_pixels ({max_pixels:,})"
    try:
        file = Image.open(source, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise DataError(f"its pixels are {limit}.") from error
    except UnidentifiedImageError as error:
        raise DataError(f"its header is damaged, or it is none of {', '.join(_FORMATS)}.") from error
    with file:
        if file.width * file.height > max_pixels:
            raise DataError(f"it has {file.width} x {file.height} pixels, {limit}.")
        file.load()
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        # Transparent pixels are mostly stored as black, which would hide black text and lines.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales a 16-bit or floating-point grey picture to 8 bits."""
    # Pillow's own conversion clips at 255, which turns nearly all of a 16-bit picture white.
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))

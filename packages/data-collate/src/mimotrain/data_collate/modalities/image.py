"""Reads an image file as the upright RGB picture that a viewer shows."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..settings import DataError

# Not every format that Pillow knows: for some it hands the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO")


def read_image(source: str | io.BytesIO, max_pixels: int) -> Image.Image:
    """Decode the whole file, whatever its extension says, so that damage anywhere in it raises."""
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
    # Pillow's own conversion clips at 255, which turns nearly all of a 16-bit picture white.
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))

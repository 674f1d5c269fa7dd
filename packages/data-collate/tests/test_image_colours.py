import numpy as np
import pytest
from PIL import Image

from mimotrain.data_collate.modalities.image import read_image

WHITE, GREY, RED, BLACK = (255, 255, 255), (128, 128, 128), (255, 0, 0), (0, 0, 0)


def saved(image, path, **options):
    image.save(path, **options)
    return read_image(str(path), max_pixels=10**6)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.png", Image.new("1", (3, 3), 1), WHITE),
        ("a.png", Image.new("L", (3, 3), 128), GREY),
        ("a.png", Image.new("RGB", (3, 3), RED).quantize(), RED),
        ("a.jpg", Image.new("CMYK", (3, 3), (0, 255, 255, 0)), RED),
        ("a.png", Image.new("I;16", (3, 3), 32768), GREY),
        ("a.tif", Image.new("I;16B", (3, 3), 32768), GREY),
        ("a.pgm", Image.new("I;16", (3, 3), 32768), GREY),
        ("a.tif", Image.new("F", (3, 3), 0.5), GREY),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, colour):
    assert saved(image, tmp_path / name).getpixel((1, 1)) == colour


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_becomes_black_on_white(tmp_path, mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    result = saved(image.convert(mode), tmp_path / "a.png")
    assert [result.getpixel((x, 0)) for x in range(2)] == [BLACK, WHITE]


def test_exif_orientation_is_applied(tmp_path):
    image = Image.new("RGB", (3, 2))
    image.putpixel((0, 0), RED)
    exif = Image.Exif()
    exif[0x0112] = 6
    result = saved(image, tmp_path / "a.png", exif=exif)
    assert result.size == (2, 3)
    assert result.getpixel((1, 0)) == RED


@pytest.mark.parametrize("size", [(1, 1), (313, 1), (3, 3)])
def test_tiny_images_keep_their_axes(tmp_path, size):
    pixels = np.asarray(saved(Image.new("RGB", size, RED), tmp_path / "a.png"))
    assert pixels.shape == (size[1], size[0], 3)
    assert (pixels == RED).all()


def test_the_content_gives_the_format(tmp_path):
    assert saved(Image.new("RGB", (2, 2), RED), tmp_path / "a.jpg", format="GIF").getpixel((0, 0)) == RED

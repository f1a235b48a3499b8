"""Every picture whose pixels Pillow can decode becomes upright RGB."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from spanwise import SpanwiseError
from spanwise.frontend.images import decode_image, padded


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["AVIF", "DDS", "ICO", "JPEG2000", "MPO", "PCX", "PPM", "QOI", "SGI", "TGA"])
def test_rarer_formats(kind):
    picture = decode_image(encoded(Image.new("RGB", (16, 16), (200, 40, 40)), kind))
    assert picture.getpixel((8, 8)) == pytest.approx((200, 40, 40), abs=4)


def test_an_icon_with_a_palette():
    icon = Image.new("RGB", (16, 16), (255, 0, 0)).convert("P")
    assert decode_image(encoded(icon, "ICNS")).getpixel((8, 8)) == (255, 0, 0)


def test_no_outside_program_is_given_a_picture():
    with pytest.raises(SpanwiseError, match="not a picture in a known format"):
        decode_image(encoded(Image.new("RGB", (4, 4)), "EPS"))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "LAB"])
def test_every_mode(mode):
    white = Image.new("RGB", (4, 4), "white").convert("P").convert(mode) if mode != "LAB" else None
    picture = decode_image(encoded(white or Image.new("LAB", (4, 4), (255, 128, 128)), "TIFF"))
    assert picture.getpixel((0, 0)) == pytest.approx((255, 255, 255), abs=2)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0, 0.2, 1]),
        ("float32", [np.nan, 51, 255]),
        ("float32", [-1, -0.6, 1]),
        ("int32", [0, 51, 255]),
        ("int32", [0, 200_000, 1_000_000]),
        (">u2", [0, 13107, 65535]),
    ],
)
def test_deep_greyscale_is_neither_black_nor_clipped(dtype, values):
    picture = decode_image(encoded(Image.fromarray(np.array([values], dtype)), "TIFF"))
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_metadata_costs_neither_the_picture_nor_its_turn(kind):
    turned, text_for_a_number = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + text_for_a_number + bytes(4)
    assert decode_image(encoded(Image.new("RGB", (8, 4)), kind, exif=exif)).size == (4, 8)
    assert decode_image(encoded(Image.new("RGB", (8, 4)), kind, exif=b"Exif\0\0no TIFF at all")).size == (8, 4)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [((1, 1), (64, 64)), ((3000, 2), (3000, 64)), ((2, 1_000_000), (328, 16384)), ((300, 200), (300, 200))],
)
def test_specks_and_slivers_are_padded(size, wanted):
    picture = padded(Image.new("RGB", size, "red"))
    assert (picture.size, picture.getpixel((0, 0))) == (wanted, (255, 0, 0))

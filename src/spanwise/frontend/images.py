"""Pictures as people have them, turned into the upright RGB that models expect."""

import io
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from spanwise.findings import refusal
from spanwise.utils.textfiles import read_bytes

MAX_PIXELS = 64_000_000
_BY_OTHER_PROGRAMS = ("EPS", "IPTC", "WMF")  # Pillow would run Ghostscript on the first, which the second can hold
_SHORTEST_SIDE, _MOST_ELONGATED, _LONGEST_PADDED = 64, 50, 16_384


def read_image(path: str | Path) -> bytes:
    """Read a picture's file, and check it now, so that a bad one is reported before a model loads."""
    data = read_bytes(path, "image")
    decode_image(data, str(path))
    return data


def decode_image(data: bytes, name: str = "the image") -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height <= MAX_PIXELS:
            image.load()
    except UnidentifiedImageError as error:
        raise refusal("image", f"{name} is not a picture in a known format.", "use JPEG, PNG or WebP") from error
    except Exception as error:  # a decoder fails on a damaged file in any way
        raise refusal("image", f"{name} can't be decoded: {error}") from error
    if image.width * image.height > MAX_PIXELS:
        raise refusal("image", f"{name} has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}.")
    with suppress(Exception):  # damaged metadata, which Pillow writes back only after it has turned the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _eight_bits(image).convert("RGB")
    # The picture's mode may not have its transparent colour, and Pillow mislays the palette of an icon.
    with suppress(ValueError, TypeError, AssertionError):
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info.pop("transparency", None)
    return image.convert("RGB")


def padded(image: Image.Image) -> Image.Image:
    """A speck or a sliver on white, in a shape that every processor takes. Any other picture as it is."""
    if max(image.size) > _LONGEST_PADDED and max(image.size) > _MOST_ELONGATED * min(image.size):
        image = image.copy()
        image.thumbnail((_LONGEST_PADDED, _LONGEST_PADDED))
    shortest = max(_SHORTEST_SIDE, -(-max(image.size) // _MOST_ELONGATED))
    canvas = Image.new("RGB", (max(image.width, shortest), max(image.height, shortest)), "white")
    canvas.paste(image)
    return canvas


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _BY_OTHER_PROGRAMS]


def _eight_bits(image: Image.Image) -> Image.Image:
    """Greyscale of more than 8 bits, which `convert` would clip. Only 16-bit files say what their white is."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, brightest = min(values.min(), 0), values.max()
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((each for each in usual if brightest <= each and not black), max(brightest, black + 1e-6))
    grey = (values - black) * (255 / (white - black))
    grey[values == image.info.get("transparency")] = 255
    return Image.fromarray(grey.round().astype(np.uint8))

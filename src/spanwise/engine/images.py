"""Pictures as people have them, turned into the upright RGB that models expect."""

import io
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from spanwise.findings import refusal
from spanwise.utils.textfiles import read_bytes

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs


def read_image(path: str | Path) -> bytes:
    """Read a picture's file, and check it now, so that a bad one is reported before a model loads."""
    data = read_bytes(path, "image")
    decode_image(data, str(path))
    return data


def decode_image(data: bytes, name: str = "the image") -> Image.Image:
    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise refusal("image", f"{name} has {opened.width} x {opened.height} pixels; the limit is {MAX_PIXELS:,}.")
        image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError as error:
        raise refusal("image", f"{name} is not a picture in a known format.", "use JPEG, PNG or WebP") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise refusal("image", f"{name} can't be decoded: {error}") from error
    if image.mode.startswith("I"):  # 16-bit greyscale, which convert() would clip to white
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

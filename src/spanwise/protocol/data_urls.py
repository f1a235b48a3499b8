"""Pictures that a request carries inside a URL."""

import base64
from contextlib import suppress

from spanwise.findings import refusal

# How base64's characters may be spelled in a URL.
_SPELLINGS = {"-": "+", "_": "/"} | {f"%{ord(each):02{case}}": each for each in "+/=\r\n " for case in "xX"}


def from_data_url(url: str) -> bytes:
    """Any other character than base64's is refused: skipping it would shift the rest, and garble the picture."""
    header, _, data = url.partition(",")
    with suppress(ValueError):
        if header.lower().endswith(";base64"):
            for spelling, character in _SPELLINGS.items():
                data = data.replace(spelling, character)
            digits = data.encode().translate(None, b" \t\n\r").rstrip(b"=")
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    raise refusal("image", "a picture's data URL is not valid base64.")

"""Pictures that a request carries inside a URL."""

import base64
import binascii

from spanwise.findings import refusal


def from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(data.split()) + "==")
    except (binascii.Error, ValueError):
        pass
    raise refusal("image", "a picture's data URL is not valid base64.")

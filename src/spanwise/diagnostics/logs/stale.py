"""Recognising an integer that is really floating-point data left in memory."""

import re
import struct

_INTEGER = re.compile(r"(?<![\w.])-?\d{18,20}(?![\w]|\.\d)")
_IDENTIFIER = re.compile(r"(?:id|seed|hash|time\w{0,5}|ns|key|int\(\) with base 10)\W{1,4}$", re.IGNORECASE)


def stale_integer(text: str) -> str:
    """A sentence on the first 64-bit integer in the text that reads as ordinary activations, or "" if none does."""
    for match in _INTEGER.finditer(text):
        number = int(match[0])
        if not -(2**63) <= number < 2**64 or _IDENTIFIER.search(text[max(match.start() - 24, 0) : match.start()]):
            continue
        for dtype, values in _readings((number % 2**64).to_bytes(8, "little")).items():
            if all(value == 0 or 1e-4 < abs(value) < 100 for value in values) and values.count(0) <= len(values) // 2:
                return f"{number} has the bits of the {dtype} values {', '.join(f'{value:.3g}' for value in values)}."
    return ""


def _readings(data: bytes) -> dict[str, tuple[float, ...]]:
    widened = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, 8, 2))
    return {
        "bfloat16": struct.unpack("<4f", widened),
        "float32": struct.unpack("<2f", data),
        "float16": struct.unpack("<4e", data),
    }

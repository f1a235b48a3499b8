"""Recognising an integer that is really floating-point data left in memory."""

import re
import struct

from spanwise.diagnostics.logs.parsing import LogEntry

_INTEGER = re.compile(r"(?<![\w.])-?\d{18,20}(?![\w]|\.\d)")
_IDENTIFIER = re.compile(r"(?:id|seed|hash|time\w{0,5}|ns|key|int\(\) with base 10)\W{1,4}$", re.IGNORECASE)
_ABOUT_TENSORS = re.compile(r"(?i)tensor|dimension|shape|size|index|length|allocate|function arguments")
# PyTorch's own words, by which an error is known when a program has caught it and logged only its message.
_CAUGHT = re.compile(
    r"out of bounds for dim|size of (?:the )?tensor|negative dimension|size calculation overflowed"
    r"|invalid for input of size|exceeds dimension size|[Tt]ried to allocate|split_sizes to sum"
)
# An error that goes on to print its arguments; or the end of those, when the start has scrolled away.
_OPENS_DUMP = re.compile(
    r"incompatible \w+ arguments|Invoked with:|Error: .{0,300}tensor\(|cuda:[1-7]'[^()]{0,40}\), None,"
)
_DUMP = re.compile(r"tensor\(|torch\.|device=|\.\.\.,|(?:\d\.\d*(?:e[-+]\d+)?|nan|inf|None|True|False)[,\]]|\d, -?\d")
_ARGUMENT = re.compile(r"(?:^|[,(]|with:|\b\w{1,30}=) ?\[{0,8} {0,20}-?\d{18,20}(?= ?(?:[,)\]]|$))")
_INTERRUPTION = 12  # lines of other processes that may fall within a dump


def stale_integers(messages: list[LogEntry]) -> dict[int, str]:
    """A sentence on each message that has one, by its index.

    Request ids and clocks are long integers too. So only those count that are in an error about tensors, or among the
    values that it prints, however many lines those take.
    """
    found, dump_ends = {}, -1
    for index, message in enumerate(messages):
        text = message.text
        if _OPENS_DUMP.search(text):
            dump_ends = index + _INTERRUPTION
        elif message.raised:
            dump_ends = -1
        elif index <= dump_ends and _DUMP.search(text):
            dump_ends = index + _INTERRUPTION
        if (message.raised and _ABOUT_TENSORS.search(text)) or _CAUGHT.search(text):
            found[index] = _stale_integer(text)
        elif index <= dump_ends and (_DUMP.search(text) or _ARGUMENT.match(text)):
            found[index] = _stale_integer(" ".join(_ARGUMENT.findall(text)))
    return found


def _stale_integer(text: str) -> str:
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

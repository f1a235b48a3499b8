"""Memory sizes, as people write and read them."""

import re

from spanwise.findings import refusal

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)(b?)|b?)\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `"20GiB"`, `"20GB"` or a plain count. A bare `20G` is binary, as in nvidia-smi."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise refusal("usage", f"{size!r} is not a memory size.", "write a number and a unit, such as 20GiB or 400MiB")
    number, prefix, binary, suffix = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix and not binary else 1024) ** power)


def format_size(size: int) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

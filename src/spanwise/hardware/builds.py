"""Which cards the installed PyTorch has kernels for."""

import re
from collections.abc import Iterable

Capability = tuple[int, int]


def has_kernels(capability: Capability, architectures: Iterable[str]) -> bool:
    """Whether a build with these architectures runs on a card.

    Machine code runs on later minor versions of its generation, and PTX on anything later.
    """
    matches = [match for name in architectures if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name))]
    for kind, major, minor, suffix in (match.groups() for match in matches):
        built = int(major), int(minor)
        portable = kind == "compute" and not suffix
        if built == capability or (built < capability and suffix != "a" and (portable or built[0] == capability[0])):
            return True
    return not matches  # a build that lists none, such as ROCm's


def build_for(capability: Capability) -> str:
    """Advice on which build of PyTorch to install for a card."""
    if capability < (5, 0):
        return "no current build of PyTorch supports it"
    build = (
        "CUDA 12.6 build (cu126), for 5.0 to 9.0" if capability < (10, 0) else "CUDA 12.8 or 13 build (cu128, cu130)"
    )
    return f"install PyTorch's {build}; pytorch.org/get-started has the command"

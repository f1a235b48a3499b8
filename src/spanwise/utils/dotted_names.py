"""The dotted names of modules and their tensors."""

from collections.abc import Iterable


def parents_of(names: Iterable[str]) -> set[str]:
    """Every module above one of these, but the root: `a` and `a.b` for `a.b.c`."""
    return {name[:dot] for name in names for dot, letter in enumerate(name) if letter == "."}


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

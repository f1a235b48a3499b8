"""What clients may call a model."""

import re

_NOT_IN_A_UID = re.compile(r"[?#%\\\x00-\x1f\ud800-\udfff]")


def uid_of(name: str) -> str:
    """A name that can be one part of a URL's path as it is, which Dify's Xinference provider requires."""
    return _NOT_IN_A_UID.sub("-", "--".join(_parts(name))) or "model"


def aliases_of(name: str) -> list[str]:
    """The name itself, then shorter or safer spellings of it."""
    last = "".join(_parts(name)[-1:])
    return list(dict.fromkeys(filter(None, [name, name.rstrip("/"), uid_of(name), last, uid_of(last)])))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".", "..")]

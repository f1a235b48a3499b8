"""What clients may call a model."""

import re

from spanwise.checkpoint.gguf.filenames import is_gguf, stem_of

_NOT_IN_A_UID = re.compile(r"[?#%\\\x00-\x1f\ud800-\udfff]")


def uid_of(name: str) -> str:
    """A name that can be one part of a URL's path as it is, which Dify's Xinference provider requires."""
    return _NOT_IN_A_UID.sub("-", "--".join(_parts(name))) or "model"


def aliases_of(name: str) -> list[str]:
    """The name itself, then shorter or safer spellings of it."""
    last = "".join(_parts(name)[-1:])
    return list(dict.fromkeys(filter(None, [name, name.rstrip("/"), uid_of(name), last, uid_of(last)])))


def names_of(model: str, given: str | None) -> list[str]:
    """Those of a server's only model. Unless a name is given, a GGUF file is listed without its folder and suffix."""
    if given or not is_gguf(model):
        return aliases_of(given or model)
    return list(dict.fromkeys([*aliases_of(stem_of(model)), *aliases_of(model)]))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".", "..")]

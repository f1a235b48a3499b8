"""Keeps compiled kernels on disk, so that each is compiled once for a machine.

A file is named by a digest of all that went into it, and by one of its own bytes, so neither an outdated nor a damaged
one is ever loaded. It gets that name only when it is whole, so processes can share the folder.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from spanwise.utils import memo

VARIABLE = "SPANWISE_KERNEL_CACHE"
MAX_FILES = 1024
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.\w+")
_WRITABLE_BY_OTHERS = 0o022


def built(facts: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes to the path that it is given. It runs only if the `repr` of `facts` is new."""
    key, kept = _digest(repr(facts).encode()), _kept_folder()
    if kept and (path := _find(kept, key, suffix)):
        return path
    folder = kept if kept and os.access(kept, os.W_OK) else Path(_temporary_folder(os.getpid()).name)
    if path := _find(folder, key, suffix):
        return path
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        build(draft := Path(drafts, key + suffix))
        path = draft.replace(folder / f"{key}-{_digest(draft.read_bytes())}{suffix}")
    with suppress(OSError):
        memo.prune(folder, _OWN_FILE, MAX_FILES)
    return path


def _find(folder: Path, key: str, suffix: str) -> Path | None:
    for path in folder.glob(f"{key}-*{suffix}"):
        with suppress(OSError):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                with suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return path
    return None


def _kept_folder() -> Path | None:
    """The files are code that will run, so a folder in which another user can write isn't used."""
    with suppress(OSError, AttributeError):  # Windows has no user ids
        if folder := Path(given).absolute() if (given := os.environ.get(VARIABLE)) else memo.cache_folder("kernels"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if status.st_uid in (os.getuid(), 0) and not status.st_mode & _WRITABLE_BY_OTHERS:
                return folder
    return None


@cache
def _temporary_folder(process: int) -> "tempfile.TemporaryDirectory[str]":
    """It is removed when the process ends. A forked process has its own."""
    return tempfile.TemporaryDirectory(prefix="spanwise-")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]

"""Keeps compiled kernels on disk, so that each is compiled once for a machine.

A file is named by a digest of all that went into it, and by one of its own bytes, so neither an outdated nor a damaged
one is ever loaded. It gets that name only when it is whole, so processes can share the folder.
"""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from spanwise.utils import memo

VARIABLE = "SPANWISE_KERNEL_CACHE"
MAX_FILES = 1024
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.\w+")
_WRITABLE_BY_OTHERS = 0o022
_NO_EXECUTION = getattr(os, "ST_NOEXEC", 0)  # no library can be loaded from such a mount
_temporary_folders: dict[int, Path] = {}  # by process


def built(facts: object, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes to the path that it is given. It runs only if the `repr` of `facts` is new."""
    key, kept = _digest(repr(facts).encode()), _kept_folder()
    if kept and suffix == ".so" and os.statvfs(kept).f_flag & _NO_EXECUTION:
        kept = None
    for folder in (kept, _temporary_folders.get(os.getpid())):
        if folder and (path := _find(folder, key, suffix)):
            return path
    with tempfile.TemporaryDirectory() as drafts:
        build(draft := Path(drafts, key + suffix))
        content = draft.read_bytes()
    name = f"{key}-{_digest(content)}{suffix}"
    if kept:
        with suppress(OSError):  # it may be read-only, full or over its quota
            return _store(kept / name, content)
    return _store(_temporary_folder() / name, content)


def _store(path: Path, content: bytes) -> Path:
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        (draft := Path(drafts, path.name)).write_bytes(content)
        draft.replace(path)
    with suppress(OSError):
        memo.prune(path.parent, _OWN_FILE, MAX_FILES)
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


def _temporary_folder() -> Path:
    """A forked process has its own, and leaves its parent's alone when it ends."""
    if (process := os.getpid()) not in _temporary_folders:
        _temporary_folders[process] = Path(tempfile.mkdtemp(prefix="spanwise-"))
    return _temporary_folders[process]


@atexit.register
def _remove_temporary_folder() -> None:
    if folder := _temporary_folders.pop(os.getpid(), None):
        shutil.rmtree(folder, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]

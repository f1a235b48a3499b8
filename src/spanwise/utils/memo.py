"""Keeps the results of slow measurements on disk, so that a model that has run before starts sooner.

An entry is a small JSON file, named by a digest of all that its value depends on. So no entry is ever out of date: it
is only no longer asked for. One that can't be read or written is measured again.
"""

import hashlib
import json
import os
import platform
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from spanwise.utils.scoped import scoped_value

VARIABLE = "SPANWISE_CACHE"
MAX_ENTRIES = 4096
_MAX_BYTES = 32 * 1024  # of an entry
_VERSION = 1
_SOURCES = (".py", ".c", ".h", ".cu", ".cuh")
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(json|[0-9a-f]{32}\.tmp)")
# The variables by which the libraries choose devices, kernels and allocators.
_LIBRARY_VARIABLE = re.compile(
    r"(ATEN|BNB|CUBLAS|CUDA|CUDNN|DISABLE|DNNL|FLA|FLASH|HIP|MKL|NVIDIA|OMP|ONEDNN|PYTORCH|TORCH|TRANSFORMERS|TRITON|USE)_"
)

Value = TypeVar("Value")
_root: "ContextVar[Memo | None]" = ContextVar("root", default=None)
_apart = ""


@dataclass(frozen=True)
class Memo:
    """The entry for one key. With no folder it keeps nothing. Keys and values are data that JSON can hold."""

    folder: Path | None = None
    key: str = ""

    def __bool__(self) -> bool:
        return self.folder is not None

    def under(self, *facts: Any) -> "Memo":
        """The entry whose key has these facts as well. It keeps nothing if one of them isn't plain data."""
        try:
            return Memo(self.folder, digest(self.key, facts)) if self else self
        except (TypeError, ValueError):
            return Memo()

    def recall(self) -> Any:
        """The value, or None."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if self.folder and self._path.stat().st_size <= _MAX_BYTES:
                entry = json.loads(self._path.read_bytes())
                if entry == self._entry(entry["value"]):
                    with suppress(OSError):
                        os.utime(self._path)  # the least recently used go first
                    return entry["value"]
        return None

    def keep(self, value: Any) -> None:
        if not self.folder or len(text := json.dumps(self._entry(value), separators=(",", ":"))) > _MAX_BYTES:
            return
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                draft.write_text(text)
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
            prune(self.folder, _OWN_FILE, MAX_ENTRIES)

    def forget(self) -> None:
        if self.folder:
            with suppress(OSError):
                self._path.unlink()

    def get(self, measure: Callable[[], Value]) -> Value:
        """The value, measured now if it isn't known. False and the like aren't kept, since a failure may not last."""
        if not (value := self.recall()) and (value := measure()):
            self.keep(value)
        return value

    @property
    def _path(self) -> Path:
        assert self.folder
        return self.folder / f"{self.key}.json"

    def _entry(self, value: Any) -> dict[str, Any]:
        return {"version": _VERSION, "value": value, "checksum": digest(self.key, value)}


def root() -> Memo:
    """The entry for this machine and its software. Outside `remembering`, it keeps nothing."""
    return _root.get() or Memo()


@contextmanager
def remembering() -> Iterator[None]:
    """For a process that runs only Spanwise. A user's program may have changed a model in ways that no key shows."""
    variables = {name: value for name, value in os.environ.items() if _LIBRARY_VARIABLE.match(name)}
    with scoped_value(
        _root, Memo(cache_folder("measurements")).under(_apart, tuple(platform.uname())[:5], software(), variables)
    ):
        yield


def set_apart(label: str) -> None:
    """Let this process share entries only with those that have the same label."""
    global _apart
    _apart = label


def label() -> str:
    """What this process has been set apart with, if anything."""
    return _apart


@cache
def software() -> str:
    """A digest of Python's version, the installed packages and Spanwise's own files, as they were at the first call.

    Call it while importing. Files that change later are not the code that runs.
    """
    installed = (each for folder in sys.path if folder for each in Path(folder).glob("*.*-info"))
    own = (path for path in Path(__file__).parents[1].rglob("*") if path.suffix in _SOURCES)
    files = sorted({*own, *installed})
    return digest(sys.version, [(path, _last_change(path)) for path in files])


def _last_change(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_ctime_ns
    return None


def cache_folder(name: str) -> Path | None:
    """Where Spanwise keeps one kind of file between runs, unless it is to keep nothing."""
    if (given := os.environ.get(VARIABLE)) == "off":
        return None
    with suppress(RuntimeError):  # there is no home folder
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        default = Path(base if base.is_absolute() else "~/.cache", "spanwise")
        return Path(given or default, name).expanduser().absolute()
    return None


def prune(folder: Path, own_file: re.Pattern[str], most: int) -> None:
    """Remove the oldest files if there are too many. A quarter goes at once, so that their dates are seldom read."""
    paths = [path for path in folder.iterdir() if own_file.fullmatch(path.name)]
    if len(paths) > most:
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)[: -most * 3 // 4]:
            path.unlink(missing_ok=True)


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=os.fspath).encode()).hexdigest()

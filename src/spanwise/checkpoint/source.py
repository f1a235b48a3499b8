"""Where a model's files are: in a local folder, or on the Hub."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from spanwise.checkpoint.hub import NOT_FOUND_FIX, Repository
from spanwise.findings import SpanwiseError, refusal
from spanwise.utils.hub_cache import current_snapshot
from spanwise.utils.near_paths import absence_of, near_path
from spanwise.utils.textfiles import decode, expanded

LFS_POINTER = b"version https://git-lfs"
LFS_FIX = "run `git lfs pull` in that folder, or download the model with `hf download`"
_ACCESS_OPTIONS = ("cache_dir", "local_files_only", "proxies", "token")


class Stamp(NamedTuple):
    """What changes whenever a file is written or replaced, even by a copy that keeps its size and its date."""

    path: Path
    size: int
    modified: int
    changed: int


def stamp_of(path: Path | None) -> Stamp | None:
    """None unless it is a file."""
    with suppress(OSError):
        if path and path.is_file():
            status = path.stat()
            return Stamp(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@dataclass(frozen=True)
class Source:
    name: str  # as the user knows it
    location: str  # as `from_pretrained` takes it
    hub: dict[str, Any]  # revision, token and the like
    repository: Repository | None = field(default=None, compare=False, repr=False)  # None for a local folder
    stamps: dict[str, Stamp | None] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        """Stamp a folder's files before anything reads them."""
        if self.folder:
            self.stamps.update((path.name, stamp_of(path)) for path in self.folder.glob("*"))

    @classmethod
    def locate(cls, name_or_path: str | os.PathLike[str], hub: dict[str, Any], written: str = "") -> "Source":
        """`written` is what the user wrote, if that was more than the folder or the repository."""
        name = os.fspath(name_or_path)
        path = expanded(name)
        if name and path.is_dir():
            return cls(name, str(_readable(current_snapshot(path) or path)), hub)
        if path.is_file() and path.suffix.lower() == ".gguf":
            message = f"{name} is a GGUF file. A model is read from one, but an adapter or a tokenizer isn't."
            raise refusal("model-unsupported", message, "give the folder or the Hub name that it was converted from")
        if path.is_file():
            raise refusal("model-missing", f"{name} is a file.", f"give the model's folder: {path.parent}")
        if not name or name.strip("/").count("/") > 1 or name.startswith((".", "/", "~")) or "\\" in name:
            raise no_such_path(name)
        try:
            repository = Repository(name.rstrip("/"), hub)
        except SpanwiseError as error:
            raise _as_mistyped(error, written if written.startswith(f"{name}/") else name) from error.__cause__
        offline = {"local_files_only": True} if repository.is_offline else {}  # so that no library asks again
        return cls(name, repository.name, hub | offline, repository)

    @property
    def folder(self) -> Path | None:
        """The local folder, or None for a model on the Hub."""
        return None if self.repository else Path(self.location, self.in_repository(""))

    @cached_property
    def filenames(self) -> frozenset[str]:
        if not self.repository:
            return frozenset(path.name for path in Path(self.location, self.in_repository("")).glob("*"))
        prefix = self.in_repository("")
        return frozenset(name.removeprefix(prefix) for name in self.repository.files if name.startswith(prefix))

    def file(self, filename: str, download: bool = True) -> Path | None:
        """A file's path, or None if there is no such file. Large ones are for `download`."""
        name = self.in_repository(filename)
        if self.repository:
            return self.repository.file(name) if download else self.repository.cached(name)
        return path if (path := Path(self.location, name)).is_file() else None

    def size(self, filename: str) -> int | None:
        """A file's bytes, or None if there is no such file. Nothing is downloaded."""
        if path := self.file(filename, download=False):
            return path.stat().st_size
        return self.repository.sizes.get(self.in_repository(filename)) if self.repository else None

    def read(self, filename: str, start: int, stop: int) -> bytes:
        """A range of a file's bytes. If the file is on the Hub and isn't cached, only they are fetched."""
        path = self.file(filename, download=False)
        if self.repository and not path:
            return self.repository.read(self.in_repository(filename), start, stop)
        with (path or Path(self.location, self.in_repository(filename))).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def has_changed(self, filename: str) -> bool:
        """Whether a file has been written, replaced, added or removed since it was stamped."""
        is_watched = filename in self.stamps or (self.folder and "/" not in filename)
        return bool(is_watched) and self.stamps.get(filename) != stamp_of(self.file(filename, download=False))

    def settle(self, filename: str, is_expected: bool = True) -> None:
        """Fetch a small file that a library would silently do without, or make sure that there is none."""
        if self.repository:
            self.repository.settle(self.in_repository(filename), is_expected)

    def is_known_absent(self, filename: str) -> bool:
        """Whether the Hub's cache has a record that there is no such file."""
        return bool(self.repository and self.repository.is_known_absent(self.in_repository(filename)))

    def download(self, filenames: Iterable[str]) -> None:
        if self.repository:
            self.repository.download([self.in_repository(name) for name in filenames])

    def within(self, subfolder: str) -> "Source":
        return replace(
            self, name=f"{self.name}/{subfolder}", hub=self.hub | {"subfolder": self.in_repository(subfolder)}
        )

    def json(self, filename: str, kind: type = dict) -> Any:
        """The file's content, which must be of that kind, or None if there is no such file."""
        path = self.file(filename)
        if path is None:
            return None
        data = path.read_bytes()
        if data.startswith(LFS_POINTER):
            raise refusal("checkpoint-damaged", f"{filename} in {self.name} is a Git LFS pointer.", LFS_FIX)
        try:
            content = json.loads(data)
        except ValueError as error:
            message = f"{filename} in {self.name} is not valid JSON: {error}."
            raise refusal("checkpoint-damaged", message, "mend it, or copy it again") from error
        if not isinstance(content, kind):
            name = "object" if kind is dict else "array"
            raise refusal("checkpoint-damaged", f"{filename} in {self.name} is not a JSON {name}.", "copy it again")
        return content

    def in_repository(self, filename: str) -> str:
        return f"{self.hub['subfolder'].strip('/')}/{filename}" if self.hub.get("subfolder") else filename

    def ask_hub(self, question: Callable[..., Any], *args: Any) -> Any:
        """Call a huggingface_hub function on this repository. Returns None if the Hub is off."""
        return self.repository and self.repository.ask(question, *args)


def access_options(hub: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model's Hub options that hold for any other repository too, unlike its revision and its subfolder."""
    return {name: value for name, value in hub.items() if name in _ACCESS_OPTIONS}


def no_such_path(name: str) -> SpanwiseError:
    return refusal("model-missing", absence_of(name), "give a model's folder, its GGUF file or its Hub name")


def _as_mistyped(error: SpanwiseError, name: str) -> SpanwiseError:
    """The Hub's refusal of a name that was more likely meant as a path. Logging in wouldn't help with that."""
    [finding], path = error.findings, Path(name)
    near, is_gguf = near_path(path), path.suffix.lower() == ".gguf"
    # On the Hub a model is owner/repository, and a file is owner/repository/file.gguf.
    is_too_short = len(path.parts) < (3 if is_gguf else 2)
    if finding.fix == NOT_FOUND_FIX and (near or is_too_short or Path(path.parts[0]).is_dir()):
        [local] = no_such_path(name).findings
        return SpanwiseError(replace(local, message=f"{local.message}\nThe Hub has no such model either."))
    hint = f"\nDid you mean {near}?" if near else f"\nThere is no file {name!r} here either." * is_gguf
    return SpanwiseError(replace(finding, message=finding.message + hint))


def _readable(folder: Path) -> Path:
    """A folder that transformers can read. If JSON files have byte-order marks, it is links and clean copies."""
    marked = {path for path in (*folder.glob("*.json"), *folder.glob("*.jinja")) if _has_mark(path)}
    if not marked:
        return folder
    scratch = tempfile.mkdtemp(prefix="spanwise-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    view = Path(scratch, folder.resolve().name)
    view.mkdir()
    for path in folder.iterdir():
        if path in marked:
            (view / path.name).write_text(decode(path.read_bytes(), path), encoding="utf-8")
            continue
        try:
            (view / path.name).symlink_to(path.resolve())
        except OSError:  # Windows allows symbolic links only in developer mode
            if path.is_file():
                (view / path.name).hardlink_to(path.resolve())
    return view


def _has_mark(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) in (b"\xef\xbb", b"\xff\xfe", b"\xfe\xff")

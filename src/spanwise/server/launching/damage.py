"""Marks the folders whose files are damaged, cheaply enough for every listing. Only a plan can refuse a launch."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from spanwise.findings import Finding, SpanwiseError, listing
from spanwise.server.launching.folders import Folder

_OF_THE_FILES = ("checkpoint-damaged", "weights-missing", "model-missing")
_PICKLE = b"\x80"


class DamageRecord:
    """What a quick check or a plan has found in each folder, until its files change."""

    def __init__(self) -> None:
        self._checked: dict[Path, tuple[float, str | None]] = {}
        self._planned: dict[Path, tuple[float, str | None]] = {}

    def of(self, folder: Folder) -> str | None:
        if folder.findings or folder.is_adapter:  # its links may lead anywhere, so it isn't read
            return None
        changed, damage = self._checked.get(folder.path, (None, None))
        if changed != folder.changed:
            damage = _quick_check(folder)
            self._checked[folder.path] = folder.changed, damage
        changed, planned = self._planned.get(folder.path, (None, None))
        return damage or (planned if changed == folder.changed else None)

    def learn(self, folder: Folder | None, of_plan: Iterable[Finding]) -> None:
        errors = (each.message for each in of_plan if each.severity == "error" and each.cause in _OF_THE_FILES)
        if folder:
            self._planned[folder.path] = folder.changed, next(errors, None)

    @contextmanager
    def learning(self, folder: Folder | None) -> Iterator[None]:
        """Learn from a block that plans, and raises the plan's errors."""
        try:
            yield
        except SpanwiseError as error:
            self.learn(folder, error.findings)
            raise
        self.learn(folder, ())


def _quick_check(folder: Folder) -> str | None:
    if folder.is_gguf:
        from spanwise.server.launching.gguf_files import damage_of

        return damage_of(folder.path)
    if folder.model_type is None and folder.task == "generate":
        return "config.json is missing, or can't be read."
    if not folder.size:
        return "it has no weights."
    try:
        present = {file.name for file in folder.path.iterdir() if file.is_file()}
        needed = _weight_files(folder.path, present)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return "the index of its weights can't be read."
    if absent := needed - present:
        return f"it lacks {listing(sorted(absent))}."
    broken = sorted(name for name in needed if not _is_whole(folder.path / name))
    return f"{listing(broken)} can't be read whole." if broken else None


def _weight_files(folder: Path, present: set[str]) -> set[str]:
    """The files that transformers would choose."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if name in present:
            return {name}
        if (index := f"{name}.index.json") in present:
            return set(map(str, json.loads((folder / index).read_bytes())["weight_map"].values()))
    return set()


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, framework="numpy"):  # compares the header with the file's length
                return True
        with file.open("rb") as content:
            return content.read(1) == _PICKLE or zipfile.is_zipfile(content)
    except (OSError, SafetensorError):
        return False

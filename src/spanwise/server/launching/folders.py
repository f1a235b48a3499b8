"""The models under a folder. A request can only choose among these: no path is ever built from what it says."""

import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from spanwise.findings import Finding, listing
from spanwise.server.names import uid_of
from spanwise.utils.hub_cache import REPOSITORY_PREFIX, current_snapshot
from spanwise.utils.tasks import MODULES_FILE, default_task

MAX_DEPTH = 5
_WEIGHTS = re.compile(r".*\.(safetensors|gguf)|(pytorch|adapter)_model.*\.bin")


@dataclass(frozen=True)
class Folder:
    name: str  # its path under the root, or the Hub name of a folder from the Hub's cache
    path: Path
    size: int = 0  # of its weight files
    model_type: str | None = None
    vision: bool = False
    changed: float = 0  # when any of its files last did
    findings: tuple[Finding, ...] = ()  # why it can't be launched
    task: str = "generate"  # unless a launch asks for another
    is_adapter: bool = False

    @property
    def unreadable(self) -> list[Finding]:
        """Why not even another model may use it, as its adapter or its draft model."""
        return [finding for finding in self.findings if finding.cause == "model-missing"]


def describe_folder(name: str, path: Path) -> Folder:
    """A folder that the operator has named. Its links may lead anywhere, and so may an adapter's base model."""
    try:
        return replace(_describe(Path(path.anchor), name, path), findings=())
    except OSError as error:
        return _unreadable(name, path, error)


def find_models(root: Path) -> dict[str, Folder]:
    """By uid. Folders that would share one each get a suffix, so that no uid passes from one model to another."""
    root = root.resolve()
    folders = list(_search(root, root))
    uses = Counter(uid_of(folder.name) for folder in folders)

    def uid(folder: Folder) -> str:
        plain, digest = uid_of(folder.name), zlib.crc32(os.fsencode(folder.path.relative_to(root)))
        return plain if uses[plain] == 1 else f"{plain}-{digest:08x}"

    return {uid(folder): folder for folder in folders}


def _search(root: Path, path: Path) -> Iterator[Folder]:
    parts = path.relative_to(root).parts
    name = "/".join(parts) or root.name
    if not _is_within(root, path):
        yield Folder(name, path, findings=(_leads_outside(name),))
        return
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        if path.name.startswith(REPOSITORY_PREFIX) and (cached := current_snapshot(path)):
            yield _describe(root, path.name.removeprefix(REPOSITORY_PREFIX).replace("--", "/"), cached)
            return
        folder = _describe(root, name, path)
    except OSError as error:
        yield _unreadable(name, path, error)
        return
    if folder.model_type or any(_WEIGHTS.fullmatch(entry.name) for entry in entries):
        yield folder
    if len(parts) < MAX_DEPTH and not (folder.model_type and parts):
        for entry in entries:
            if entry.is_dir() and not _is_within(entry.resolve(), path):  # a link to an ancestor would never end
                yield from _search(root, entry)


def _describe(root: Path, name: str, path: Path) -> Folder:
    files = [entry for entry in path.iterdir() if entry.is_file()]
    read = partial(_read_json, root, path)
    config, of_modules = read("config.json") or {}, path.glob("*/*") if read(MODULES_FILE, list) else ()
    outside = sorted(str(file.relative_to(path)) for file in (*files, *of_modules) if not _is_within(root, file))
    findings = [_leads_outside(f"{listing(outside)} in {name}")] if outside else []
    is_adapter = (path / "adapter_config.json").exists()
    if is_adapter:  # transformers would follow it to a base model, wherever that is
        fix = "launch its base model with this as the adapter, or name it in a --config file"
        findings.append(Finding("model-unsupported", f"{name} is an adapter, whose base model is elsewhere.", fix))
    size = sum(file.stat().st_size for file in files if _WEIGHTS.fullmatch(file.name))
    model_type = config.get("model_type") or ("unknown" if "architectures" in config else None)
    changed = max(entry.stat().st_ctime for entry in (path, *files))
    facts = size, model_type and str(model_type), "vision_config" in config, changed
    return Folder(name, path, *facts, tuple(findings), default_task(read), is_adapter)


def _unreadable(name: str, path: Path, error: OSError) -> Folder:
    return Folder(name, path, findings=(Finding("model-missing", f"can't read {name}: {error.strerror}."),))


def _read_json(root: Path, folder: Path, filename: str, kind: type = dict) -> Any:
    with suppress(OSError, ValueError):  # planning says what is wrong with it
        if _is_within(root, folder / filename):
            content = json.loads((folder / filename).read_bytes())
            return content if isinstance(content, kind) else None
    return None


def _is_within(root: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)


def _leads_outside(what: str) -> Finding:
    fix = "copy the files (cp -L) or bind-mount them there, or give a --models-dir that holds the target too"
    return Finding("model-missing", f"{what}: a link that leads out of the models folder isn't followed.", fix)

"""The models under a folder. A request can only choose among these: no path is ever built from what it says."""

import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanwise.checkpoint.gguf.filenames import is_gguf, is_quantization, parse_name, stem_of, tag_of
from spanwise.config import LoadOptions
from spanwise.findings import Finding, listing
from spanwise.server.names import uid_of
from spanwise.utils.hub_cache import REPOSITORY_PREFIX, current_snapshot
from spanwise.utils.tasks import MODULES_FILE, default_task

if TYPE_CHECKING:
    from spanwise.server.launching.gguf_files import GgufFile

MAX_DEPTH = 5
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_READ_BESIDE_GGUF = (".json", ".jinja", ".model", ".txt")  # a file that has no tokenizer takes its folder's


@dataclass(frozen=True)
class Folder:
    """A model's files: a folder, or a GGUF file with its other parts and its projector."""

    name: str  # its path under the root, or the Hub name of a folder from the Hub's cache
    path: Path
    size: int = 0  # of its weight files
    model_type: str | None = None
    vision: bool = False
    changed: float = 0  # when any of its files last did
    findings: tuple[Finding, ...] = ()  # why it can't be launched
    task: str = "generate"  # unless a launch asks for another
    is_adapter: bool = False
    is_gguf: bool = False
    holder: str | None = None  # the name of a GGUF file's folder, if that has no other model
    aliases: tuple[str, ...] = ()

    @property
    def unreadable(self) -> list[Finding]:
        """Why not even another model may use it, as its adapter or its draft model."""
        return [finding for finding in self.findings if finding.cause == "model-missing"]


def describe_model(name: str, model: str, options: LoadOptions) -> Folder | None:
    """A model that the operator has named, if it is local. Its links and an adapter's base may lead anywhere."""
    path = Path(model).absolute()
    try:
        if not (path.exists() or Path(parse_name(model).place).is_dir()):
            return None
        if path.is_dir() and not _has_gguf(path):
            return replace(_describe(Path(path.anchor), name, path), findings=())
        from spanwise.server.launching.gguf_files import file_named

        if file := file_named(model, options):
            return _describe_gguf(Path(path.anchor), name, file, ())
        folder = _describe(Path(path.anchor), name, path) if path.is_dir() else None
        return replace(folder, findings=()) if folder and folder.size else None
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
        if cached := current_snapshot(path) if path.name.startswith(REPOSITORY_PREFIX) else None:
            name = path.name.removeprefix(REPOSITORY_PREFIX).replace("--", "/")
        folder = _describe(root, name, cached or path)
        is_last = bool(cached or (folder.model_type and parts))
        files = _gguf_models(root, folder, bool(cached), is_last) if _has_gguf(folder.path) else []
    except OSError as error:
        yield _unreadable(name, path, error)
        return
    has_weights = bool(folder.size) or any(_WEIGHTS.fullmatch(entry.name) for entry in entries)
    if has_weights or (not files and (cached or folder.model_type)):  # GGUF files may have a config.json beside them
        yield folder
    elif len(files) == 1:
        files = [replace(files[0], holder=name)]
    yield from files
    if len(parts) < MAX_DEPTH and not is_last:
        for entry in entries:
            if entry.is_dir() and not _is_within(entry.resolve(), path):  # a link to an ancestor would never end
                yield from _search(root, entry)


def _has_gguf(folder: Path) -> bool:
    return any(is_gguf(path.name) for pattern in ("*", "*/*") for path in folder.glob(pattern))


def _gguf_models(root: Path, folder: Folder, is_repository: bool, with_subfolders: bool) -> list[Folder]:
    """A download is named as llama.cpp's -hf has it, and any other file by its path. No name depends on other files."""
    from spanwise.server.launching.gguf_files import files_in, name_in_older_cache

    if is_quantization(folder.path.name) and folder.path != root:  # the folder above has listed its files
        return []
    beside = [path for path in folder.path.iterdir() if path.suffix in _READ_BESIDE_GGUF]
    found = []
    for file in files_in(folder.path, with_subfolders):
        stem, tagged = stem_of(file.path.name), f"{folder.name}:{tag_of(str(file.path.relative_to(folder.path)))}"
        by_path = "/".join([*file.path.parent.relative_to(root).parts, stem])
        name = tagged if is_repository else name_in_older_cache(file.path) or by_path
        aliases = (stem, file.path.name, *([tagged] if folder.path != root else []))
        found.append(replace(_describe_gguf(root, name, file, beside), aliases=aliases))
    return found


def _describe_gguf(root: Path, name: str, file: "GgufFile", beside: Iterable[Path]) -> Folder:
    if outside := sorted({path.name for path in (file.path, *file.files, *beside) if not _is_within(root, path)}):
        return Folder(name, file.path, findings=(_leads_outside(f"{listing(outside)} of {name}"),), is_gguf=True)
    states = [path.stat() for path in file.files if path.exists()]
    size, changed = sum(each.st_size for each in states), max((each.st_ctime for each in states), default=0)
    return Folder(name, file.path, size, file.architecture, file.has_projector, changed, is_gguf=True)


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

"""Tells whether two checkpoints are the same, and whether one's files changed while it was loading."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.pooling.config import pooling_files
from spanwise.checkpoint.processor import gguf_vocabulary
from spanwise.checkpoint.source import Source, Stamp, stamp_of
from spanwise.compat.own_code import is_own_code
from spanwise.findings import listing, refusal

_PROMPT_FILE = re.compile(r"(tokenizer|chat_template|generation_config|(pre)?processor_config|vocab|merges)[\w.]*")
# Earlier releases left these out of a fingerprint.
_FURTHER_FILE = re.compile(
    r"(special_tokens_map|added_tokens|tekken|quant\w*_config)\.json|[^/]*\.(model|tiktoken|spm)"
)
# Of a repository. Its other files may reach the cache at any later time, through another program.
_ALWAYS_FETCHED = re.compile(r"((adapter_|tokenizer_)?config|tokenizer)\.json|chat_template\.jinja")
_PREFERRED_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")  # transformers takes them over any others
_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "base_model_name_or_path")
_SAMPLES, _SAMPLE_SIZE = 4096, 4096
_CHUNK = 2**20


def digests(checkpoint: Checkpoint) -> tuple[str, str]:
    """A few characters for all that answers depend on, and the same as earlier releases made it, from samples.

    This downloads the weights of a model on the Hub.
    """
    checkpoint.download()
    for source, name in _watched(checkpoint):
        if name not in source.stamps and (source.repository or "/" in name):
            source.stamps[name] = stamp_of(source.file(name))
    whole = [*_facts(checkpoint, _digest), *filter(None, _further_facts(checkpoint))]
    return _short(whole), _short(_facts(checkpoint, _sampled_digest))


def stamps(checkpoint: Checkpoint) -> str:
    """A few characters that change whenever a file of a loaded model is written or replaced. No file is read."""
    weights = {name for _, _, files in _parts(checkpoint) for name in files}
    found = {
        stamp_of(source.file(name, download=False))
        for source, name in _watched(checkpoint)
        if not source.repository or name in weights or _ALWAYS_FETCHED.fullmatch(name)
    }
    return _short(sorted(map(str, filter(None, found))))


def file_stamps(checkpoint: Checkpoint) -> list[Any]:
    """The stamps of all that is in a model's folders, as it was before anything read it, and of its files as they are.

    A path in the Hub's cache names the commit, which stands for the files that haven't been downloaded.
    """
    watched = list(_watched(checkpoint))
    paths = {path for source, name in watched if (path := source.file(name, download=False))}
    folders = {source.location: source.stamps for source, _ in watched if source.folder}
    return [folders, [(path, stamp_of(path)) for path in sorted(paths)]]


def check_unchanged(checkpoint: Checkpoint) -> None:
    """Call it after loading. Otherwise the model could be parts of two, or another than the digests say."""
    if changed := {name for source, name in _watched(checkpoint) if source.has_changed(name)}:
        message = f"{listing(sorted(changed))} changed while {checkpoint.name} was loading."
        raise refusal("checkpoint-damaged", message, "start again once nothing is writing the model's files")


def fingerprint(checkpoint: Checkpoint) -> dict[str, str]:
    """Each setting of a checkpoint's config, and a digest of each file of weights or code.

    This downloads the weights of a model on the Hub, and reads them all.
    """
    checkpoint.download()
    return _model_facts(checkpoint, _digest)


def _parts(checkpoint: Checkpoint) -> Iterator[tuple[Source, str | None, tuple[str, ...]]]:
    """The model and its adapter, each with the names of its config and of its weight files. GGUF has no config file."""
    yield checkpoint.source, None if checkpoint.gguf else "config.json", checkpoint.headers.files
    if checkpoint.projector:
        yield checkpoint.projector.source, None, checkpoint.projector.files
    if checkpoint.adapter:
        yield checkpoint.adapter, "adapter_config.json", checkpoint.adapter_headers.files


def _prompt_sources(checkpoint: Checkpoint) -> Iterator[Source]:
    """Where files for prompts and sampling count. Those beside a GGUF file with a tokenizer may be anyone's."""
    if not gguf_vocabulary(checkpoint.source, checkpoint.options):
        yield checkpoint.source
    if checkpoint.adapter:
        yield checkpoint.adapter


def _model_facts(checkpoint: Checkpoint, digest: Callable[[Path], str]) -> dict[str, str]:
    facts = {}
    for source, config, files in _parts(checkpoint):
        for name, value in ((config and source.json(config)) or {}).items():
            if name not in _NOT_THE_MODEL:
                facts[f"{name} in {config}"] = json.dumps(value, sort_keys=True)
        facts |= _digests(source, list(files), digest)
    facts |= _digests(checkpoint.source, list(checkpoint.headers.optional_files), digest)  # as stored digests have them
    if is_own_code(checkpoint.model_class):
        code = {name: checkpoint.source.file(name) for name in checkpoint.source.filenames if name.endswith(".py")}
        main = Path(inspect.getfile(checkpoint.model_class))  # which may come from another repository
        for name, path in ({main.name: main} | code).items():
            facts[name] = (
                f"digest {hashlib.sha256(path.read_text('utf-8-sig', 'replace').encode()).hexdigest()[:12]}"
                if path
                else ""
            )
    return facts


def _facts(checkpoint: Checkpoint, digest: Callable[[Path], str]) -> list[dict[str, str]]:
    """The model's facts, and a digest of each file that prompts and sampling depend on."""
    prompt_files = [
        _digests(source, list(filter(_PROMPT_FILE.fullmatch, source.filenames)), digest)
        for source in _prompt_sources(checkpoint)
    ]
    return [_model_facts(checkpoint, digest), *prompt_files]


def _further_facts(checkpoint: Checkpoint) -> Iterator[dict[str, str]]:
    for source, names in _further_files(checkpoint):
        yield _digests(source, names, _digest)
    if isinstance(templates := getattr(checkpoint.processor, "chat_template", None), dict):
        yield templates  # the named ones, whose files are in a subfolder


def _further_files(checkpoint: Checkpoint) -> Iterator[tuple[Source, list[str]]]:
    """The rest of the tokenizer's files, with its own code, and those of a tokenizer from elsewhere."""

    def further(source: Source) -> list[str]:
        may_have_code = checkpoint.options.trust_remote_code and "tokenizer_config.json" in source.filenames
        has_code = may_have_code and "auto_map" in (source.json("tokenizer_config.json") or {})
        return [
            name for name in source.filenames if _FURTHER_FILE.fullmatch(name) or (has_code and name.endswith(".py"))
        ]

    for source in _prompt_sources(checkpoint):
        yield source, further(source)
    if other := checkpoint.tokenizer_source:
        yield other, [*filter(_PROMPT_FILE.fullmatch, other.filenames), *further(other)]


def _watched(checkpoint: Checkpoint) -> Iterator[tuple[Source, str]]:
    for source, config, files in _parts(checkpoint):
        code = [name for name in source.filenames if name.endswith(".py") and is_own_code(checkpoint.model_class)]
        others = (config, *(_PREFERRED_WEIGHTS if source.folder else ())) if config else ()
        yield from ((source, name) for name in (*files, *code, *others))
    for source in _prompt_sources(checkpoint):
        yield from ((source, name) for name in filter(_PROMPT_FILE.fullmatch, source.filenames))
    for source, names in _further_files(checkpoint):
        yield from ((source, name) for name in names)
    if checkpoint.pooling:
        own = checkpoint.adapter if checkpoint.adapter and not checkpoint.options.adapter else checkpoint.source
        yield from ((own, name) for name in pooling_files(own))


def _digests(source: Source, names: list[str], digest: Callable[[Path], str]) -> dict[str, str]:
    paths = {name: path for name in names if (path := source.file(name))}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(paths, threads.map(digest, paths.values()), strict=True))


def _digest(path: Path) -> str:
    return _whole_digest(path, stamp_of(path))


@cache
def _whole_digest(path: Path, stamp: Stamp | None) -> str:
    """A file is read again only when its stamp is new."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
        return f"{file.tell():,} bytes with digest {digest.hexdigest()[:12]}"


def _sampled_digest(path: Path) -> str:
    """The same as `_digest` for a file of up to 16 MiB."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_SIZE)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_SIZE))
    return f"{size:,} bytes with digest {digest.hexdigest()[:12]}"


def _short(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]

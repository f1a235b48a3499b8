"""Tells whether two checkpoints are the same, without reading all its weights."""

import hashlib
import inspect
import json
import re
from pathlib import Path

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.own_code import is_own_code

SAMPLES, SAMPLE_SIZE = 4096, 4096  # so a file of up to 16 MiB is read whole
_PROMPT_FILE = re.compile(r"(tokenizer|chat_template|generation_config|(pre)?processor_config|vocab|merges)[\w.]*")
_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "base_model_name_or_path")


def fingerprint(checkpoint: Checkpoint) -> dict[str, str]:
    """Each setting of a checkpoint's config, and a digest of each file of weights or code.

    This downloads the weights of a model on the Hub.
    """
    parts = [(checkpoint.source, "config.json", checkpoint.headers.files)]
    if checkpoint.adapter:
        parts.append((checkpoint.adapter, "adapter_config.json", checkpoint.adapter_headers.files))
    facts = {}
    for source, config, files in parts:
        for name, value in (source.json(config) or {}).items():
            if name not in _NOT_THE_MODEL:
                facts[f"{name} in {config}"] = json.dumps(value, sort_keys=True)
        facts |= {name: _digest(path) for name in files if (path := source.file(name))}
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


def digest_of(checkpoint: Checkpoint) -> str:
    """The `fingerprint`, and the files that prompts and answers depend on, as a few characters."""
    facts = [fingerprint(checkpoint)]
    for source in filter(None, (checkpoint.source, checkpoint.adapter)):
        names = filter(_PROMPT_FILE.fullmatch, source.filenames)
        facts.append({name: _digest(path) for name in names if (path := source.file(name))})
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _digest(path: Path) -> str:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // SAMPLES, SAMPLE_SIZE)):
            file.seek(start)
            digest.update(file.read(SAMPLE_SIZE))
    return f"{size:,} bytes with digest {digest.hexdigest()[:12]}"

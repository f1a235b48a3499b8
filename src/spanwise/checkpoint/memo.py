"""The key under which a model's measurements are remembered: its files, its code, its options and the cards."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from spanwise.checkpoint.fingerprint import file_stamps
from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.own_code import is_own_code
from spanwise.findings import SpanwiseError
from spanwise.hardware.gpus import describe_gpus
from spanwise.utils import memo
from spanwise.utils.memo import Memo

_DRIVER = Path("/proc/driver/nvidia/version")


def memo_of(checkpoint: Checkpoint) -> Memo:
    """The options that say where it goes are left out. A measurement that depends on that adds it to its key."""
    if not (root := memo.root()):
        return root
    given = checkpoint.options
    options = replace(
        given, gpus=None, max_memory=None, requested_context=None, task=given.task if given.pools else None
    )
    try:
        return root.under(file_stamps(checkpoint), sorted({*_code(checkpoint)}), vars(options), _hardware())
    except (SpanwiseError, OSError):  # whatever needs that file will say so
        return Memo()


def _code(checkpoint: Checkpoint) -> Iterator[str]:
    """Digests of the model's Python files as they were imported. Its own code may come from another repository."""
    processor = None if _has_only_data(checkpoint) or checkpoint.has_damaged_processor else checkpoint.processor
    parts = checkpoint.config, processor, *(getattr(processor, name, None) for name in ("tokenizer", "image_processor"))
    own = [kind.__module__ for kind in (checkpoint.model_class, *map(type, parts)) if is_own_code(kind)]
    packages = tuple(f"{name.rpartition('.')[0]}." for name in own)
    for name in {checkpoint.model_class.__module__, *own, *(n for n in list(sys.modules) if n.startswith(packages))}:
        if file := getattr(sys.modules.get(name), "__file__", None):
            yield hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _has_only_data(checkpoint: Checkpoint) -> bool:
    """A GGUF file's tokenizer brings no code, and takes seconds to build."""
    return checkpoint.gguf is not None and not checkpoint.options.trust_remote_code


def _hardware() -> list[Any]:
    found: list[Any] = [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    with suppress(OSError):
        found.append(_DRIVER.read_text())
    return found + [vars(replace(gpu, free=0)) for gpu in describe_gpus()]

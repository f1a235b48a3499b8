"""The functions that `import spanwise` offers."""

import logging
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.processor import load_processor
from spanwise.findings import Finding, raise_errors
from spanwise.machine.gpus import describe_gpus
from spanwise.options import GpuChoice, MemoryLimits, Options
from spanwise.planning.plan import plan_by_weight
from spanwise.runtime.loading import load_model
from spanwise.runtime.placement import apply_map

_log = logging.getLogger("spanwise")
Module = TypeVar("Module", bound=nn.Module)


def load(
    name_or_path: str | os.PathLike[str],
    gpus: GpuChoice = None,
    max_memory: MemoryLimits = None,
    *,
    dtype: Any = "auto",
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
    **from_pretrained_options: Any,
) -> tuple[Any, Any]:
    """Load a model across GPUs. Returns an ordinary transformers model, and its tokenizer or processor."""
    options = Options(gpus, max_memory, None, dtype, tokenizer, trust_remote_code, from_pretrained_options)
    checkpoint = read_checkpoint(name_or_path, options)
    processor = load_processor(checkpoint)
    dtype = checkpoint.dtype if options.dtype_name == "auto" else options.dtype_name
    plan = plan_by_weight(checkpoint.skeleton(dtype), dtype, describe_gpus(), options)
    _heed(plan.findings)
    return load_model(checkpoint, plan), processor


def place(module: Module, gpus: GpuChoice = None, max_memory: MemoryLimits = None) -> Module:
    """Spread a module that is already in memory across GPUs, by the size of its weights, and return it."""
    plan = plan_by_weight(module, "", describe_gpus(), Options(gpus, max_memory))
    _heed(plan.findings)
    apply_map(module, plan.device_map)
    return module


def _heed(findings: Iterable[Finding]) -> None:
    raise_errors(findings)
    for finding in findings:
        _log.warning("%s", finding)

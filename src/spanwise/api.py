"""The functions that `import spanwise` offers."""

import logging
import os
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn

from spanwise.machine.gpus import describe_gpus
from spanwise.options import GpuChoice, MemoryLimits, Options
from spanwise.planning.by_weight import split_by_weight
from spanwise.planning.plan import Plan
from spanwise.runtime.loading import Loader
from spanwise.runtime.placement import apply_map
from spanwise.scripts.protection import protected

_log = logging.getLogger("spanwise")
_protection = ExitStack()
Module = TypeVar("Module", bound=nn.Module)


def load(
    name_or_path: str | os.PathLike[str],
    gpus: GpuChoice = None,
    max_memory: MemoryLimits = None,
    *,
    context: int | None = None,
    batch: int = 1,
    images: int | None = None,
    dtype: Any = "auto",
    quantize: str | None = None,
    attention: str = "auto",
    max_tiles: int | None = None,
    links: str = "host",
    offload: bool = False,
    device_map: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    **from_pretrained_options: Any,
) -> tuple[Any, Any]:
    """Load a model across GPUs. Returns an ordinary transformers model, and its tokenizer or processor.

    Raises `SpanwiseError`, before any weights are read, if the plan has an error. docs/library.md has the options.
    """
    own = {name: value for name, value in locals().items() if name not in ("name_or_path", "from_pretrained_options")}
    loader = Loader.prepare(name_or_path, Options.of(**own, **from_pretrained_options))
    loader.check()
    for finding in loader.plan.findings:
        _log.log(logging.INFO if finding.cause == "estimate" else logging.WARNING, "%s", finding)
    return loader.load(), loader.checkpoint.processor


def plan(
    name_or_path: str | os.PathLike[str], gpus: GpuChoice = None, max_memory: MemoryLimits = None, **options: Any
) -> Plan:
    """What `load` would do with the same arguments, found without reading any weights.

    A model that doesn't fit, or has damaged weights, still gets a plan: see its `fits` and `findings`.
    """
    return Loader.prepare(name_or_path, Options.of(gpus=gpus, max_memory=max_memory, **options)).plan


def place(module: Module, gpus: GpuChoice = None, max_memory: MemoryLimits = None) -> Module:
    """Spread a module that is already in memory across GPUs, by the size of its weights, and return it."""
    device_map = split_by_weight(module, describe_gpus(), Options(gpus, max_memory))
    if device_map == {"": "cpu"}:
        _log.warning("No GPU found: the module runs on the CPU.")
    apply_map(module, device_map)
    return module


def protect(**options: Any) -> ExitStack:
    """From here on, do in this process what `spanwise run` does for a script.

    `options` are `load`'s, and win over those of the calls that it takes over. Calling it again replaces them.
    It lasts until the result is closed, which a `with` block does.
    """
    _protection.close()
    _protection.enter_context(protected(options))
    return _protection

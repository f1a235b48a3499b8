"""The functions that `import spanwise` offers. Each imports torch only if it needs it."""

import inspect
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from spanwise.config import LOAD_OPTIONS, GpuChoice, LoadOptions, MemoryLimits
from spanwise.diagnostics.doctor.diagnose import diagnose
from spanwise.diagnostics.doctor.report import Report
from spanwise.planning.plan import Plan
from spanwise.simulator.config import SimulatorConfig

if TYPE_CHECKING:
    from torch import nn

Module = TypeVar("Module", bound="nn.Module")
Function = TypeVar("Function", bound=Callable[..., Any])

_log = logging.getLogger("spanwise")
_protection = ExitStack()


def _with_load_options(function: Function) -> Function:
    """List the declared load options in a function's signature, for `help` and for completion."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    declared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation)
        for name, option in LOAD_OPTIONS.items()
        if name not in signature.parameters
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *declared, rest])
    return function


@_with_load_options
def load(
    name_or_path: str | os.PathLike[str], gpus: GpuChoice = None, max_memory: MemoryLimits = None, **options: Any
) -> tuple[Any, Any]:
    """Load a model across GPUs. Returns an ordinary transformers model, and its tokenizer or processor.

    Raises `SpanwiseError`, before any weights are read, if the plan has an error. docs/library.md has the options;
    those that aren't Spanwise's go to `from_pretrained`.
    """
    from spanwise.runtime.loader import Loader

    loader = Loader.prepare(
        name_or_path, LoadOptions.of(gpus=gpus, max_memory=max_memory, **options).require_no_engine()
    )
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
    from spanwise.runtime.loader import Loader

    return Loader.prepare(name_or_path, LoadOptions.of(gpus=gpus, max_memory=max_memory, **options)).plan


def place(module: Module, gpus: GpuChoice = None, max_memory: MemoryLimits = None) -> Module:
    """Spread a module that is already in memory across GPUs, by the size of its weights, and return it."""
    from spanwise.hardware.gpus import describe_gpus
    from spanwise.planning.by_weight import split_by_weight
    from spanwise.runtime.placement import apply_map

    device_map = split_by_weight(module, describe_gpus(), LoadOptions(gpus, max_memory))
    if device_map == {"": "cpu"}:
        _log.warning("No GPU found: the module runs on the CPU.")
    apply_map(module, device_map)
    return module


def protect(**options: Any) -> ExitStack:
    """From here on, do in this process what `spanwise run` does for a script.

    `options` are `load`'s, and win over those of the calls that it takes over. Calling it again replaces them.
    It lasts until the result is closed, which a `with` block does.
    """
    from spanwise.autopatch.protection import protected

    _protection.close()
    _protection.enter_context(protected(options))
    return _protection


def doctor(skip_links: bool = False, include_busy: bool = False) -> Report:
    """Check each GPU, and whether copies between them arrive. The report has the fields of `spanwise doctor --json`.

    On a bad link a copy can hang a GPU, at worst until a reboot. `skip_links` leaves those tests out. GPUs that
    other programs use are left out, unless `include_busy` is set.
    """
    report = diagnose(not skip_links, _log.warning, include_busy=include_busy)
    return report.as_simulated() if SimulatorConfig.inherited() else report

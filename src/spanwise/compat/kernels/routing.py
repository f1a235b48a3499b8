"""Sends each attention call to the real package if it can run on that call's GPU, and to the stand-in if not."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from spanwise.compat.kernels import flash, padding, xformers
from spanwise.machine.attention import AMPERE, asked_kernel, flash_runs, kernels_module
from spanwise.patching import patched

PACKAGES = ("flash_attn", "xformers")
_real: dict[str, Callable[..., Any]] = {}


def _xformers_runs(capability: tuple[int, int], dtype: torch.dtype, head_size: int) -> bool:
    return capability >= AMPERE or (capability > (7, 0) and dtype != torch.bfloat16)


def _router(stand_in: Any, runs: Callable[[tuple[int, int], torch.dtype, int], bool]) -> Callable[..., Any]:
    @functools.wraps(stand_in)
    def route(*args: Any, **kwargs: Any) -> Any:
        query = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        real = _real.get(stand_in.__name__)
        wanted = real and query.device.type == "cuda" and asked_kernel.get() in ("auto", "flash")
        if real and wanted and runs(torch.cuda.get_device_capability(query.device), query.dtype, query.shape[-1]):
            try:
                return real(*args, **kwargs)
            except NotImplementedError:  # how xformers says that none of its kernels takes these inputs
                pass
        return stand_in(*args, **kwargs)

    return route


_FLASH = {name: _router(getattr(flash, name), flash_runs) for name in flash.__all__}
_XFORMERS = {"memory_efficient_attention": _router(xformers.memory_efficient_attention, _xformers_runs)}
_MASKS = {mask.__name__: mask for mask in (xformers.AttentionBias, *xformers.MASKS)}
_ROUTED = {
    "flash_attn": _FLASH,
    "flash_attn.flash_attn_interface": _FLASH,
    "xformers.ops": _XFORMERS,
    "xformers.ops.fmha": _XFORMERS,
}
_OTHER_CONTENTS: dict[str, dict[str, Any]] = {
    "flash_attn": {"__version__": "2.6.3"},
    "flash_attn.flash_attn_interface": {},
    "flash_attn.bert_padding": {name: getattr(padding, name) for name in padding.__all__},
    "xformers": {"__version__": "0.0.28"},
    "xformers.ops": _MASKS,
    "xformers.ops.fmha": _MASKS,
    "xformers.ops.fmha.attn_bias": _MASKS,
}


class _StandInModule(ModuleType):
    pass


def really_imports(package: str) -> bool:
    try:
        return not isinstance(importlib.import_module(kernels_module(package)), _StandInModule)
    except Exception:  # a wheel built for another PyTorch fails in many ways
        return False


@contextmanager
def routed_kernels() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_real.clear)
        for package in PACKAGES:
            names = [name for name in _OTHER_CONTENTS if name.partition(".")[0] == package]
            stack.enter_context(_route_real(names) if really_imports(package) else _provide(names))
        yield


def reroute(namespace: dict[str, Any]) -> None:
    """Mend a module that imported the real functions before Spanwise was there."""
    routers = {id(real): (_FLASH | _XFORMERS)[name] for name, real in _real.items()}
    namespace.update({name: routers[id(value)] for name, value in namespace.items() if id(value) in routers})


def calls_flash(namespace: dict[str, Any]) -> bool:
    return any(value is router for value in namespace.values() for router in _FLASH.values())


@contextmanager
def _route_real(names: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, names)):
            routers = {name: to for name, to in _ROUTED.get(module.__name__, {}).items() if hasattr(module, name)}
            _real.update({name: getattr(module, name) for name in routers})
            stack.enter_context(patched(module, **routers))
        yield


@contextmanager
def _provide(names: list[str]) -> Iterator[None]:
    before = {name: sys.modules[name] for name in names if name in sys.modules}
    for name in names:
        module = sys.modules[name] = _StandInModule(name)
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        vars(module).update(_OTHER_CONTENTS[name] | _ROUTED.get(name, {}), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)

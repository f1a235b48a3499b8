"""Routers: functions that call the real flash_attn or xformers where it runs, and the stand-in elsewhere."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from spanwise.compat.own_code import own_namespaces
from spanwise.compat.stand_ins import flash, padding, xformers
from spanwise.hardware.attention import AMPERE, flash_runs, kernels_module, requested_attention

PACKAGES = ("flash_attn", "xformers")
real_kernels: dict[str, Callable[..., Any]] = {}


def _xformers_runs(capability: tuple[int, int], dtype: torch.dtype, head_size: int) -> bool:
    return capability >= AMPERE or (capability > (7, 0) and dtype != torch.bfloat16)


def _router(stand_in: Any, runs: Callable[[tuple[int, int], torch.dtype, int], bool]) -> Callable[..., Any]:
    @functools.wraps(stand_in)
    def route(*args: Any, **kwargs: Any) -> Any:
        query = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        real = real_kernels.get(stand_in.__name__)
        wanted = real and query.device.type == "cuda" and requested_attention.get() in ("auto", "flash")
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
ROUTERS = {
    "flash_attn": _FLASH,
    "flash_attn.flash_attn_interface": _FLASH,
    "xformers.ops": _XFORMERS,
    "xformers.ops.fmha": _XFORMERS,
}
OTHER_CONTENTS: dict[str, dict[str, Any]] = {
    "flash_attn": {"__version__": "2.6.3"},
    "flash_attn.flash_attn_interface": {},
    "flash_attn.bert_padding": {name: getattr(padding, name) for name in padding.__all__},
    "xformers": {"__version__": "0.0.28"},
    "xformers.ops": _MASKS,
    "xformers.ops.fmha": _MASKS,
    "xformers.ops.fmha.attn_bias": _MASKS,
}


class StandInModule(ModuleType):
    pass


def really_imports(package: str) -> bool:
    """Whether the real package is installed and works, as opposed to its stand-in."""
    try:
        return not isinstance(importlib.import_module(kernels_module(package)), StandInModule)
    except Exception:  # a wheel built for another PyTorch fails in many ways
        return False


def calls_flash(namespace: dict[str, Any]) -> bool:
    """Whether a module has imported one of flash_attn's functions."""
    return any(value is router for value in namespace.values() for router in _FLASH.values())


def reroute_kernels(model: nn.Module) -> None:
    """Point a model's modules at the routers, if they imported the real kernels before those were patched."""
    routers = {id(real): (_FLASH | _XFORMERS)[name] for name, real in real_kernels.items()}
    library = sys.modules.get("transformers.modeling_flash_attention_utils")
    for namespace in (*own_namespaces(model), getattr(library, "__dict__", {})):
        namespace.update({name: routers[id(value)] for name, value in namespace.items() if id(value) in routers})

"""Makes a model's own code build itself in the planned dtype, where it would choose one by itself."""

import copy
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig

from spanwise.compat.own_code import is_own_code
from spanwise.utils.nested import map_leaves
from spanwise.utils.override import Override
from spanwise.utils.scoped import scoped_value
from spanwise.utils.versions import at_least

_SWITCHES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # with which some configs say their dtype
_16_BITS = (torch.float16, torch.bfloat16)

_planned_dtype: ContextVar[torch.dtype | None] = ContextVar("planned_dtype", default=None)


def has_precision_switches(config: Any) -> bool:
    return all(isinstance(getattr(config, name, None), bool) for name in _SWITCHES)


def precision_switch(config: Any) -> str | None:
    """The dtype that a config's `bf16`, `fp16` or `fp32` field asks for."""
    switched_on = (dtype for name, dtype in _SWITCHES.items() if getattr(config, name))
    return next(switched_on, None) if has_precision_switches(config) else None


def config_in(config: Any, dtype: str) -> Any:
    """A copy of a config in which every field that names a dtype, in its parts too, names this one."""
    parts = [config := copy.deepcopy(config)]
    for part in parts:
        fields = vars(part)
        parts += [value for value in fields.values() if isinstance(value, PretrainedConfig)]
        fields.update({name: getattr(torch, dtype) for name in ("dtype", "torch_dtype") if name in fields})
        if "dtype" in fields and not at_least(
            "transformers", "4.56"
        ):  # to which it is just another field, that must be fit for JSON
            fields["dtype"] = dtype
        if has_precision_switches(part):
            fields.update({name: meaning == dtype for name, meaning in _SWITCHES.items()})
    return config


def building_in(dtype: str) -> AbstractContextManager[None]:
    """Say which dtype the models that this thread builds are planned in."""
    return scoped_value(_planned_dtype, getattr(torch, dtype))


def keeping_planned_dtype() -> AbstractContextManager[Any]:
    """For a constructor: wherever it asks for float16 or bfloat16, it gets the planned dtype."""
    dtype = _planned_dtype.get()
    return _Recast(dtype) if dtype else nullcontext()


def recast_default_dtypes(model: nn.Module) -> None:
    """In a 16-bit model, a method whose argument defaults to the other 16-bit dtype gets the planned one instead."""
    planned = _planned_dtype.get()
    if planned not in _16_BITS:
        return
    [other] = set(_16_BITS) - {planned}
    for module in model.modules():
        for name, method in vars(type(module)).items() if is_own_code(type(module)) else ():
            if name != "__init__" and any(value is other for value in getattr(method, "__defaults__", None) or ()):
                defaults = tuple(planned if value is other else value for value in method.__defaults__)
                Override(module, name, partial(_call_with_defaults, module, name, defaults))


def _call_with_defaults(module: nn.Module, name: str, defaults: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(module), name)
    recast = FunctionType(method.__code__, method.__globals__, name, defaults, method.__closure__)
    recast.__kwdefaults__ = method.__kwdefaults__
    return recast(module, *args, **kwargs)


def main_dtype(model: nn.Module) -> str | None:
    """The dtype of most of a model's floating-point weights."""
    counts: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.dtype in (*_16_BITS, torch.float32):
            counts[weight.dtype] += weight.numel()
    return next((str(dtype).removeprefix("torch.") for dtype, _ in counts.most_common(1)), None)


class _Recast(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].to(self._dtype)
        if func is torch.Tensor.view:  # which takes a dtype to reinterpret the bytes
            return func(*args, **kwargs or {})
        args, kwargs = map_leaves((args, kwargs or {}), self._recast, torch.dtype)
        return func(*args, **kwargs)

    def _recast(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if dtype in _16_BITS else dtype

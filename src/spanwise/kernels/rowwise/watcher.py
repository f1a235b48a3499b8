"""Runs a model's code while noting all the Python state that it reads, so that a change to any of it can be seen."""

import dis
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.rowwise.symbolic import refuse, require
from spanwise.utils.rebinding import with_globals

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
_ABSENT = object()


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


class Watcher:
    """The code sees `for_weight(tensor)` in place of each weight, and calls `for_layer(layer, x)` for a linear layer.

    Other modules are entered. The code can't write to any object, nor read one whose changes wouldn't be seen.
    """

    def __init__(self, for_weight: Callable[[Tensor], Any], for_layer: Callable[[nn.Module, Any], Any]) -> None:
        self._for_weight, self._for_layer = for_weight, for_layer
        self._reads: dict[Any, tuple[Mapping[Any, Any], Any, Any]] = {}  # each is a table, a key and its value
        self._hooks: list[Mapping[Any, Any]] = []

    def is_unchanged(self) -> bool:
        for table, key, value in self._reads.values():
            if table.get(key, _ABSENT) is not value:
                return False
        return not any(self._hooks)

    def watched(self, value: Any) -> Any:
        if is_constant(value):
            return value
        if isinstance(value, Tensor):
            return self._for_weight(value)
        if isinstance(value, MethodType):
            return MethodType(self.watched(value.__func__), self.watched(value.__self__))
        if isinstance(value, partial):
            keywords = {name: self.watched(each) for name, each in value.keywords.items()}
            return partial(self.watched(value.func), *map(self.watched, value.args), **keywords)
        if isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if str(home).partition(".")[0] in ("torch", "math"):
                return value
            return self._function(value)
        return _Watched(self, value)

    def _function(self, function: Any) -> Any:
        require(isinstance(function, FunctionType) and _is_plain(function.__code__))
        require(not function.__closure__ and not hasattr(function, "__wrapped__"))
        require(is_constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())))
        copy = with_globals(function, lambda name, _: self.watched(self._read(function.__globals__, name)))
        copy.__globals__.update(isinstance=refuse, type=refuse)  # they would tell of the stand-ins
        return copy

    def attribute(self, owner: Any, name: str) -> Any:
        own = [vars(owner), *(vars(owner)[each] for each in _MEMBERS if isinstance(owner, nn.Module))]
        inherited = next((vars(kind) for kind in type(owner).__mro__ if name in vars(kind)), None)
        table = next((each for each in own if name in each), inherited)
        if table is None:
            require(not hasattr(owner, name))
            for each in own:
                self._read(each, name)
            raise AttributeError(name)
        value = self._read(table, name)
        # A method's fused form stands for the class's own code.
        if getattr(value, "is_fusion", False) and inherited:
            value = self._read(table := inherited, name)
        elif table is inherited:
            self._read(vars(owner), name)
        if table is inherited and isinstance(value, FunctionType):
            return self.watched(MethodType(value, owner))
        require(getattr(owner, name) is value)
        return self.watched(value)

    def item(self, owner: Any, key: Any) -> Any:
        require(isinstance(owner, dict))
        self._read(owner, key)
        return self.watched(owner[key])

    def call(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(module, "out_features"):
            return self._for_layer(module, *args, **kwargs)
        require(isinstance(module, nn.Module) and type(module).__call__ is nn.Module.__call__)
        self._hooks += module._forward_pre_hooks, module._forward_hooks, *_GLOBAL_HOOKS
        require(not any(self._hooks))
        return self.attribute(module, "forward")(*args, **kwargs)

    def _read(self, table: Mapping[Any, Any], key: Any) -> Any:
        return self._reads.setdefault((id(table), key), (table, key, table.get(key, _ABSENT)))[2]


class _Watched:
    __setattr__ = __bool__ = __eq__ = __iter__ = refuse

    def __init__(self, watcher: Watcher, value: Any) -> None:
        vars(self).update(_watcher=watcher, _value=value)

    def __getattr__(self, name: str) -> Any:
        return self._watcher.attribute(self._value, name)

    def __getitem__(self, key: Any) -> Any:
        return self._watcher.item(self._value, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watcher.call(self._value, *args, **kwargs)


@cache
def _is_plain(code: CodeType) -> bool:
    """It doesn't write to globals, import, or ask what is a tensor."""
    acts = any(each.opname in ("STORE_GLOBAL", "IMPORT_NAME") for each in dis.get_instructions(code))
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not (acts or "is_tensor" in code.co_names) and all(map(_is_plain, inner))

"""The net under the ops: when operands are on different devices, it moves the stray ones by the safe route."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spanwise.runtime.ferry import Ferry, map_tensors, memory_of, tensors_in
from spanwise.runtime.finite import Trail
from spanwise.runtime.lookups import check_lookup
from spanwise.runtime.routes import move

# Ops that take a second tensor only to copy from it, or to read its shape or type.
_SPAN_DEVICES = frozenset(
    {"to", "type_as", "copy_", "new_tensor", "expand_as", "view_as", "reshape_as", "resize_as_", "is_same_size"}
    | {"__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "is_set_to", "tensor", "as_tensor"}
)
_SELECTIONS = frozenset({"__getitem__", "index_select", "gather", "masked_select", "take", "take_along_dim"})
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})


class Net(TorchFunctionMode):
    """One for each outermost call of a model, in that call's thread.

    `device` is where the running code belongs: a block's device, or home. `repairs` and `writes` tell a block
    whether it ran clean.
    """

    def __init__(self, model: torch.nn.Module, home: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = home
        self.in_block = False
        self.ferry = Ferry()
        self.trail = Trail()
        self.repairs = 0
        self.writes: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, writes = _describe(func)
        if name == "__get__":
            return func(*args)
        kwargs = kwargs or {}
        if name == "embedding":
            check_lookup(self.model, *args, **kwargs)
        written = kwargs.get("out")
        if writes or kwargs.get("inplace"):
            written = args[0] if args else next(iter(kwargs.values()), None)

        result = self._run(func, name, args, kwargs, written)
        if written is not None:
            for tensor in tensors_in(written):
                self.ferry.after_write(tensor)
                if self.in_block:
                    self.writes.add(memory_of(tensor))
        return result

    def _run(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, written: Any) -> Any:
        devices: set[int] = set()
        _collect_devices(args, devices)
        if kwargs:
            _collect_devices(kwargs.values(), devices)
        if len(devices) < 2 or name in _SPAN_DEVICES:
            return func(*args, **kwargs)
        if len(devices) == 2 and -1 in devices:
            # Many ops take scalars, indices or lengths from the CPU, and some insist on it.
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if not is_device_mismatch(error):
                    raise
        return self._repair(func, name, args, kwargs, written)

    def _repair(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, written: Any) -> Any:
        self.repairs += 1
        operands = [*tensors_in(args), *tensors_in(list(kwargs.values()))]
        largest = max(operands, key=lambda tensor: tensor.nbytes)
        destination = next(tensors_in(written), None)
        if destination is not None:
            device = destination.device
        elif name in _SELECTIONS:  # a cache that is being reordered, say
            device = operands[0].device
        elif _is_weight(largest):  # a table that is tied across blocks, say
            device = largest.device
        else:
            device = self.device
        args, values = self.ferry.carry_all((args, list(kwargs.values())), device)
        result = func(*args, **dict(zip(kwargs, values, strict=True)))
        if destination is None and (self.in_block or name not in _SELECTIONS):
            result = map_tensors(result, lambda tensor: move(tensor, self.device))
        return result


def is_device_mismatch(error: Exception) -> bool:
    """PyTorch has dozens of wordings. All of them speak of a device, a backend or a tensor type."""
    text = str(error).lower()
    if "cuda error" in text or "out of memory" in text:
        return False
    return any(word in text for word in ("device", "cuda", "cpu"))


@cache
def _describe(func: Any) -> tuple[str, bool]:
    """An op's name, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return name, in_place or name in _WRITING_OPERATORS


def _collect_devices(values: Iterable[Any], devices: set[int]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            devices.add(value.get_device())  # -1 for the CPU
        elif isinstance(value, (tuple, list)):
            _collect_devices(value, devices)


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)

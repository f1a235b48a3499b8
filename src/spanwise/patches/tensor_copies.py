"""Sends every explicit copy between GPUs through host memory.

On a broken link such a copy raises nothing, so no check on operands would see it. The patch is on `torch.Tensor`
itself because a `TorchFunctionMode` would cover only one thread.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from spanwise.hardware.transfers import staged_for
from spanwise.patches.native_copies import comm_through_host
from spanwise.utils.scoped import patched
from spanwise.utils.torch_internals import FunctionProxy, parse_to

_CONSTRUCTORS = ("tensor", "as_tensor", "asarray")


def _as_device(named: Any) -> torch.device | None:
    return None if named is None else torch.device("cuda", named) if isinstance(named, int) else torch.device(named)


@contextmanager
def through_host() -> Iterator[None]:
    to, cuda, copy_, type_as = Tensor.to, Tensor.cuda, Tensor.copy_, Tensor.type_as
    set_item, new_tensor = Tensor.__setitem__, Tensor.new_tensor
    copy_storage: Any = torch.UntypedStorage.copy_

    def safe_to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first = args[0] if args else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
        if first is not None and type(first) is not torch.dtype:
            self = staged_for(self, first.device if isinstance(first, Tensor) else parse_to(first)[0])
        return to(self, *args, **kwargs)

    def safe_cuda(self: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return cuda(staged_for(self, _as_device("cuda" if device is None else device)), device, *args, **kwargs)

    def safe_copy(self: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        return copy_(self, staged_for(other, self.device), *args, **kwargs)

    def safe_type_as(self: Tensor, other: Tensor) -> Tensor:
        return type_as(staged_for(self, other.device), other)

    def safe_set_item(self: Tensor, index: Any, value: Any) -> None:
        if isinstance(value, Tensor) and (on_host := staged_for(value, self.device)) is not value:
            value = on_host.to(self.device)
        set_item(self, index, value)

    def safe_new_tensor(self: Tensor, data: Any, **kwargs: Any) -> Tensor:
        return new_tensor(self, staged_for(data, _as_device(kwargs.get("device")) or self.device), **kwargs)

    def safe_copy_storage(self: torch.UntypedStorage, src: Any, *args: Any, **kwargs: Any) -> Any:
        crosses = src.device != self.device and src.device.type == self.device.type == "cuda"
        return copy_storage(self, src.cpu() if crosses else src, *args, **kwargs)

    methods: dict[str, Callable[..., Any]] = {
        "to": safe_to,
        "cuda": safe_cuda,
        "copy_": safe_copy,
        "type_as": safe_type_as,
        "__setitem__": safe_set_item,
        "new_tensor": safe_new_tensor,
    }
    with (
        patched(Tensor, **{name: functools.wraps(getattr(Tensor, name))(safe) for name, safe in methods.items()}),
        patched(torch, **{name: FunctionProxy(getattr(torch, name), _construct) for name in _CONSTRUCTORS}),
        patched(torch.UntypedStorage, copy_=safe_copy_storage),
        comm_through_host(),
    ):
        yield


def _construct(constructor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (staged_for(args[0], _as_device(kwargs.get("device"))), *args[1:])
    return constructor(*args, **kwargs)

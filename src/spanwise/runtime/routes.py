"""How a tensor gets from one device to another: between GPUs, through host memory.

`move` is the route for Spanwise's own transfers. While `safe_copies` is held, it is also the route of every
explicit copy in the process: those raise nothing when a link is broken, so no other check would see them.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from spanwise.patching import SharedPatch, patched
from spanwise.torch_internals import StandIn, parse_to

Tensor = torch.Tensor
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray")

# Ordered pairs of GPUs that passed the probe for the model that this thread is running.
proven_links: ContextVar[frozenset[tuple[int, int]]] = ContextVar("proven_links", default=frozenset())


def move(tensor: Tensor, device: torch.device) -> Tensor:
    return _staged(tensor, device).to(device)


def _staged(value: Any, device: torch.device | None) -> Any:
    """`value`, but in host memory if it is a tensor about to go from one GPU to another.

    The copy blocks: with `non_blocking` it would return before the data is there.
    """
    if device is None or not isinstance(value, Tensor) or not value.is_cuda or device.type != "cuda":
        return value
    target = torch.cuda.current_device() if device.index is None else device.index
    source = value.get_device()
    return value if source == target or (source, target) in proven_links.get() else value.cpu()


def _as_device(named: Any) -> torch.device | None:
    return None if named is None else torch.device("cuda", named) if isinstance(named, int) else torch.device(named)


@contextmanager
def _reroute_explicit_copies() -> Iterator[None]:
    to, cuda, copy_, type_as = Tensor.to, Tensor.cuda, Tensor.copy_, Tensor.type_as
    set_item, new_tensor = Tensor.__setitem__, Tensor.new_tensor

    def safe_to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first = args[0] if args else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
        if first is not None and type(first) is not torch.dtype:
            self = _staged(self, first.device if isinstance(first, Tensor) else parse_to(first)[0])
        return to(self, *args, **kwargs)

    def safe_cuda(self: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return cuda(_staged(self, _as_device("cuda" if device is None else device)), device, *args, **kwargs)

    def safe_copy(self: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        return copy_(self, _staged(other, self.device), *args, **kwargs)

    def safe_type_as(self: Tensor, other: Tensor) -> Tensor:
        return type_as(_staged(self, other.device), other)

    def safe_set_item(self: Tensor, index: Any, value: Any) -> None:
        if isinstance(value, Tensor) and (on_host := _staged(value, self.device)) is not value:
            value = on_host.to(self.device)
        set_item(self, index, value)

    def safe_new_tensor(self: Tensor, data: Any, **kwargs: Any) -> Tensor:
        return new_tensor(self, _staged(data, _as_device(kwargs.get("device")) or self.device), **kwargs)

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
        patched(torch, **{name: StandIn(getattr(torch, name), _construct) for name in _CONSTRUCTORS}),
    ):
        yield


def _construct(constructor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (_staged(args[0], _as_device(kwargs.get("device"))), *args[1:])
    return constructor(*args, **kwargs)


safe_copies = SharedPatch(_reroute_explicit_copies)

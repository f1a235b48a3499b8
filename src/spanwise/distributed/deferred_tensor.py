"""A remote block's result, returned before it is computed, so that the model's code can go on to the next block."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise.distributed.microbatch import TensorSpec, map_arguments
from spanwise.utils.torch_internals import READS_NO_VALUES, without_subclasses

_KNOWN_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "is_cuda", "is_meta", "layout", "requires_grad"})


class DeferredTensor(Tensor):
    """Has a shape, dtype and device. Any other use waits for the real tensor, and is then applied to that."""

    number: int
    value: Tensor | None
    fetch: Callable[["DeferredTensor"], None]  # sets `value`

    @classmethod
    def of(
        cls, spec: TensorSpec, device: torch.device, number: int, fetch: Callable[["DeferredTensor"], None]
    ) -> "DeferredTensor":
        filler = torch.full((), math.nan if spec.dtype.is_floating_point else 0, dtype=spec.dtype, device=device)
        deferred = filler.expand(spec.shape).as_subclass(cls)
        deferred.number, deferred.value, deferred.fetch = number, None, fetch
        return deferred

    def resolved(self) -> Tensor:
        if self.value is None:
            self.fetch(self)
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in READS_NO_VALUES or (
            name == "__get__" and getattr(func.__self__, "__name__", "") in _KNOWN_ATTRIBUTES
        ):
            with without_subclasses():
                return func(*args, **kwargs or {})
        args, kwargs = map_arguments((args, kwargs or {}), cls, cls.resolved)
        return func(*args, **kwargs)

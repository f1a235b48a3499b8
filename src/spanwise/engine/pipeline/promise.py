"""What a block in another process returns at once, so that the model's code can go on to the next block."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise.engine.pipeline.trip import Form, swap
from spanwise.torch_internals import READS_NO_VALUES, without_subclasses

_KNOWN_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "is_cuda", "is_meta", "layout", "requires_grad"})


class Promise(Tensor):
    """It knows its shape. Any other use waits for the real tensor, which stands for it from then on."""

    number: int
    value: Tensor | None
    fetch: Callable[["Promise"], None]  # sets `value`

    @classmethod
    def of(cls, form: Form, device: torch.device, number: int, fetch: Callable[["Promise"], None]) -> "Promise":
        filler = torch.full((), math.nan if form.dtype.is_floating_point else 0, dtype=form.dtype, device=device)
        promise = filler.expand(form.shape).as_subclass(cls)
        promise.number, promise.value, promise.fetch = number, None, fetch
        return promise

    def redeemed(self) -> Tensor:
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
        args, kwargs = swap((args, kwargs or {}), cls, cls.redeemed)
        return func(*args, **kwargs)

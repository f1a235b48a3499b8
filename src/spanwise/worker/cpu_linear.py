"""Faster float32 products for the linear layers that a step runs on the CPU.

With few rows, reading the weights takes most of the time. Weights that were trained in 16 bits lose nothing in a copy
of half the size, which FBGEMM multiplies in float32. With more rows, oneDNN is faster than PyTorch's default.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.utils.memo import Memo
from spanwise.utils.override import Override
from spanwise.worker.cache.views import current_view

_Product = Callable[[Tensor], Tensor]
_HALF_COPY, _ONEDNN = "FBGEMM's product", "oneDNN's product"
_SMALL = 2**16  # weights. Up to this many, a call's own cost is most of its time
_FEW_ROWS = 32
_TRIED_ROWS = 19
_PART = 2**20  # weights that are rounded at once. A whole head's temporaries would take gigabytes
_FOR_COPIES = 1 / 8  # of the host's available memory
_CATCH_UP_STEPS = 128  # over which postponed copies are spread. They take about as long as they save in that many


class _Forward(Override):
    """A layer's forward pass. Outside a step it is PyTorch's own, which is what the start-up trial compares with."""

    def __init__(self, layer: nn.Linear, many: _Product | None) -> None:
        super().__init__(layer, "forward")
        self.many = many
        self.few: _Product | None = None

    def __call__(self, /, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // inputs.shape[-1]
        product = self.few if self.few and rows <= _FEW_ROWS else self.many if rows > 1 else None
        if product is None or not rows or current_view.get() is None or not inputs.is_cpu or inputs.dim() < 2:
            return nn.Linear.forward(self.module, inputs)
        return product(inputs.contiguous())


class CpuProducts:
    """Changes the linear layers among `modules`. Each kernel is first compared with PyTorch's, for each shape.

    Making the copies takes as long as many steps. So a model that has run before starts with only the first of them.
    """

    def __init__(self, modules: Iterable[nn.Module], memo: Memo) -> None:
        self.verifier = verify.Verifier()
        self.in_use: set[tuple[str, str]] = set()
        self._proved: set[tuple[str, torch.Size, bool]] = set()
        self._postponed: deque[_Forward] = deque()  # the layers that are still to get their copy
        room = psutil.virtual_memory().available * _FOR_COPIES
        layers: list[Any] = list(filter(_suits, modules))
        entry = memo.under("fit in 16 bits", len(layers))
        known = entry.recall()
        fitting = set(known or ())  # by number, those whose weights are known to
        for number, layer in enumerate(layers):
            weight: Any = layer.weight
            many = self._proven(_ONEDNN, _with_onednn, layer) if torch.backends.mkldnn.is_available() else None
            forward = _Forward(layer, many)
            if (
                "fbgemm" in torch.backends.quantized.supported_engines
                and weight.nbytes // 2 <= room
                and (number in fitting or _fits_16_bits(weight))
            ):
                fitting.add(number)
                self._postponed.append(forward)
                room -= weight.nbytes // 2
        if fitting:
            entry.keep(sorted(fitting))
        self._pace = sum(each.module.weight.numel() for each in self._postponed) / _CATCH_UP_STEPS
        self._allowance = 0.0  # weights that may be copied now
        if known:
            self.copy_next()
        else:
            self.copy_all()

    def catch_up(self) -> None:
        """Make one step's share of the postponed copies."""
        self._allowance += self._pace
        while self._postponed and (size := self._postponed[0].module.weight.numel()) <= self._allowance:
            self._allowance -= size
            self.copy_next()

    def copy_all(self) -> None:
        while self.copy_next():
            pass

    def copy_next(self) -> bool:
        """Returns whether there are more to make."""
        if self._postponed:
            forward = self._postponed.popleft()
            forward.few = self._proven(_HALF_COPY, _from_half_copy, forward.module)
        return bool(self._postponed)

    def _proven(self, name: str, make: Callable[[Any], _Product], layer: Any) -> _Product | None:
        variant, made = (name, layer.weight.shape, layer.bias is None), []

        def check() -> str | None:
            made.append(make(layer))  # which fails in a build of PyTorch without it
            return None if variant in self._proved or _matches(made[0], layer) else "gave wrong numbers"

        if not self.verifier.passes(name, torch.device("cpu"), check):
            return None
        self._proved.add(variant)
        self.in_use.add((name, "cpu"))
        return made[0]


def _suits(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)
    return is_plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() > _SMALL


def _fits_16_bits(weight: Tensor) -> bool:
    """float16 drops the last bits of bfloat16's tiniest numbers. That must be less than float32's own rounding."""
    error = math.hypot(*(torch.dist(part, part.half().float()).item() for part in weight.flatten().split(_PART)))
    return bool(error <= torch.finfo(torch.float32).eps / 2 * weight.norm())


def _from_half_copy(layer: Any) -> _Product:
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight.detach(), layer.bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default.op  # its wrapper searches the arguments at each call
    return lambda inputs: product(inputs, packed)


def _with_onednn(layer: Any) -> _Product:
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, layer.weight, layer.bias, "none", [], "")


def _matches(product: _Product, layer: Any) -> bool:
    inputs = torch.randn(_TRIED_ROWS, layer.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
    return all(
        verify.matches(product(rows), nn.Linear.forward(layer, rows), rows.dtype) for rows in (inputs[:1], inputs)
    )

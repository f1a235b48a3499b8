"""Faster float32 products for the linear layers that a step runs on the CPU.

With few rows, reading the weights takes most of the time. Weights that were trained in 16 bits lose nothing in a copy
of half the size, which FBGEMM multiplies in float32. With more rows, oneDNN is faster than PyTorch's default.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from spanwise.findings import Finding
from spanwise.kernels import proof
from spanwise.utils.memo import Memo
from spanwise.worker.cache.views import current_view

_Product = Callable[[Tensor], Tensor]
_HALF_COPY, _ONEDNN = "FBGEMM's product", "oneDNN's product"
_SMALL = 2**16  # weights. Up to this many, a call's own cost is most of its time
_FEW_ROWS = 32
_TRIED_ROWS = 19
_PART = 2**20  # weights that are rounded at once. A whole head's temporaries would take gigabytes
_FOR_COPIES = 1 / 8  # of the host's available memory


class CpuProducts:
    """Changes the linear layers among `modules`. Each kernel is first compared with PyTorch's, for each shape."""

    def __init__(self, modules: Iterable[nn.Module], memo: Memo) -> None:
        self.notes: list[Finding] = []
        self.in_use: set[tuple[str, str]] = set()
        self._failed: set[str] = set()
        self._proved: set[tuple[str, torch.Size, bool]] = set()
        room = psutil.virtual_memory().available * _FOR_COPIES
        layers: list[Any] = list(filter(_suits, modules))
        entry = memo.under("fit in 16 bits", len(layers))
        fitting = set(entry.recall() or ())  # by number, those whose weights are known to
        for number, layer in enumerate(layers):
            weight: Any = layer.weight
            few = None
            if (
                "fbgemm" in torch.backends.quantized.supported_engines
                and weight.nbytes // 2 <= room
                and (number in fitting or _fits_16_bits(weight))
            ):
                fitting.add(number)
                few, room = self._proven(_HALF_COPY, _from_half_copy, layer), room - weight.nbytes // 2
            many = self._proven(_ONEDNN, _with_onednn, layer) if torch.backends.mkldnn.is_available() else None
            layer.forward = partial(_forward, layer, few, many)
        if fitting:
            entry.keep(sorted(fitting))

    def _proven(self, name: str, make: Callable[[Any], _Product], layer: Any) -> _Product | None:
        if name in self._failed or proof.is_barred(name, "cpu"):
            return None
        variant = name, layer.weight.shape, layer.bias is None
        try:
            with proof.proving(name, ["cpu"]):
                product = make(layer)
                failure = None if variant in self._proved or _matches(product, layer) else "gave wrong numbers"
        except (RuntimeError, AttributeError) as error:  # a build of PyTorch without it
            failure = proof.failed(name, [], error)
        if failure:
            self._failed.add(name)
            self.notes.append(proof.turned_off(name, "cpu", failure))
            return None
        self._proved.add(variant)
        self.in_use.add((name, "cpu"))
        return product


def _suits(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)
    return is_plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() > _SMALL


def _fits_16_bits(weight: Tensor) -> bool:
    """float16 drops the last bits of bfloat16's tiniest numbers. That must be less than float32's own rounding."""
    error = math.hypot(*(torch.dist(part, part.half().float()).item() for part in weight.flatten().split(_PART)))
    return bool(error <= torch.finfo(torch.float32).eps / 2 * weight.norm())


def _from_half_copy(layer: Any) -> _Product:
    packed = torch.ops.quantized.linear_prepack_fp16(layer.weight.detach().clone(), layer.bias)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16.default(inputs, packed)


def _with_onednn(layer: Any) -> _Product:
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, layer.weight, layer.bias, "none", [], "")


def _matches(product: _Product, layer: Any) -> bool:
    inputs = torch.randn(_TRIED_ROWS, layer.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
    return all(
        proof.matches(product(rows), nn.Linear.forward(layer, rows), rows.dtype) for rows in (inputs[:1], inputs)
    )


def _forward(layer: Any, few: _Product | None, many: _Product | None, inputs: Tensor) -> Tensor:
    """Outside a step it is PyTorch's own product, which is what the start-up trial compares with."""
    rows = inputs.numel() // inputs.shape[-1]
    product = few if few and rows <= _FEW_ROWS else many if rows > 1 else None
    if product is None or not rows or current_view.get() is None or not inputs.is_cpu or inputs.dim() < 2:
        return nn.Linear.forward(layer, inputs)
    return product(inputs.contiguous())

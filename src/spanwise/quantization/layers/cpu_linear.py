"""Multiplies by 16-bit linear layers on the CPU in the arithmetic that is fastest there, with no copy of their weights.

Most processors have no instructions for 16-bit products, and PyTorch's then take four times as long as float32's.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.kernels.packed import cpu, cpu_product
from spanwise.kernels.packed.cpu_product import PROOF_ROWS, SMALL, is_in_memory, pytorch_is_faster
from spanwise.utils.override import Override, overrides_of

_CPU = torch.device("cpu")
_PROVED_OUTPUTS = 128  # at each end of a layer. PyTorch would take seconds for a whole head


class Kernel(NamedTuple):
    name: str
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]


IN_C = Kernel(cpu_product.NAME, cpu_product.full_size_linear)
_KERNELS = IN_C, Kernel(cpu.CpuFloat32.name, cpu.linear_in_float32)  # the best first


class CpuForward(Override):
    """The `forward` of a linear layer, through a kernel whenever that has proved itself for the call."""

    kernel: Kernel | None = None
    dtype: torch.dtype | None = None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer, "forward")
        self.sink()  # a placement's hooks first bring the inputs to the weight

    @classmethod
    def of(cls, layer: nn.Module) -> "CpuForward | None":
        return next((each for each in overrides_of(layer) if isinstance(each, cls)), None)

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        if (
            self.kernel is None
            or not (is_in_memory(input) and type(weight) is nn.Parameter and weight.is_cpu)
            or not (input.dtype is weight.dtype is self.dtype and input.numel())
            or (
                torch.is_grad_enabled()
                and any(each is not None and each.requires_grad for each in (input, weight, bias))
            )
            or torch.is_autocast_enabled("cpu")
            or pytorch_is_faster(input)
        ):
            return self.__wrapped__(input)
        return self.kernel.linear(input, weight, bias)

    def __getstate__(self) -> dict[str, Any]:
        """A proof holds only on the machine that made it."""
        return vars(self) | {"kernel": None}


def enable_cpu_linears(model: nn.Module, verifier: verify.Verifier) -> None:
    alike = defaultdict(list)
    for layer in linears_on_cpu(model, torch.bfloat16, torch.float16):
        alike[layer.weight.dtype, layer.weight.shape, layer.bias is None].append(layer)
    for (dtype, *_), layers in alike.items():
        kernel = verifier.choose(_KERNELS, _CPU, partial(check, layers[0], layers[0].weight))
        for layer in layers if kernel else ():
            forward = CpuForward.of(layer) or CpuForward(layer)
            forward.kernel, forward.dtype = kernel, dtype


def cpu_linears_in_use(model: nn.Module) -> set[tuple[str, str]]:
    forwards = (CpuForward.of(layer) for layer in model.modules() if type(layer) is nn.Linear)
    return {(forward.kernel.name, "cpu") for forward in forwards if forward and forward.kernel}


def linears_on_cpu(model: nn.Module, *dtypes: torch.dtype) -> list[Any]:
    """Those that are large enough for a kernel, and whose `forward` no other library has replaced."""

    def suits(layer: Any) -> bool:
        if type(layer) is not nn.Linear or type(weight := layer.weight) is not nn.Parameter:
            return False
        forward = vars(layer).get("forward")
        while isinstance(forward, Override):
            forward = forward.replaced
        return forward is None and weight.is_cpu and weight.dtype in dtypes and weight.numel() > SMALL

    return list(filter(suits, model.modules()))


def check(layer: Any, weight: Tensor, kernel: Kernel) -> str | None:
    """Compares a kernel that reads `weight` with the layer's own product in float32, at the first and last outputs."""
    dtype, (rows, columns) = layer.weight.dtype, weight.shape
    inputs = torch.randn(max(PROOF_ROWS), columns, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    ends = torch.arange(-min(rows, _PROVED_OUTPUTS), min(rows, _PROVED_OUTPUTS), device="cpu")
    expected = inputs.float() @ layer.weight[ends].float().T + (0 if layer.bias is None else layer.bias[ends].float())
    results = (kernel.linear(inputs[:count], weight, layer.bias)[:, ends] for count in PROOF_ROWS)
    is_right = all(verify.matches(result, expected[: len(result)], dtype) for result in results)
    return None if is_right else f"gave wrong numbers for a matrix of {rows} by {columns}"

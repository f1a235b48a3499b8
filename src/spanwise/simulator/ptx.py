"""Executes the few PTX instructions that Spanwise's Triton kernels have inline, which Triton's interpreter can't."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

_SPECIAL = {"%lanemask_ge": 0xFFFFFFFF}  # as the first thread of a warp sees it


def execute(text: str, inputs: Sequence[Any], outputs: int) -> list[Any]:
    """Each input is a register, as an array of uint32. The outputs are `$0` and on, and the inputs follow them."""
    registers = _SPECIAL | {f"${number}": each for number, each in enumerate(inputs, outputs)}
    for statement in text.strip("{ }").split(";"):
        if statement.strip() and ".reg" not in statement:
            name, target, *sources = statement.replace(",", " ").split()
            operands = (np.uint32(registers[each] if each in registers else int(each, 0)) for each in sources)
            registers[target] = _INSTRUCTIONS[name](*operands)
    return [registers[f"${number}"] for number in range(outputs)]


def _permute(first: Any, second: Any, selector: Any) -> Any:
    """Each of the selector's four low digits picks one of eight bytes."""
    assert not np.any(selector & 0x8888), "a byte's sign isn't simulated"
    both = first.astype(np.uint64) | second.astype(np.uint64) << np.uint64(32)
    picked = (both >> (8 * (selector >> 4 * place & 7)).astype(np.uint64) for place in range(4))
    return reduce(np.bitwise_or, ((byte.astype(np.uint32) & 255) << 8 * place for place, byte in enumerate(picked)))


def _logic(first: Any, second: Any, third: Any, table: Any) -> Any:
    """Any function of three bits, given by its truth table."""
    terms = (
        (first if row & 4 else ~first) & (second if row & 2 else ~second) & (third if row & 1 else ~third)
        for row in range(8)
        if table >> row & 1
    )
    return reduce(np.bitwise_or, terms)


def _fma(dtype: torch.dtype, *operands: Any) -> Any:
    first, second, third = (torch.from_numpy(each.view(np.int32).copy()).view(dtype).float() for each in operands)
    return (first * second + third).to(dtype).view(torch.int32).numpy().view(np.uint32)


_INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "mov.b32": lambda value: value,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "shr.s32": lambda value, bits: (value.view(np.int32) >> bits.view(np.int32)).view(np.uint32),
    "prmt.b32": _permute,
    "lop3.b32": _logic,
    "fma.rn.f16x2": partial(_fma, torch.float16),
    "fma.rn.bf16x2": partial(_fma, torch.bfloat16),
}

"""Runs Spanwise's own Triton kernels in Triton's interpreter, on the host memory of virtual tensors."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from spanwise.kernels.ops import OPS
from spanwise.kernels.packed import triton_kernel
from spanwise.kernels.packed.tiling import Tiling
from spanwise.simulator import ptx
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched

_SMALL = 2**16  # weights in a matrix that always has a card's tiles
_TALLEST_TILE = 1024
_launch_product = triton_kernel.launch
_builder = interpreter.interpreter_builder
_interpreted = cache(interpreter.InterpretedFunction)
_turn = threading.Lock()  # the interpreter's state is the process's


class Interpreter:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._launched: set[tuple[torch.Size, int]] = set()

    def run(self, name: str, *args: Any) -> Tensor:
        """Launch an op's kernel as CUDA would. The tensors are on the CPU."""
        with _turn, interpreting(), patched(triton_kernel, launch=self._launch_product):
            result = OPS[name].launch(*args)
        self._rig.interpreted[name] += 1
        return result

    def _launch_product(self, inputs: Tensor, matrix: Any, routed: Any, tiling: Tiling, output: Tensor) -> None:
        """The time goes by the number of tiles. So a large product has a card's only the first time for its shape."""
        shape, rows, columns = output.shape, output.shape[-1], inputs.shape[1]
        if (shape, columns) in self._launched and rows * columns > _SMALL:
            tile = tiling.tile._replace(rows=min(max(triton.next_power_of_2(rows), tiling.tile.rows), _TALLEST_TILE))
            grid = tiling.grid[0], triton.cdiv(rows * tile.folds, tile.rows), tiling.splits
            tiling = tiling._replace(tile=tile, grid=grid)
        self._launched.add((shape, columns))
        _launch_product(inputs, matrix, routed, tiling, output)


@contextmanager
def interpreting() -> Iterator[None]:
    """It works even if Triton was imported before the simulation, and so has made its functions for the compiler."""

    def launch(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction.run(_interpreted(function.fn), *args, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patched(JITFunction, run=launch, __call__=call))
        stack.enter_context(patched(interpreter.InterpretedFunction, __call__=call))
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # for the functions of Triton's own library
        options = replace(_builder.options, sanitize_overflow=False)  # whose checks only a debug build reads
        stack.enter_context(patched(_builder, options=options, cast_impl=_cast, create_dot=_dot))
        stack.enter_context(patched(_builder, create_inline_asm=_inline_ptx))
        stack.enter_context(np.errstate(all="ignore"))  # as on a card, masked lanes may overflow
        yield


def _cast(source: Any, kind: Any) -> Any:
    """The interpreter holds bfloat16 as integers, and would truncate to it where a card rounds."""
    if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.from_numpy(np.array(source.data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return type(_builder).cast_impl(_builder, source, kind)


def _inline_ptx(text: str, constraints: str, values: list[Any], types: list[Any], is_pure: bool, pack: int) -> Any:
    """For one result, and operands of which `pack` neighbours fill one 32-bit register."""
    (kind,), outputs = types, constraints.count("=")
    assert all(each.data.itemsize * pack == 4 for each in values)
    registers = ptx.execute(text, [np.ascontiguousarray(each.data).ravel().view(np.uint32) for each in values], outputs)
    data = np.stack(registers, -1).view(interpreter._get_np_dtype(kind.scalar)).reshape(values[0].data.shape)
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(data, kind.scalar))


def _dot(first: Any, second: Any, *rest: Any) -> Any:
    """And it would multiply those integers."""
    first, second = (_cast(each, tl.float32) if each.dtype.scalar == tl.bfloat16 else each for each in (first, second))
    return type(_builder).create_dot(_builder, first, second, *rest)

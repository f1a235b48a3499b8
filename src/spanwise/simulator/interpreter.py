"""Runs Spanwise's own Triton kernels in Triton's interpreter, on the host memory of virtual tensors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from spanwise.kernels.packed import gpu, triton_kernel
from spanwise.kernels.paged import op
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched

_LAUNCHERS: dict[str, Callable[..., Tensor]] = {"packed_product": gpu.with_triton, "paged_attention": op.with_triton}
_SMALL = 2**15  # bytes of codes in a matrix that always has a card's tiles
_TALLEST_TILE = 1024
_builder = interpreter.interpreter_builder
_interpreted = cache(interpreter.InterpretedFunction)
_turn = threading.Lock()  # the interpreter's state is the process's


class Interpreter:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._launched: set[tuple[torch.Size, int]] = set()

    def run(self, name: str, *args: Any) -> Tensor:
        """Launch an op's kernel as CUDA would. The tensors are on the CPU."""
        tiles = self._tiles(*args) if name == "packed_product" else triton_kernel.TILES
        with _turn, _interpreting(), patched(triton_kernel, TILES=tiles):
            result = _LAUNCHERS[name](*args)
        self._rig.interpreted[name] += 1
        return result

    def _tiles(self, inputs: Tensor, experts: Tensor | None, codes: Tensor, *_: Any) -> dict[str, int]:
        """The time goes by the number of tiles. So a large product has a card's only the first time for its shape."""
        shape = codes.shape, len(inputs)
        if shape not in self._launched or codes.shape[-2:].numel() <= _SMALL:
            self._launched.add(shape)
            return triton_kernel.TILES
        rows = min(triton.next_power_of_2(codes.shape[-2]), _TALLEST_TILE)
        tokens = max(triton.next_power_of_2(len(inputs) if experts is None else 1), triton_kernel.TILES["TILE_INPUTS"])
        return triton_kernel.TILES | {"TILE_ROWS": rows, "TILE_INPUTS": tokens}


@contextmanager
def _interpreting() -> Iterator[None]:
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


def _dot(first: Any, second: Any, *rest: Any) -> Any:
    """And it would multiply those integers."""
    first, second = (_cast(each, tl.float32) if each.dtype.scalar == tl.bfloat16 else each for each in (first, second))
    return type(_builder).create_dot(_builder, first, second, *rest)

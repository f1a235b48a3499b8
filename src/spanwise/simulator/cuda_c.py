"""Takes the driver's place for kernels in CUDA C. Their own source is compiled for the host, and runs there."""

import ctypes
import math
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels import cc, cuda_driver
from spanwise.kernels.nvrtc import Kernel
from spanwise.simulator import memory
from spanwise.simulator.rig import Rig, cuda_error
from spanwise.utils.scoped import patched

_HEADERS = [Path(__file__).with_name(name) for name in ("cuda_threads.h", "cuda_builtins.h")]
_FLAGS = ("-x", "c++", "-std=gnu++17", "-O1", "-w", "-fno-exceptions", "-fvisibility=hidden", "-fcf-protection=none")
# The sanitizers' calls, without their libraries.
_CHECKS = ("-fsanitize=thread,alignment,bounds", "-fno-sanitize-recover", "--param=tsan-instrument-func-entry-exit=0")
_LINKING = ("-nodefaultlibs", "-Wl,--no-as-needed", "-lc", "-lgcc_s")
_ENTRY = """
EXPORTED const char* launch(uint3* shape, const char* values, simulator::Tensor* tensors, int number, int counts) {{
    return simulator::launch([] {{ {name}({arguments}); }}, shape, values, tensors, number, counts);
}}
"""
_LARGEST_GRID, _LARGEST_BLOCK, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_turn = threading.Lock()  # a library's state is the process's

Ranges = Mapping[str, tuple[int, int]]  # the address and the size of what each pointer may reach
# Inside an op: where its kernels, when they run, put the bytes that they have moved.
traffic: ContextVar[list[int] | None] = ContextVar("traffic", default=None)


class _Tensor(ctypes.Structure):  # as in cuda_threads.h
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("start", "size", "moved", "loaded", "sectors"))


@contextmanager
def virtual_driver(rig: Rig) -> Iterator[None]:
    with patched(cuda_driver, driver=_Driver(rig)):
        yield


class _Driver(cuda_driver.Driver):
    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self._rig = rig

    def load(self, kernel: Kernel, device: torch.device) -> cuda_driver.Function:
        _compiled(kernel)
        return partial(self._submit, kernel, device.index)

    def _submit(
        self,
        kernel: Kernel,
        index: int,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: bytes,
        tensors: Mapping[str, Tensor],
    ) -> None:
        rig, shape = self._rig, (*grid, *block)
        rig.check_context()
        fits = all(0 < size <= most for size, most in zip(shape, _LARGEST_GRID + _LARGEST_BLOCK, strict=True))
        if not fits or math.prod(block) > _MOST_THREADS:
            raise cuda_error(f"invalid argument: {kernel.name} has a grid of {grid} and blocks of {block}")
        for tensor in tensors.values() if rig.thread.capture else ():
            rig.thread.capture.uses(tensor)  # type: ignore[union-attr]
        ranges = {name: (tensor.data_ptr(), _extent(tensor)) for name, tensor in tensors.items()}
        kept = [memory.host_storage(tensor.untyped_storage()) for tensor in tensors.values()]
        rig.count_launch()
        rig.submit(index, partial(self._run, kernel, shape, arguments, ranges, traffic.get(), kept))

    def _run(
        self,
        kernel: Kernel,
        shape: Sequence[int],
        arguments: bytes,
        ranges: Ranges,
        moved: list[int] | None,
        _: object,
    ) -> None:
        size = execute(self._rig, kernel, shape, arguments, ranges)
        if moved is not None:
            moved.append(size)


def execute(rig: Rig, kernel: Kernel, shape: Sequence[int], arguments: bytes, ranges: Ranges) -> int:
    """Run one launch, whose `shape` is its grid and its block. Returns the bytes that it moved, if the rig counts."""
    tensors = (_Tensor * len(ranges))(*(_Tensor(*each) for each in ranges.values()))
    with _turn:
        failure = _compiled(kernel)((ctypes.c_uint * 6)(*shape), arguments, tensors, len(tensors), rig.counts_work)
    if failure:
        rig.lose_context(f"{failure.decode()} in the kernel {kernel.name}")
    if rig.counts_work:
        rig.loads.update({(kernel.name, name): each.loaded for name, each in zip(ranges, tensors, strict=True)})
    return sum(each.moved for each in tensors)


@cache
def _compiled(kernel: Kernel) -> Any:
    formats = "".join(each.format for each in kernel.parameters)
    offsets = (struct.calcsize(f"{formats[:place]}0{each}") for place, each in enumerate(formats))
    entry = _ENTRY.format(name=kernel.name, arguments=", ".join(f"simulator::Argument{{{each}}}" for each in offsets))
    source = "".join(path.read_text() for path in _HEADERS) + kernel.source + entry
    launch = ctypes.CDLL(str(cc.shared_library(source, *_FLAGS, *_CHECKS, *_LINKING))).launch
    launch.restype = ctypes.c_char_p
    return launch


def _extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()

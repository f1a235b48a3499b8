"""Loads and launches compiled kernels through the CUDA driver, in PyTorch's own contexts and streams."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

# Launches a kernel. It takes the grid, the block, the arguments as a C struct, and the tensors that they point to.
Function = Callable[[Sequence[int], Sequence[int], bytes, Mapping[str, Tensor]], None]
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*


class Driver:
    def __init__(self) -> None:
        self.functions: dict[tuple[object, torch.device], Function] = {}  # those that are loaded

    def load(self, kernel: Any, device: torch.device) -> Function:
        """A module belongs to one GPU's context, and stays for as long as the process does."""
        image = kernel.binary(torch.cuda.get_device_capability(device)).read_bytes()
        gpu, context, module, function = ctypes.c_int(), c_void_p(), c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(gpu), device.index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), gpu)
        self._call_in(context, "cuModuleLoadData", byref(module), image)
        self._call_in(context, "cuModuleGetFunction", byref(function), module, kernel.name.encode())
        return partial(self._launch, device.index, context, function)

    def _launch(
        self,
        index: int,
        context: c_void_p,
        function: c_void_p,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: bytes,
        _: Mapping[str, Tensor],
    ) -> None:
        buffer, size = ctypes.create_string_buffer(arguments), c_size_t(len(arguments))
        extra = (c_void_p * 5)(_BUFFER_POINTER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(size), _END)
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(index))
        self._call_in(context, "cuLaunchKernel", function, *grid, *block, 0, stream, None, extra)

    def _call_in(self, context: c_void_p, name: str, *arguments: Any) -> None:
        """The thread's current context may be another GPU's, and a new thread has none."""
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call(name, *arguments)
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            self._library.cuGetErrorString(status, byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"CUDA error: {text.value.decode() if text.value else status} in {name}")

    @cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


driver = Driver()

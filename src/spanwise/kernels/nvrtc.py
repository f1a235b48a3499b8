"""Kernels in CUDA C, compiled for each card by the NVRTC that PyTorch's wheel brings, and kept on disk.

PyTorch's own `_compile_kernel` needs a CUDA toolkit, and only its newer releases bring `cuda.bindings`.
"""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels import cuda_driver
from spanwise.utils import build_cache

_COMMON = Path(__file__).with_name("common.cuh")
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT = re.compile(r"//.*")
_FORMATS = {"int": "i", "u32": "I", "i64": "q", "float": "f"}  # for `struct`, in which a pointer is P
_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
_TYPES |= {torch.int32: "int", torch.int64: "i64", torch.uint8: "u8", torch.int8: "i8"}

Constant = int | str | torch.dtype
Extent = int | Sequence[int]


class Parameter(NamedTuple):
    name: str
    format: str


class Kernel:
    """An `extern "C" __global__` function, whose parameters are pointers, `int`, `u32`, `i64` and `float`."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self.parameters = _parameters(source, name)
        self._layout = struct.Struct("".join(each.format for each in self.parameters))
        self._pointers = [place for place, each in enumerate(self.parameters) if each.format == "P"]

    def load(self, device: torch.device) -> cuda_driver.Function:
        """Compile it and load it on a GPU, unless that has been done. Loading would break a graph's capture."""
        driver = cuda_driver.driver
        if (function := driver.functions.get((self, device))) is None:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"The kernel {self.name} must run once on {device} before a graph can capture it.")
            function = driver.functions[self, device] = driver.load(self, device)
        return function

    def launch(self, grid: Extent, block: Extent, *arguments: Any) -> None:
        """Start it on the current stream of its tensors' GPU. A pointer is given as a tensor, or None."""
        values, tensors = list(arguments), dict[str, Tensor]()
        for place in self._pointers:
            if (tensor := values[place]) is not None:
                tensors[self.parameters[place].name] = tensor
            values[place] = 0 if tensor is None else tensor.data_ptr()
        device, *others = {tensor.device for tensor in tensors.values()}
        if others or device.type != "cuda":
            raise RuntimeError(f"Expected all tensors of {self.name} on one GPU, but found {[device, *others]}.")
        if all(blocks := _in_three_dimensions(grid)):
            self.load(device)(blocks, _in_three_dimensions(block), self._layout.pack(*values), tensors)

    def binary(self, capability: tuple[int, int]) -> Path:
        """Its cubin. Unlike PTX, that loads on a driver that is older than NVRTC."""
        library = _library()
        options = f"--gpu-architecture=sm_{_architecture(library, capability)}", "--std=c++17"
        facts = self.source, options, _version(library)
        return build_cache.built(facts, ".cubin", lambda path: path.write_bytes(_cubin(library, self.source, options)))


@cache
def kernel(source: Path | str, name: str, **constants: Constant) -> Kernel:
    """A kernel of a file, or of generated text, after common.cuh. Each constant is a macro, and a dtype its type."""
    values = {key: _TYPES.get(value, value) for key, value in constants.items()}  # type: ignore[arg-type]
    macros = "".join(f"#define {key} {int(each) if isinstance(each, bool) else each}\n" for key, each in values.items())
    return Kernel(_text(_COMMON) + macros + (_text(source) if isinstance(source, Path) else source), name)


def _text(path: Path) -> str:
    """With its includes in place, and with the lines numbered as in their files."""

    def included(match: re.Match[str]) -> str:
        following = match.string.count("\n", 0, match.end()) + 2
        return f'{_text(path.parent / match[1])}#line {following} "{path.name}"'

    return f'#line 1 "{path.name}"\n{_INCLUDE.sub(included, path.read_text())}\n'


def _parameters(source: str, name: str) -> list[Parameter]:
    declaration = re.search(rf"__global__[^{{;]*?\b{name}\s*\(([^)]*)\)", _COMMENT.sub("", source))
    assert declaration, f"there is no kernel {name}"
    words = ((re.findall(r"\w+", each), "*" in each) for each in declaration[1].split(","))
    return [Parameter(each[-1], "P" if is_pointer else _FORMATS[each[-2]]) for each, is_pointer in words]


def _in_three_dimensions(extent: Extent) -> tuple[int, ...]:
    return (extent, 1, 1) if isinstance(extent, int) else (*extent, 1, 1)[:3]


@cache
def _library() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise RuntimeError("this build of PyTorch has no NVRTC")
    major = torch.version.cuda.partition(".")[0]
    if sys.platform == "win32":
        return ctypes.CDLL(f"nvrtc64_{major}0_0.dll")
    name = f"libnvrtc.so.{major}"
    in_wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
    return _with_builtins(path) if (path := next(in_wheels, None)) else ctypes.CDLL(name)


def _with_builtins(path: Path) -> ctypes.CDLL:
    """NVRTC opens a second library by its bare name, and may not look beside itself."""
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(os.fspath(builtins))
    return ctypes.CDLL(os.fspath(path))


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _architecture(library: ctypes.CDLL, capability: tuple[int, int]) -> int:
    """The newest that NVRTC knows and the card runs. A card runs code for earlier ones of its own generation."""
    count, (major, minor) = ctypes.c_int(), capability
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    library.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    if suitable := [each for each in known if 10 * major <= each <= 10 * major + minor]:
        return max(suitable)
    raise RuntimeError(f"PyTorch's NVRTC doesn't compile for capability {major}.{minor}")


def _cubin(library: ctypes.CDLL, source: str, options: Sequence[str]) -> bytes:
    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        library[f"nvrtcGet{what}"](program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    program, flags = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if status := library.nvrtcCompileProgram(program, len(flags), flags):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC failed with status {status}: {log}")
        return fetch("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))

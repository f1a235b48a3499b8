"""Compiles kernels in C for this processor, with the machine's own compiler, and makes Python functions of them.

Each `KERNEL void name(...)` in a source becomes a built-in function, which costs a tenth of a call through ctypes and
releases the GIL. A pointer is passed as a tensor, or None. Nothing is checked: the caller answers for each
tensor's device, dtype and strides. `#pragma omp` runs on PyTorch's own threads, since it has loaded OpenMP already.
"""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from spanwise.utils import build_cache

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as `enum dtype` in vectors.h
_HEADERS = Path(__file__).parent
_FLAGS = ("-O2", "-std=gnu11", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast", "-shared", "-fPIC")
_OPENMP = ("-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-fopenmp",)
_OLDER_X86 = {"avx2": "-march=haswell", "default": "-march=x86-64"}  # by ATEN_CPU_CAPABILITY, PyTorch's own switch
_KERNEL = re.compile(r"^KERNEL void (\w+)\(([^)]*)\)", re.MULTILINE)

Recorder = Callable[[Callable[[], object], Sequence[Tensor]], None]
# While a graph is recorded, this is told of each launch: a call that repeats it at the same addresses, and its tensors.
recording: ContextVar[Recorder | None] = ContextVar("recording", default=None)


class CompileError(RuntimeError):
    pass


def load(source: Path | str, **defines: int | str) -> SimpleNamespace:
    """The kernels of a C file or text, with these macros defined. Keep the result: finding it again is slow."""
    return _load(source, _command(), tuple(f"-D{name}={value}" for name, value in defines.items()))


def shared_library(source: str, *flags: str) -> Path:
    """Source text, compiled for this processor. `flags` must cover whatever else the result depends on."""
    return _compile(source, _command(), flags)


def has_compiler() -> bool:
    """Whether there is one that works. Slim images may have gcc without the C library's headers."""
    return _works(_command())


@cache
def _works(command: tuple[str, ...]) -> bool:
    try:
        _run((*command, "-fsyntax-only", "-x", "c", "-"), "#include <stdlib.h>")
    except CompileError:
        return False
    return True


@cache
def _load(source: Path | str, command: tuple[str, ...], defines: tuple[str, ...]) -> SimpleNamespace:
    folders = [_HEADERS]
    if isinstance(source, Path):
        folders.append(source.parent)
        source = f'#line 1 "{source.name}"\n{source.read_text()}'
    kernels = dict(_KERNEL.findall(source))
    bindings = "".join(_binding(*kernel) for kernel in kernels.items())
    text = f'#include "binding.h"\n{source}\n{bindings}'
    path = _compile(text, command, (*_OPENMP, *defines), folders)
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        advice = f"if that is a noexec mount, name another folder in {build_cache.VARIABLE}"
        raise CompileError(f"a kernel in {path.parent} can't be loaded; {advice}. {error}") from None
    bind = ctypes.PYFUNCTYPE(ctypes.py_object)
    return SimpleNamespace(**{name: _recordable(bind((f"bind_{name}", library))()) for name in kernels})


def _recordable(function: Callable[..., None]) -> Callable[..., None]:
    def launch(*arguments: object) -> None:
        if record := recording.get():
            raw = (each.data_ptr() if isinstance(each, Tensor) else each for each in arguments)
            record(partial(function, *raw), [each for each in arguments if isinstance(each, Tensor)])
        function(*arguments)

    return launch


def _binding(name: str, parameters: str) -> str:
    """The use of binding.h's macro for one kernel."""
    kinds = [
        "p" if "*" in each else "f" if {"float", "double"} & {*each.split()} else "i" for each in parameters.split(",")
    ]
    arguments = ", ".join(f"values[{number}].{kind}" for number, kind in enumerate(kinds))
    return f'BIND({name}, "{"".join(kinds)}", {arguments})\n'


def _compile(source: str, command: tuple[str, ...], flags: tuple[str, ...], folders: Sequence[Path] = ()) -> Path:
    headers = [path.read_text() for folder in folders for path in sorted(folder.glob("*.h"))]
    line = (*command, *_FLAGS, *(f"-I{folder}" for folder in folders), "-x", "c", *flags, "-", "-lm")
    facts = source, headers, command, _FLAGS, flags, _target(command)
    return build_cache.built(facts, ".so", lambda output: _run((*line, "-o", str(output)), source))


def _command() -> tuple[str, ...]:
    """The compiler, and its flag for this processor."""
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("gcc", "clang")), "cc")]
    if platform.machine() != "x86_64":
        return *compiler, "-mcpu=native"
    return *compiler, _OLDER_X86.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), "-march=native")


@cache
def _target(command: tuple[str, ...]) -> list[str]:
    """The predefined macros, which name the compiler's version and each of the processor's instruction sets."""
    return sorted(_run((*command, "-E", "-dM", "-x", "c", "-"), "").splitlines())


def _run(command: tuple[str, ...], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        if os.environ.get("CC"):
            raise CompileError(f"there is no C compiler at {command[0]}, which CC names ({error.strerror})") from None
        raise CompileError("there is no C compiler: install gcc, or name one in CC") from None
    if done.returncode:
        first = next((line for line in done.stderr.splitlines() if "error" in line), None)
        raise CompileError(f"{first or f'the C compiler, {command[0]}, failed'}\n{done.stderr}")
    return done.stdout

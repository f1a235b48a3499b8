"""Which GPUs to use, and how much of each."""

from collections.abc import Iterator, Sequence

import torch

from spanwise.findings import Finding, refusal
from spanwise.machine.builds import build_for
from spanwise.machine.gpus import Gpu
from spanwise.options import Options
from spanwise.units import GiB, counted


def reserve(gpu: Gpu) -> int:
    """Left free for the CUDA context, the libraries' workspaces and the allocator's fragments."""
    return min(GiB // 2 + gpu.total // 50, gpu.total // 8)


def available(gpu: Gpu, options: Options) -> int:
    room, limit = max(gpu.free - reserve(gpu), 0), options.memory_limit(gpu.index)
    return room if limit is None else min(room, limit)


def check_kernels(machine: Sequence[Gpu], chosen: Sequence[Gpu], options: Options) -> Iterator[Finding]:
    """A card that PyTorch has no kernels for is left out, unless it was named or there is no other."""
    named = options.gpus not in (None, "all")
    for gpu in chosen if named else machine:
        if not gpu.has_kernels:
            level = ".".join(map(str, gpu.capability))
            message = f"PyTorch {torch.__version__} has no kernels for GPU {gpu.index} ({gpu.name}, capability {level})"
            if named or not chosen:
                yield Finding("arch-unsupported", f"{message}.", build_for(gpu.capability))
            else:
                yield Finding(
                    "arch-unsupported", f"{message}, so it is left out.", build_for(gpu.capability), "warning"
                )


def candidates(machine: Sequence[Gpu], options: Options) -> Iterator[list[Gpu]]:
    """The sets of GPUs to try, in order: the one that was asked for, or the roomiest one, two, three..."""
    if options.gpus is None or options.gpus == "all":
        usable = [gpu for gpu in machine if gpu.has_kernels and options.memory_limit(gpu.index) != 0]
        roomiest = sorted(usable, key=lambda gpu: -available(gpu, options))
        for count in range(1, len(usable) + 1):
            if options.gpus is None or count == len(usable):
                yield sorted(roomiest[:count], key=lambda gpu: gpu.index)
        return
    by_index = {gpu.index: gpu for gpu in machine}
    for index in options.gpus:
        if index not in by_index:
            present = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in machine)
            message = f"there is no GPU {index}: PyTorch sees {counted(len(machine), 'GPU')}"
            fix = f"choose from {present}" if machine else "leave out --gpus to run on the CPU"
            raise refusal("gpu-missing", f"{message}.", fix)
    yield [by_index[index] for index in options.gpus]

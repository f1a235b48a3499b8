"""Which GPUs other programs are using, read from NVML without creating a CUDA context."""

import os
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Any

import pynvml
import torch

from spanwise.utils.units import GiB, MiB, counted, format_size

# The most memory that may be in use on a GPU that has no job.
_IDLE = 128 * MiB
_DESKTOP = 2 * GiB


def busy_gpus(indices: Iterable[int], own: Container[int | None] = ()) -> dict[int, str]:
    """For each of these GPUs that is in use, how that shows. The processes in `own`, or this one, don't count."""
    signs: dict[int, str] = {}
    with suppress(pynvml.NVMLError):  # with no NVML there is no telling
        pynvml.nvmlInit()
        try:
            signs = {index: _sign_of_use(index, own or [os.getpid()]) for index in indices}
        finally:
            pynvml.nvmlShutdown()
    return {index: sign for index, sign in signs.items() if sign}


def _sign_of_use(index: int, own: Container[int | None]) -> str:
    """A container or WSL may hide other processes, but not their memory. A desktop's programs draw, and may compute."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
    except (pynvml.NVMLError, AttributeError):  # a MIG slice, or a PyTorch that doesn't give UUIDs
        return ""

    def ask(query: Callable[..., Any], *args: Any) -> Any:
        with suppress(pynvml.NVMLError):
            return query(handle, *args)

    computing = ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    drawing = {process.pid for process in ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses) or []}
    if jobs := [process for process in computing if process.pid not in own and process.pid not in drawing]:
        return f"it has {counted(len(jobs), 'other CUDA program')}"
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)  # version 1 counts the driver's own as used
    used = memory.used - sum(each.usedGpuMemory or 0 for each in computing if each.pid in own) if memory else 0
    has_desktop = drawing or ask(pynvml.nvmlDeviceGetDisplayActive)
    return f"other programs hold {format_size(used)} of it" if used > (_DESKTOP if has_desktop else _IDLE) else ""

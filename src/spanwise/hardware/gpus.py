"""The GPUs of this machine, described without creating a CUDA context on any of them."""

from dataclasses import dataclass

import psutil
import pynvml
import torch

from spanwise.hardware.attention import Capability
from spanwise.hardware.builds import has_kernels


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: Capability
    total: int
    free: int
    has_kernels: bool = True  # in the installed PyTorch
    unified: bool = False  # its memory is the host's, as on GB10 and Jetson
    stage: int = 0  # in a pipeline's plan, the rank that owns it


def describe_gpus() -> tuple[Gpu, ...]:
    """The GPUs that PyTorch can see, in its order."""
    if not torch.cuda.is_available():
        return ()
    return tuple(_describe(index) for index in range(torch.cuda.device_count()))


def _describe(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    unified = bool(card.is_integrated)
    try:
        # With unified memory NVML has no figures, and CUDA counts the page cache as used, though it would give way.
        free = psutil.virtual_memory().available if unified else _free_by_nvml(f"GPU-{card.uuid}")
    except (pynvml.NVMLError, AttributeError):  # no NVML, a MIG slice, or a PyTorch that doesn't give UUIDs
        free, _ = torch.cuda.mem_get_info(index)
    if torch.cuda.is_initialized():  # what this process has cached, it can use again
        free += torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    capability = card.major, card.minor
    usable = has_kernels(capability, torch.cuda.get_arch_list())
    return Gpu(index, card.name, capability, card.total_memory, min(free, card.total_memory), usable, unified)


def _free_by_nvml(uuid: str) -> int:
    """Free memory, looked up by UUID, because NVML numbers GPUs in another order and ignores CUDA_VISIBLE_DEVICES."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free
    finally:
        pynvml.nvmlShutdown()

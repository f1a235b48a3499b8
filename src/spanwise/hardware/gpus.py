"""The GPUs of this machine, described without creating a CUDA context on any of them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml
import torch

from spanwise.hardware.attention import Capability
from spanwise.hardware.builds import has_kernels
from spanwise.hardware.cards import known_card
from spanwise.hardware.host import available_memory
from spanwise.hardware.roofline import CPU_PEAKS, Peaks

_TYPICAL_CLOCK = 1_500_000  # kHz
_TYPICAL_BANDWIDTH = 9  # GB/s for each multiprocessor
# By capability, or else by its major number: a multiprocessor's float32 and float16 FLOPs in a cycle. Where GeForce
# cards have less than the others, these are theirs.
_FLOPS_A_CYCLE: dict[Any, tuple[int, int]] = {5: (256, 256), (6, 0): (128, 128), 6: (256, 256), (7, 0): (128, 1024)}
_FLOPS_A_CYCLE |= {7: (128, 512), (8, 0): (128, 2048), 9: (256, 4096), 10: (256, 8192)}
_CONSUMER_FLOPS_A_CYCLE = 256, 512
_FIRST_LANE = 0.2  # GB/s that a lane of the first PCIe delivers. Each later generation doubles that
_FROM_PAGEABLE_MEMORY = 10.0  # GB/s at most, since the driver copies it once more, on one core
_UNKNOWN_LINK = 3.2  # four lanes of the third generation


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
    peaks: Peaks = CPU_PEAKS
    upload_speed: float = _UNKNOWN_LINK  # in GB/s, from host memory that isn't pinned

    @property
    def is_cpu(self) -> bool:
        """In a pipeline's plan, a rank with no GPU has its CPU in the place of one."""
        return self.peaks == CPU_PEAKS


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
        free = available_memory() if unified else _free_by_nvml(card)
    except (pynvml.NVMLError, AttributeError):  # no NVML, a MIG slice, or a PyTorch that doesn't give UUIDs
        free, _ = torch.cuda.mem_get_info(index)
    if torch.cuda.is_initialized():  # what this process has cached, it can use again
        free += torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    capability = card.major, card.minor
    usable = has_kernels(capability, torch.cuda.get_arch_list())
    peaks = known.peaks if (known := known_card(card.name)) else reported_peaks(card)
    free = min(free, card.total_memory)
    sizes = card.total_memory, free
    return Gpu(index, card.name, capability, *sizes, usable, unified, peaks=peaks, upload_speed=_upload_speed(card))


def reported_peaks(card: Any) -> Peaks:
    """From a device's properties, for a card that isn't in the table. An old PyTorch leaves out clocks and the bus."""
    processors, clock = card.multi_processor_count, getattr(card, "clock_rate", 0) or _TYPICAL_CLOCK
    transfers = 2 * 1e3 * getattr(card, "memory_clock_rate", 0)  # a second: two in each cycle
    bandwidth = transfers * getattr(card, "memory_bus_width", 0) / 8 / 1e9 or _TYPICAL_BANDWIDTH * processors
    rates = _FLOPS_A_CYCLE.get((card.major, card.minor)) or _FLOPS_A_CYCLE.get(card.major, _CONSUMER_FLOPS_A_CYCLE)
    return Peaks(bandwidth, *(rate * processors * clock / 1e9 for rate in rates))


def _free_by_nvml(card: Any) -> int:
    with _nvml_handle(card) as handle:
        return pynvml.nvmlDeviceGetMemoryInfo(handle).free


def _upload_speed(card: Any) -> float:
    """An idle link drops to a lower generation, so the highest counts. Only the current width shows a narrow slot."""
    with suppress(pynvml.NVMLError, AttributeError), _nvml_handle(card) as handle:
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        lanes = pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle)
        return min(lanes * _FIRST_LANE * 2**generation / 2, _FROM_PAGEABLE_MEMORY) or _UNKNOWN_LINK
    return _UNKNOWN_LINK


@contextmanager
def _nvml_handle(card: Any) -> Iterator[Any]:
    """Looked up by UUID, because NVML numbers GPUs in another order and ignores CUDA_VISIBLE_DEVICES."""
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
    finally:
        pynvml.nvmlShutdown()

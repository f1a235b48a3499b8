"""NVML's functions, for virtual GPUs. A handle is the GPU's index."""

from contextlib import AbstractContextManager
from types import SimpleNamespace

import pynvml
import torch

from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched


def uuid_of(index: int) -> str:
    return f"GPU-5e1f0000-0000-4000-8000-{index:012x}"


def virtual_nvml(rig: Rig) -> AbstractContextManager[None]:
    uuids = [uuid_of(index) for index in range(len(rig.cards))]

    major, minor = map(int, (torch.version.cuda or "12.0").split(".")[:2])  # a driver that suits this PyTorch

    def by_uuid(uuid: str) -> int:
        if uuid not in uuids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuids.index(uuid)

    def memory_info(index: int) -> SimpleNamespace:
        if rig.cards[index].unified:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=rig.cards[index].memory, free=rig.free_memory(index), used=rig.live_memory[index])

    return patched(
        pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "0.0",
        nvmlSystemGetCudaDriverVersion=lambda: 1000 * major + 10 * minor,
        nvmlDeviceGetPciInfo=lambda index: SimpleNamespace(busId=f"0000FFFE:{index:02X}:00.0"),  # on no real bus
        nvmlDeviceGetCount=lambda: len(rig.cards),
        nvmlDeviceGetHandleByIndex=rig.index,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetUUID=uuid_of,
        nvmlDeviceGetName=lambda index: rig.cards[index].name,
        nvmlDeviceGetCudaComputeCapability=lambda index: rig.cards[index].capability,
        nvmlDeviceGetMemoryInfo=memory_info,
    )

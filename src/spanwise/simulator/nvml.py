"""NVML's functions, for virtual GPUs. A handle is the GPU's index."""

import os
from contextlib import AbstractContextManager
from types import SimpleNamespace

import pynvml
import torch

from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched

_FOREIGN_PID = 2**22 + 1  # beyond Linux's


def uuid_of(index: int) -> str:
    return f"GPU-5e1f0000-0000-4000-8000-{index:012x}"


def virtual_nvml(rig: Rig) -> AbstractContextManager[None]:
    uuids = [uuid_of(index) for index in range(len(rig.cards))]

    major, minor = map(int, (torch.version.cuda or "12.0").split(".")[:2])  # a driver that suits this PyTorch

    def by_uuid(uuid: str) -> int:
        if uuid not in uuids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuids.index(uuid)

    def processes(index: int) -> list[SimpleNamespace]:
        """Those of the simulation, and the `gpu-busy` fault's. Only this one's memory is known."""
        pids = rig.config.users_of(index) + [_FOREIGN_PID] * ("gpu-busy" in rig.faults and index == len(uuids) - 1)
        own = {os.getpid(): rig.live_memory[index]}
        return [SimpleNamespace(pid=pid, usedGpuMemory=own.get(pid)) for pid in pids]

    def memory_info(index: int, version: int | None = None) -> SimpleNamespace:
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
        nvmlDeviceGetMaxPcieLinkGeneration=lambda index: 4 if rig.cards[index].capability >= (8, 0) else 3,
        nvmlDeviceGetCurrPcieLinkWidth=lambda index: 16,
        nvmlDeviceGetMemoryInfo=memory_info,
        nvmlDeviceGetComputeRunningProcesses=processes,
        nvmlDeviceGetGraphicsRunningProcesses=lambda index: [],
        nvmlDeviceGetDisplayActive=lambda index: pynvml.NVML_FEATURE_DISABLED,
    )

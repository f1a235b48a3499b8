"""Switching a simulation on and off."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from spanwise.findings import refusal
from spanwise.patches.base import Patch
from spanwise.simulator.backward import virtual_backward
from spanwise.simulator.compilers import unfused_torchscript
from spanwise.simulator.config import SimulatorConfig
from spanwise.simulator.cuda_api import described_gpus, usable_gpus
from spanwise.simulator.cuda_c import virtual_driver
from spanwise.simulator.dispatch import virtual_kernels
from spanwise.simulator.flash_attn import installed_flash_attn
from spanwise.simulator.host import host_memory
from spanwise.simulator.limits import stated_limits
from spanwise.simulator.nccl import virtual_nccl
from spanwise.simulator.nvml import virtual_nvml
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import scoped_environ

_CACHING_MODULES = (
    "accelerate.utils.environment",
    "accelerate.utils.imports",
    "transformers.integrations.moe",
    "transformers.utils",
    "transformers.utils.import_utils",
)
_running = threading.Lock()
is_running = _running.locked


@contextmanager
def simulate(
    hardware: str, faults: Iterable[str] = (), *, flash_attn: bool = False, real_kernels: bool = False
) -> Iterator[Rig]:
    """Inside the block, PyTorch sees the GPUs in `hardware` ("2xRTX4090", "A100,2xT4:8GiB"), in every thread.

    Their arithmetic is the CPU's. Tensors on them can't be used after the block. With `flash_attn`, that package
    seems to be installed. With `real_kernels`, Spanwise's Triton kernels run in Triton's interpreter, which is slow.
    """
    machine = SimulatorConfig.parse(hardware, faults, flash_attn, real_kernels)
    with machine.exported() as config, running(config) as rig:
        yield rig


@contextmanager
def running(config: SimulatorConfig) -> Iterator[Rig]:
    if torch.version.cuda is None or sys.platform != "linux":
        raise refusal(
            "simulator",
            f"the simulator needs Linux and a CUDA build of PyTorch (though no GPU or driver); "
            f"this is {torch.__version__} on {sys.platform}.",
            "pip install --force-reinstall torch torchvision  # the default build on Linux",
        )
    interpreted = scoped_environ({"TRITON_INTERPRET": "1"})  # Triton's kernels then run on the CPU
    with (
        describing(config) as rig,
        usable_gpus(rig),
        virtual_kernels(rig),
        virtual_driver(rig),
        virtual_backward(rig),
        stated_limits(rig),
        virtual_nccl(rig),
        unfused_torchscript(),
        interpreted,
        Patch.scope(),
    ):
        yield rig


@contextmanager
def describing(config: SimulatorConfig) -> Iterator[Rig]:
    """GPUs that can be planned for but hold no tensors."""
    if not _running.acquire(blocking=False):
        raise refusal("simulator", "a simulation is already running in this process.", "end it before the next")
    rig = Rig(config)
    try:
        _clear_library_caches()
        with (
            described_gpus(rig),
            virtual_nvml(rig),
            host_memory(rig),
            installed_flash_attn(rig) if config.flash_attn else nullcontext(),
        ):
            yield rig
    finally:
        rig.ended.set()
        _clear_library_caches()
        _running.release()


def _clear_library_caches() -> None:
    """Clear what libraries have cached: answers about the GPUs, and tables that they have put on one."""
    for name in _CACHING_MODULES:
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
    getattr(sys.modules.get("bitsandbytes.functional"), "name2qmap", {}).clear()

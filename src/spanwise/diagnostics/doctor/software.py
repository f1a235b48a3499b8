"""The versions of PyTorch, the driver and other packages, and why CUDA is unavailable. Runs in a child process."""

import importlib.util
import os
import platform
from contextlib import suppress
from dataclasses import dataclass

import pynvml
import torch

from spanwise.diagnostics.doctor.pci import acs_state, iommu_mode
from spanwise.diagnostics.doctor.report import GpuReport, Report
from spanwise.findings import Finding
from spanwise.hardware.attention import kernels_module
from spanwise.hardware.check_runner import Heartbeat, anonymized
from spanwise.hardware.gpus import describe_gpus
from spanwise.hardware.occupancy import busy_gpus
from spanwise.utils.versions import installed

_SETTINGS = ("CUDA_VISIBLE_DEVICES", "NCCL_P2P_DISABLE", "GGML_CUDA_P2P")


@dataclass(frozen=True)
class Driver:
    release: str | None = None
    cuda: tuple[int, int] = (0, 0)  # the newest that it supports
    gpus: int = 0
    error: int | None = None  # NVML's code


def survey(heartbeat: Heartbeat, caller: int | None = None) -> Report:
    """What the process `caller` has on a GPU doesn't make that one busy."""
    driver = _driver()
    software = {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: str(installed(name) or "not installed") for name in ("spanwise", "transformers", "accelerate")},
        "torch": f"{torch.__version__}, "
        + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
        "driver": f"{driver.release}, up to CUDA {driver.cuda[0]}.{driver.cuda[1]}" if driver.release else "not found",
        **{name: repr(os.environ[name]) for name in _SETTINGS if name in os.environ},
    }
    if not torch.cuda.is_available():
        return Report(software, findings=(why_no_cuda(driver, torch.version.cuda),))
    gpus, busy = [], busy_gpus(range(torch.cuda.device_count()), {os.getpid(), caller})
    for gpu in describe_gpus():
        address = _pci_address(gpu.index)
        bus = (iommu_mode(address), acs_state(address)) if address else ("unknown", "unknown")
        facts = gpu.index, gpu.name, gpu.capability, gpu.total, gpu.free, gpu.has_kernels
        gpus.append(GpuReport(*facts, *bus, in_use=busy.get(gpu.index, "")))
    return Report(software, tuple(gpus))


def import_package(heartbeat: Heartbeat, package: str) -> str | None:
    """Its version, or None if it isn't installed. Raises if it fails to import."""
    if importlib.util.find_spec(package) is None:
        return None
    importlib.import_module(kernels_module(package))
    return str(installed(package) or "installed")


def why_no_cuda(driver: Driver, built_for: str | None) -> Finding:
    if driver.error == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        message = "the driver's libraries don't match the loaded kernel module, as happens after a driver update."
        return Finding("driver-mismatch", message, "reboot")
    if not driver.gpus:
        what = "the NVIDIA driver sees no GPU" if driver.release else "no NVIDIA driver was found"
        fix = "if there is an NVIDIA card, install its driver (in Docker, add --gpus all); or try --simulate 2xT4"
        return Finding("gpu-missing", f"{what}, so models will run on the CPU.", fix, "warning")
    if built_for is None:
        message = f"the driver sees {driver.gpus} GPU(s), but this is a build of PyTorch without CUDA."
        return Finding("driver-mismatch", message, "install a CUDA build; pytorch.org/get-started has the command")
    if driver.cuda[0] < int(built_for.partition(".")[0]):
        supported = ".".join(map(str, driver.cuda))
        message = f"PyTorch is built for CUDA {built_for}, but driver {driver.release} supports only {supported}."
        return Finding("driver-mismatch", message, f"update the driver, or install PyTorch for CUDA {driver.cuda[0]}")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        message = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}, which may hide every GPU."
        return Finding("gpu-missing", message, "unset CUDA_VISIBLE_DEVICES")
    reason = "it gives no reason"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        reason = anonymized(error)
    return Finding(
        "driver-mismatch",
        f"the driver sees a GPU, but CUDA doesn't start: {reason}",
        "reboot; then reinstall the driver",
    )


def _driver() -> Driver:
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return Driver(
            pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), pynvml.nvmlDeviceGetCount()
        )
    except pynvml.NVMLError as error:
        return Driver(error=error.value)


def _pci_address(index: int) -> str | None:
    """A GPU's address as sysfs writes it. NVML's form has a domain of eight digits, and capitals."""
    with suppress(pynvml.NVMLError, AttributeError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
        domain, _, rest = pynvml.nvmlDeviceGetPciInfo(handle).busId.partition(":")
        return f"{int(domain, 16):04x}:{rest.lower()}"
    return None

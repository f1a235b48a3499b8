"""Turns the results of the doctor's checks into findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from spanwise.diagnostics.doctor.report import GRAPH, NO_MEMORY, TRITON, GpuReport
from spanwise.findings import Finding, listing
from spanwise.hardware.builds import build_for
from spanwise.hardware.links import Link

_OTHER_TOOLS = """\
Spanwise: nothing to set, since it copies through the host
transformers, accelerate, FastChat: spanwise run SCRIPT (NCCL_P2P_DISABLE does nothing for these)
NCCL: export NCCL_P2P_DISABLE=1
vLLM: NCCL_P2P_DISABLE=1 vllm serve ... --disable-custom-all-reduce
llama.cpp: leave GGML_CUDA_P2P unset (even 0 turns it on), or build with -DGGML_CUDA_NO_PEER_COPY=ON"""
_FAST_PATH_FIXES = {
    TRITON: "Triton needs a C compiler and Python.h (on Debian, apt install gcc python3-dev), "
    "and must be the release that this PyTorch requires (pip check)",
    GRAPH: "try another driver release; --enforce-eager does without graphs",
}


def link_findings(links: Sequence[Link], gpus: Sequence[GpuReport]) -> Iterator[Finding]:
    by_trouble = defaultdict(list)
    for link in links:
        if link.status in ("corrupt", "hang"):
            by_trouble[link.detail].append(link)
    if not by_trouble:
        if untested := [link for link in links if link.status == "untested"]:
            yield Finding(
                "estimate", f"links {_names(untested)} were not tested: {untested[0].detail}.", severity="note"
            )
        return
    lines = [f"{_names(affected)}: {trouble}" for trouble, affected in by_trouble.items()]
    involved = {end for affected in by_trouble.values() for link in affected for end in (link.source, link.target)}
    message = (
        "copies from one GPU to another don't arrive, so a model that is split over them answers wrongly or hangs."
    )
    remedy = _machine_fix([gpu for gpu in gpus if gpu.index in involved])
    yield Finding("peer-copy", "\n".join([message, *lines]), f"{remedy}. Until then:\n{_OTHER_TOOLS}")


def _machine_fix(gpus: Sequence[GpuReport]) -> str:
    steps = []
    if any(gpu.iommu == "translating" for gpu in gpus):
        steps.append("the IOMMU is translating, the usual cause: boot with iommu=pt, or turn it off in the BIOS")
    elif any(gpu.iommu == "unknown" for gpu in gpus):
        steps.append("try booting with iommu=pt, or turning the IOMMU off in the BIOS")
    if any(gpu.acs == "on" for gpu in gpus):
        steps.append("ACS is on: turn it off in the BIOS")
    elif any(gpu.acs == "unknown" for gpu in gpus):
        steps.append("try turning ACS off (as the superuser, the doctor can read it)")
    return "; ".join([*steps, "another driver release may help"])


def gpu_findings(gpu: GpuReport, has_flash_attn: bool) -> Iterator[Finding]:
    name, level = f"GPU {gpu.index} ({gpu.name})", ".".join(map(str, gpu.capability))
    if not gpu.has_kernels:
        message = f"this PyTorch has no kernels for {name}, of compute capability {level}."
        yield Finding("arch-unsupported", message, build_for(gpu.capability))
    if gpu.left_out:
        message = f"{name} and its links were not tested, because {gpu.in_use}. A test could hang or crowd out a job."
        yield Finding("estimate", message, "run the doctor when the GPU is free, or add --include-busy", "warning")
    for check, outcome in gpu.failures.items():
        message = f"{check} on {name}: {outcome}."
        if outcome == NO_MEMORY:
            yield Finding("out-of-memory", message, "stop the programs that nvidia-smi shows on it", "warning")
        elif check in _FAST_PATH_FIXES:
            message += " Models still answer rightly, but more slowly."
            yield Finding("fast-path", message, _FAST_PATH_FIXES[check], "warning")
        elif check in ("flash_attn", "xformers"):
            yield Finding("attention-install", message, f"reinstall {check} for this PyTorch, or use --attention sdpa")
        else:
            fix = "look for Xid errors in dmesg; reboot, try another driver, then check the card's power and slot"
            yield Finding("device-assert" if "device-side assert" in outcome else "gpu-faulty", message, fix)
    if has_flash_attn and gpu.checks.get("flash_attn") == "unsupported":
        message = f"flash_attn is installed, and fails on {name}: it needs compute capability 8.0, not {level}."
        yield Finding("attention-unsupported", message, "spanwise run SCRIPT uses SDPA on that GPU", "warning")


def import_finding(package: str, reason: str) -> Finding:
    message = f"{package} is installed but fails to import. {reason}"
    if package == "bitsandbytes":
        return Finding(
            "quantization", message, "pip install --upgrade --force-reinstall --no-deps bitsandbytes", "warning"
        )
    fix = "install a build for this PyTorch and CUDA, or uninstall it: Spanwise has a stand-in"
    return Finding("attention-install", message, fix, "warning")


def _names(links: Sequence[Link]) -> str:
    return listing((f"{link.source}->{link.target}" for link in links), most=12)

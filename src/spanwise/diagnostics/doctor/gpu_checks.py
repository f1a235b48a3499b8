"""Tests whether one GPU computes what the CPU does. Runs in a `CheckRunner`'s child."""

import importlib
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding, scaled_dot_product_attention

from spanwise import verify
from spanwise.diagnostics.doctor.report import GRAPH, NO_MEMORY, TRITON
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.check_runner import TIMEOUT, Heartbeat
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.utils.units import MiB

_SDPA_KERNELS = {
    "SDPA flash": (SDPBackend.FLASH_ATTENTION, AMPERE),
    "SDPA cuDNN": (SDPBackend.CUDNN_ATTENTION, AMPERE),
    "SDPA efficient": (SDPBackend.EFFICIENT_ATTENTION, (5, 0)),
    "SDPA math": (SDPBackend.MATH, (0, 0)),
}
_PACKAGE_KERNELS = {
    "flash_attn": ("flash_attn", "flash_attn_func", AMPERE),
    "xformers": ("xformers.ops", "memory_efficient_attention", (7, 1)),
}


def check_gpu(heartbeat: Heartbeat, index: int, name: str) -> str:
    """The outcome of one check: "ok", "unsupported", or what is wrong."""
    device = torch.device("cuda", index)
    torch.ones(1, device=device).cpu()
    heartbeat(TIMEOUT if name == TRITON else 60)
    try:
        with torch.cuda.device(index):
            right = own[name](device) if name in (own := _BASICS | _FAST_PATHS) else _attention(device, name)
    except torch.cuda.OutOfMemoryError:
        return NO_MEMORY
    except Exception:
        if name == TRITON and (missing := _missing_for_triton()):
            return f"there is no {' and no '.join(missing)}"
        raise
    return "unsupported" if right is None else "ok" if right else "differs from the CPU"


def _host_copies(device: torch.device) -> bool:
    samples = (torch.rand(count) for count in (1, 1024, MiB))
    return all(torch.equal(data.to(device).neg().cpu(), -data) for data in samples)


def _matrix_product(device: torch.device) -> bool:
    left, right = torch.randn(2, 256, 256)
    products = ((left.to(device, dtype) @ right.to(device, dtype)).cpu() for dtype in (torch.float32, torch.float16))
    return all(torch.allclose(product.float(), left @ right, atol=0.2, rtol=0.01) for product in products)


def _lookups(device: torch.device) -> bool:
    table = torch.rand(1000, 64)
    on_gpu = table.to(device)
    batches = (torch.randint(len(table), (length,)) for length in (512, *[1] * 8))  # a prompt, then an answer
    return all(torch.equal(embedding(ids.to(device), on_gpu).cpu(), table[ids]) for ids in batches)


def _attention(device: torch.device, name: str) -> bool | None:
    capability = torch.cuda.get_device_capability(device)
    heads = torch.randn(3, 1, 4, 128, 64).half()
    query, key, value = heads.to(device)
    if name in _PACKAGE_KERNELS:
        module, function, lowest = _PACKAGE_KERNELS[name]
        if capability < lowest:
            return None
        attend = getattr(importlib.import_module(module), function)
        output = attend(*(tensor.transpose(1, 2) for tensor in (query, key, value))).transpose(1, 2)
    else:
        backend, lowest = _SDPA_KERNELS[name]
        if capability < lowest:
            return None
        try:
            with sdpa_kernel(backend):
                output = scaled_dot_product_attention(query, key, value)
        except RuntimeError as error:
            if "available kernel" in str(error) or "viable backend" in str(error):  # not in this build
                return None
            raise
    query, key, value = heads.float()
    return torch.allclose(output.cpu().float(), (query @ key.mT / 8).softmax(-1) @ value, atol=0.02)


def _triton(device: torch.device) -> bool | None:
    """Compile and launch the kernel for packed weights."""
    kernel, inputs = TritonProduct(), torch.randn(3, 128).half()
    codes = torch.randint(256, (64, 64), dtype=torch.uint8)
    matrix = Packed(Packing("uint4", 64, torch.float16), codes, torch.rand(64, 2).half())
    if not kernel.runs(on_gpu := matrix.map(lambda tensor: tensor.to(device)), inputs.dtype):
        return None
    expected = plain.product(inputs.float(), matrix)
    return verify.matches(kernel.product(inputs.to(device), on_gpu).cpu(), expected, inputs.dtype)


def _missing_for_triton() -> list[str]:
    """It builds its launcher with these. Its error names only the command that failed."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    found = {"C compiler": any(map(shutil.which, compilers)), "Python.h": header.exists()}
    return [name for name, is_there in found.items() if not is_there]


def _graph(device: torch.device) -> bool:
    """Replay a graph with other numbers than it was captured with."""
    graph, fixed = torch.cuda.CUDAGraph(), torch.zeros(1024, device=device)
    fixed.neg()  # which loads its kernel
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):  # the default is on the first GPU that captured
        result = fixed.neg()
    fixed.copy_(data := torch.rand(len(fixed)))
    graph.replay()
    return torch.equal(result.cpu(), -data)


_FAST_PATHS: dict[str, Callable[[torch.device], bool | None]] = {TRITON: _triton, GRAPH: _graph}
_BASICS: dict[str, Callable[[torch.device], bool]] = {
    "host copies": _host_copies,
    "matrix product": _matrix_product,
    "lookups": _lookups,
}


def check_names(heartbeat: Heartbeat, packages: list[str]) -> list[str]:
    return [*_BASICS, *_SDPA_KERNELS, *(name for name in _PACKAGE_KERNELS if name in packages), *_FAST_PATHS]

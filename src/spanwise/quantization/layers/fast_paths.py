"""Gives each packed matrix a fast kernel, once that has matched the plain path on its device and with its shape."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.findings import Finding
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.before_ampere import BitsAndBytesGemv
from spanwise.kernels.packed.cpu import CpuFloat32, CpuInt4, CpuInt8
from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packed
from spanwise.quantization.layers.matrix import FastPath, PackedMatrix

KERNELS = (TritonProduct(), BitsAndBytesGemv(), CpuInt4(), CpuInt8(), CpuFloat32())  # the best first
_GATHERED_ROWS = 19
_SCRATCH = 456  # bytes for each row and column: a proof's inputs or results in float32, with room for a copy


@torch.no_grad()
def enable_fast_paths(model: nn.Module) -> list[Finding]:
    """Returns a note for each kernel that failed on a device. Raises if one has made a GPU unusable."""
    alike = defaultdict(list)
    for holder in model.modules():
        if isinstance(holder, PackedMatrix):
            codes, path = holder.packed.codes, holder.fast_path
            if path and (path.device, path.dtype) == (codes.device, holder.dtype):
                continue
            codes.data, holder.fast_path = holder.packed.in_rows().codes, None  # if it has been moved or cast
            alike[codes.device, holder.dtype, holder.packing, codes.shape].append(holder)
    verifier = verify.Verifier()
    for (device, dtype, *_), holders in alike.items():
        sample = holders[0].packed
        ranked = (kernel for kernel in KERNELS if kernel.runs(sample, dtype))
        if kernel := verifier.choose(ranked, device, partial(_check, sample, dtype)):
            for holder in holders:
                prepared = kernel.prepare(holder.packed)
                holder.packed.codes.data = prepared.codes
                holder.fast_path = FastPath(kernel, device, dtype, prepared.table, holder.writes_to_scales)
    return verifier.take_notes()


def kernels_in_use(model: nn.Module) -> set[tuple[str, str]]:
    """Each fast kernel's name, with a device on which it has proved itself."""
    paths = (module.fast_path for module in model.modules() if isinstance(module, PackedMatrix))
    return {(path.kernel.name, str(path.device)) for path in paths if path}


def scratch_to_prove(shape: tuple[int, ...], itemsize: int) -> int:
    """The plain path's piece, and the inputs and results in all their copies."""
    return plain.piece_size(shape, itemsize) + sum(shape[-2:]) * _SCRATCH


def _check(matrix: Packed, dtype: torch.dtype, kernel: FastKernel) -> str | None:
    is_right = all(verify.matches(*pair, kernel.rounds_to or dtype) for pair in _results(kernel, matrix, dtype))
    return None if is_right else f"gave wrong numbers for a matrix of {matrix.rows} by {matrix.columns}"


def _results(kernel: FastKernel, matrix: Packed, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of the kernel's result and the plain path's, on the CPU, for each way in which it will be called.

    One row, two, and one less than the most take every size of tile that a kernel has, whole and in part.
    """
    device, is_stack = matrix.codes.device, matrix.scales.dim() == 3
    chance = torch.Generator().manual_seed(0)
    single = matrix.select(-1) if is_stack else matrix
    prepared = kernel.prepare(single.map(torch.clone) if device.type == "cpu" else single)
    inputs = torch.randn(kernel.most_rows - 1, matrix.columns, generator=chance, device="cpu").to(device, dtype)
    expected = plain.product(inputs, single).cpu()
    for rows in (1, 2, len(inputs)):
        yield kernel.product(inputs[:rows], prepared).cpu(), expected[:rows]
    if is_stack and kernel.gathers:  # each row is a program of its own
        experts = torch.linspace(len(matrix.codes) - 1, 0, _GATHERED_ROWS, device="cpu").long().to(device)
        inputs = inputs[:_GATHERED_ROWS]
        expected = plain.gathered_product(inputs, matrix, experts).cpu()
        for rows in (1, len(inputs)):
            yield kernel.product(inputs[:rows], matrix, experts[:rows]).cpu(), expected[:rows]

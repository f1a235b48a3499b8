"""The figures that speeds are estimated from, against what the driver reports."""

from functools import partial

import pytest
import torch
from torch.nn.functional import linear

from gpu.timing import seconds_of
from spanwise.hardware.gpus import describe_gpus, reported_peaks
from spanwise.hardware.roofline import KERNEL_SECONDS

pytestmark = pytest.mark.gpu


def test_the_table_and_the_driver_agree_on_bandwidth(cards, remark):
    for gpu in describe_gpus():
        card = torch.cuda.get_device_properties(gpu.index)
        if gpu.unified or not hasattr(card, "memory_bus_width"):
            pytest.skip("no bus is reported")
        reported = reported_peaks(card).bandwidth
        remark(f"{gpu.name}: {gpu.peaks.bandwidth:.0f} GB/s, and {reported:.0f} by the driver")
        assert reported == pytest.approx(gpu.peaks.bandwidth, rel=0.35)  # a name may stand for several buses


def test_what_the_card_reaches(against_roofline, best_dtype, simulated, request):
    """PyTorch's own kernels show how near to the roofline a kernel can come."""
    size, dtype = 64 if simulated else 8192, getattr(torch, best_dtype)
    matrix, chunk = (torch.randn(rows, size, device="cuda", dtype=dtype) for rows in (size, 512))
    against_roofline("a copy", matrix.clone, 2 * matrix.nbytes)
    for inputs in (chunk[:1], chunk):
        work = matrix.nbytes + 2 * inputs.nbytes, 2 * inputs.numel() * size, dtype
        against_roofline(f"cuBLAS, {len(inputs)} by {size} by {size}", partial(linear, inputs, matrix), *work)
    measured = [timing[-1] for kind, timing in request.node.user_properties if kind == "timing"]
    assert [seconds is None for seconds in measured] == [bool(simulated)] * 3


def test_the_cost_of_a_kernel_in_a_graph(simulated, remark):
    total, kernels = torch.zeros(1, device="cuda"), 200
    seconds = seconds_of(lambda: [total.add_(1) for _ in range(kernels)], True, bool(simulated))
    assert total.item() >= 2 * kernels  # so the graph has run
    if not simulated:
        remark(f"{1e6 * seconds / kernels:.1f} µs, and estimates assume {1e6 * KERNEL_SECONDS:.1f}")


def test_the_speed_of_an_upload(simulated, remark):
    """From memory that isn't pinned, as streamed experts are."""
    source = torch.ones(2**10 if simulated else 2**27, dtype=torch.uint8)
    target = torch.zeros_like(source, device="cuda")
    seconds = seconds_of(partial(target.copy_, source, non_blocking=True), False, bool(simulated))
    assert target.all()
    if not simulated:
        remark(f"{source.nbytes / seconds / 1e9:.1f} GB/s, and estimates assume {describe_gpus()[0].upload_speed:.1f}")

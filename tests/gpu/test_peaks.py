"""The figures that speeds are estimated from, against what the driver reports."""

import pytest
import torch

from spanwise.hardware.gpus import describe_gpus, reported_peaks

pytestmark = pytest.mark.gpu


def test_the_table_and_the_driver_agree_on_bandwidth(cards, remark):
    for gpu in describe_gpus():
        card = torch.cuda.get_device_properties(gpu.index)
        if gpu.unified or not hasattr(card, "memory_bus_width"):
            pytest.skip("no bus is reported")
        reported = reported_peaks(card).bandwidth
        remark(f"{gpu.name}: {gpu.peaks.bandwidth:.0f} GB/s, and {reported:.0f} by the driver")
        assert reported == pytest.approx(gpu.peaks.bandwidth, rel=0.35)  # a name may stand for several buses

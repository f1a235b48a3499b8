"""Copies between devices, and the ways in which they fail."""

import torch

from spanwise.simulator.rig import Rig
from spanwise.utils.units import KiB

LARGE_COPY = 256 * KiB
FLAKY_SHARE = 0.1


def deliver(rig: Rig, route: tuple[torch.device, torch.device], source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy `source` into `target`, the host's aliases of tensors on the two devices of `route`."""
    origin, destination = route
    if origin != destination:
        rig.count_copy(origin, destination, target.nbytes)
    if origin == destination or not origin.type == destination.type == "cuda":
        target.copy_(source)
    elif "peer-hang" in rig.faults:
        while not rig.ended.wait(0.1):  # in short waits, so that Ctrl-C works
            pass
    elif "peer-stale" not in rig.faults:
        zeros_if = {
            "peer-zeros": True,
            "peer-large": target.nbytes >= LARGE_COPY,
            "peer-oneway": destination.index > origin.index,
            "peer-strided": _needs_kernel(source, target),
            "peer-flaky": rig.chance.random() < FLAKY_SHARE,
        }
        target.copy_(source)
        if any(zeros_if.get(fault) for fault in rig.faults):
            target.zero_()


def fill_with_leftovers(rig: Rig, tensor: torch.Tensor) -> None:
    """What fresh GPU memory holds: somebody's old activations, here bfloat16 values near zero."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    generator = torch.Generator().manual_seed(rig.chance.getrandbits(32))
    old = torch.randn(raw.numel() // 2 + 1, generator=generator, dtype=torch.bfloat16)
    raw.copy_(old.view(torch.uint8)[: raw.numel()])
    if tensor.dtype == torch.bool:
        raw.bitwise_and_(1)


def _needs_kernel(source: torch.Tensor, target: torch.Tensor) -> bool:
    """PyTorch uses memcpy when both sides are dense, with one dtype and one layout, and a kernel otherwise."""
    if source.dtype != target.dtype:
        return True
    source = source.expand_as(target)
    steps = [step for step in zip(target.stride(), source.stride(), target.shape, strict=True) if step[2] > 1]
    dense = 1
    for target_stride, source_stride, size in sorted(steps):
        if not target_stride == source_stride == dense:
            return True
        dense *= size
    return False

"""Tests whether copies from one GPU arrive at another. Runs in a `CheckRunner`'s child.

Links fail by size, by direction, by kind of copy, or only now and then, and a repeat can look right because an old
result is still there. So each copy has fresh data, goes one way into a destination that holds something else, and is
read back from there through the host.
"""

import time
from collections import Counter

import torch

from spanwise.hardware.check_runner import Heartbeat
from spanwise.hardware.links import Link
from spanwise.utils.units import KiB, MiB, format_size

SECONDS_FOR_A_COPY = 8.0
KINDS = ("dense", "gapped", "converted")  # PyTorch does the first with memcpy, and the others with a kernel
REPEATS = {4: 20, 4 * KiB: 20, 64 * KiB: 10, MiB: 5, 32 * MiB: 1}  # of each kind, by size
_OLD = -1.0

# Not `Tensor.copy_`, which Spanwise may be sending through the host in this very process.
_direct_copy = torch.ops.aten.copy_.default


def check_link(heartbeat: Heartbeat, source: int, target: int) -> Link:
    devices = torch.device("cuda", source), torch.device("cuda", target)
    for device in devices:
        torch.ones(1, device=device).cpu()
    lost: Counter[tuple[int, str]] = Counter()
    looks: Counter[str] = Counter()
    try:
        for size, repeats in REPEATS.items():
            for kind in KINDS * repeats:
                heartbeat(SECONDS_FOR_A_COPY)
                if look := _try_copy(*devices, size, kind):
                    lost[size, kind] += 1
                    looks[look] += 1
        if not lost:
            return Link(source, target, "ok", bandwidth=_bandwidth(*devices))
    except torch.cuda.OutOfMemoryError:
        if not lost:
            return Link(source, target, "untested", "too little free memory for the larger copies")
    return Link(source, target, "corrupt", _describe(lost, looks.most_common(1)[0][0]))


def _try_copy(source: torch.device, target: torch.device, size: int, kind: str) -> str | None:
    """Make one copy. Returns None if it arrived intact, and otherwise how it failed, in words."""
    count = max(size // 4, 2 if kind == "gapped" else 1)
    data = torch.rand(count) + 1
    sent = data.to(source)[:: 2 if kind == "gapped" else 1]
    dtype = torch.float16 if kind == "converted" else torch.float32
    destination = torch.full(sent.shape, _OLD, dtype=dtype, device=target)
    _direct_copy(destination, sent)
    for device in (source, target):
        torch.cuda.synchronize(device)
    arrived = destination.cpu()
    wrong = arrived[arrived != data[:: 2 if kind == "gapped" else 1].to(dtype)]
    if not len(wrong):
        return None
    return (
        "arrive as zeros"
        if (wrong == 0).all()
        else "leave the old contents"
        if (wrong == _OLD).all()
        else "arrive altered"
    )


def _describe(lost: Counter[tuple[int, str]], look: str) -> str:
    smallest = min(size for size, _ in lost)
    kinds = [kind for kind in KINDS if any(kind == failed for _, failed in lost)]
    tried = sum(repeats for size, repeats in REPEATS.items() if size >= smallest) * len(kinds)
    if lost.total() < 0.6 * tried:
        return f"{lost.total()} of {sum(REPEATS.values()) * len(KINDS)} copies {look}"
    which = "copies" if len(kinds) == len(KINDS) else f"{' and '.join(kinds)} copies"
    return f"{which} of {format_size(smallest)} and more {look}" if smallest > min(REPEATS) else f"{which} {look}"


def _bandwidth(source: torch.device, target: torch.device, repeats: int = 4) -> float:
    sent, destination = (torch.zeros(max(REPEATS), dtype=torch.uint8, device=device) for device in (source, target))

    def now() -> float:
        for device in (source, target):
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        _direct_copy(destination, sent)
    return repeats * sent.nbytes / (now() - start)

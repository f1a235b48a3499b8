"""The host's free memory. psutil gives the machine's, but a container is killed at its own limit."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")

sharers = 1  # the replicas, this process's among them, whose caches grow into the same memory


def available_memory(with_swap: bool = False) -> int:
    """The bytes that this process can still take."""
    swap = min(psutil.swap_memory().free, swap_left_in_container()) if with_swap else 0
    return min(psutil.virtual_memory().available, memory_left_in_container()) + swap


def memory_for_caches() -> int:
    """This replica's part of the available memory."""
    return available_memory() // sharers


def memory_left_in_container() -> int:
    """Its cache of files counts as free, since that would give way."""
    with suppress(OSError, ValueError, KeyError):  # it has no limit
        counters = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return max(_left("memory") + int(counters["file"]) - int(counters["shmem"]), 0)
    return sys.maxsize


def swap_left_in_container() -> int:
    with suppress(OSError, ValueError):
        return max(_left("memory.swap"), 0)
    return sys.maxsize


def _left(resource: str) -> int:
    limit, used = (int((_CGROUP / f"{resource}.{name}").read_text()) for name in ("max", "current"))
    return limit - used

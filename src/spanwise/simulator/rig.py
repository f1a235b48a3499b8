"""The state of a simulated machine."""

import random
import sys
import threading
from collections import Counter
from typing import NoReturn

import torch

from spanwise.simulator.config import SimulatorConfig
from spanwise.utils.units import format_size

_CudaError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)


class _Thread(threading.local):
    device = 0


class Rig:
    """What `spanwise.simulate` yields.

    `copies` counts copies by `(source, target)`, named as in `("cuda:0", "cpu")`.
    `live_memory` and `peak_memory` are bytes by GPU index, and `flash_calls` counts calls of flash_attn by GPU index.
    `launches` counts the kernels and copies that the host has started, and `syncs` its waits for a GPU.
    """

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config
        self.cards = config.cards
        self.faults = frozenset(config.faults)
        self.copies: Counter[tuple[str, str]] = Counter()
        self.live_memory = dict.fromkeys(range(len(self.cards)), 0)
        self.peak_memory = dict(self.live_memory)
        self.launches = self.syncs = 0
        self.flash_calls: Counter[int] = Counter()
        self.out_of_memory_errors: Counter[int] = Counter()
        self.poisoned = False
        self.ended = threading.Event()
        self.chance = random.Random(0)
        self.thread = _Thread()
        self._lock = threading.RLock()  # the garbage collector can free a tensor in the middle of an allocation

    @property
    def peer_copies(self) -> int:
        """How many copies went straight from one GPU to another."""
        return sum(count for route, count in self.copies.items() if "cpu" not in route)

    def index(self, device: torch.device | str | int | None = None) -> int:
        """The GPU that `device` names. Without an index it is this thread's current one."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device) and device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        index = device.index if isinstance(device, torch.device) else device
        if index is None:
            return self.thread.device
        if not 0 <= index < len(self.cards):
            raise _CudaError("CUDA error: invalid device ordinal")
        return index

    def switch(self, index: int) -> int:
        """Make a GPU this thread's current one, and return the one that was. A negative index changes nothing."""
        if index < 0:
            return -1
        before, self.thread.device = self.thread.device, self.index(index)
        return before

    def count(self, launches: int = 0, syncs: int = 0) -> None:
        with self._lock:
            self.launches += launches
            self.syncs += syncs

    def count_copy(self, source: torch.device, target: torch.device) -> None:
        with self._lock:
            self.copies[str(source), str(target)] += 1

    def free_memory(self, index: int) -> int:
        return self.cards[index].memory - self.live_memory[index]

    def require(self, index: int, size: int) -> None:
        if size > self.free_memory(index):
            self.out_of_memory_errors[index] += 1
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {index} has a total capacity of "
                f"{format_size(self.cards[index].memory)} of which {format_size(self.free_memory(index))} is free."
            )

    def allocate(self, index: int, size: int) -> None:
        with self._lock:
            self.require(index, size)
            self.live_memory[index] += size
            self.peak_memory[index] = max(self.peak_memory[index], self.live_memory[index])

    def free(self, index: int, size: int) -> None:
        with self._lock:
            self.live_memory[index] -= size

    def fail_assertion(self, kernel: str, condition: str) -> NoReturn:
        """A kernel's assertion: from here on, every use of any GPU in this process fails."""
        print(f"{kernel}: block: [0,0,0], thread: [0,0,0] Assertion `{condition}` failed.", file=sys.stderr)
        self.poisoned = True
        raise _assert_triggered() from None

    def check_context(self) -> None:
        if self.poisoned:
            raise _assert_triggered()


def _assert_triggered() -> RuntimeError:
    return _CudaError("CUDA error: device-side assert triggered")

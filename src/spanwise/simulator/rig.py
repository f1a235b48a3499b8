"""The state of a simulated machine."""

import random
import sys
import threading
import warnings
from collections import Counter
from typing import Any, NoReturn, Protocol

import torch

from spanwise.hardware.roofline import reduction_seconds
from spanwise.simulator.config import SimulatorConfig
from spanwise.simulator.queues import Work, WorkQueue
from spanwise.utils.units import format_size

_CudaError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)
_SYNCHRONIZING = "called a synchronizing CUDA operation"


def cuda_error(message: str) -> RuntimeError:
    return _CudaError(f"CUDA error: {message}")


class Capture(Protocol):
    """A CUDA graph that is being captured, as the rest of the machine sees it."""

    index: int
    pool: Any
    has_collectives: bool

    def add(self, index: int, work: Work) -> None: ...
    def uses(self, tensor: torch.Tensor) -> None: ...
    def invalidate(self) -> NoReturn: ...


class _Thread(threading.local):
    device = 0
    capture: Capture | None = None

    def __init__(self) -> None:
        self.streams: dict[int, Any] = {}  # by GPU, the current one, unless that is the default
        self.entered: list[Any] = []  # the contexts of the `with stream:` blocks that it is in


class Rig:
    """What `spanwise.simulate` yields.

    `copies` counts copies by `(source, target)`, named as in `("cuda:0", "cpu")`, and `bytes_copied` their sizes.
    `live_memory` and `peak_memory` are bytes by GPU index, and `flash_calls` counts calls of flash_attn by GPU index.
    `launches` counts the kernels and copies that the host has started, and `syncs` its waits for a GPU.
    `interpreted` counts the real kernels that have run, by op, and `interpreted_in_replays` those that graphs ran.
    After `start_roofline`, `kernels`, `bytes_moved`, `flops` and `seconds` have a counter by op for each GPU, and
    `loads` has the bytes that the blocks of CUDA C have fetched, by `(kernel, parameter)`.
    """

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config
        self.cards = config.cards
        self.faults = frozenset(config.faults)
        self.copies: Counter[tuple[str, str]] = Counter()
        self.bytes_copied: Counter[tuple[str, str]] = Counter()
        self.live_memory = dict.fromkeys(range(len(self.cards)), 0)
        self.peak_memory = dict(self.live_memory)
        self.launches = self.syncs = 0
        self.counts_work = False  # it would make a small op a third slower
        self.kernels: list[Counter[str]] = [Counter() for _ in self.cards]
        self.loads: Counter[tuple[str, str]] = Counter()
        self.bytes_moved: list[Counter[str]] = [Counter() for _ in self.cards]
        self.flops: list[Counter[str]] = [Counter() for _ in self.cards]
        self.seconds: list[Counter[str]] = [Counter() for _ in self.cards]
        self.flash_calls: Counter[int] = Counter()
        self.interpreted: Counter[str] = Counter()
        self.interpreted_in_replays: Counter[str] = Counter()
        self.out_of_memory_errors: Counter[int] = Counter()
        self.fatal_error = ""
        self.queues = [WorkQueue() for _ in self.cards]
        self.sync_debug_mode = 0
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
            raise cuda_error("invalid device ordinal")
        return index

    def switch(self, index: int) -> int:
        """Make a GPU this thread's current one, and return the one that was. A negative index changes nothing."""
        if index < 0:
            return -1
        before, self.thread.device = self.thread.device, self.index(index)
        return before

    def count_launch(self) -> None:
        with self._lock:
            self.launches += self.thread.capture is None

    def count_work(self, index: int, op: str, dtype: str, bytes_moved: int, flops: int, kernels: int = 1) -> None:
        card = self.cards[index]
        seconds: Any = card.peaks.seconds(bytes_moved, flops, dtype, card.capability)
        with self._lock:
            self.kernels[index][op] += kernels
            self.bytes_moved[index][op] += bytes_moved
            self.flops[index][op] += flops
            self.seconds[index][op] += seconds

    def count_collective(self, index: int, op: str, size: int, ranks: int) -> None:
        if self.counts_work:
            seconds: Any = reduction_seconds(size, ranks)
            with self._lock:
                self.kernels[index][op] += 1
                self.bytes_moved[index][op] += size
                self.seconds[index][op] += seconds

    def start_roofline(self) -> None:
        """Count bytes, FLOPs and seconds from now on, and from zero. Work is counted when a GPU does it."""
        with self._lock:
            self.counts_work = True
            self.loads.clear()
            for counter in (*self.kernels, *self.bytes_moved, *self.flops, *self.seconds):
                counter.clear()

    def defers(self, index: int) -> bool:
        """Whether work that is started on a GPU now will be done only later."""
        return bool(self.thread.capture or self.queues[index].pending)

    def submit(self, index: int, work: Work, late: bool = False) -> None:
        """Do `work` in its turn. With `late`, that and all that follows it is done only when the host waits."""
        if capture := self.thread.capture:
            capture.add(index, work)
        elif late or self.queues[index].pending:
            self.queues[index].pending.append(work)
        else:
            work()

    def wait(self, index: int, until: int | None = None) -> None:
        """The host waits for a GPU's work, or for that before a mark. PyTorch's debug mode doesn't see the latter."""
        self.check_context()
        if until is None and self.sync_debug_mode == 2:
            raise RuntimeError(_SYNCHRONIZING)
        if until is None and self.sync_debug_mode == 1:
            warnings.warn(_SYNCHRONIZING, stacklevel=2)
        if capture := self.thread.capture:
            capture.invalidate()
        with self._lock:
            self.syncs += 1
        self.queues[index].drain(until)

    def count_copy(self, source: torch.device, target: torch.device, size: int = 0) -> None:
        with self._lock:
            self.copies[str(source), str(target)] += 1
            self.bytes_copied[str(source), str(target)] += size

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
            if not self.peak_memory[index]:
                self.config.note_user(index)
            self.live_memory[index] += size
            self.peak_memory[index] = max(self.peak_memory[index], self.live_memory[index])

    def free(self, index: int, size: int) -> None:
        with self._lock:
            self.live_memory[index] -= size

    def fail_assertion(self, kernel: str, condition: str) -> NoReturn:
        """A kernel's assertion: from here on, every use of any GPU in this process fails."""
        print(f"{kernel}: block: [0,0,0], thread: [0,0,0] Assertion `{condition}` failed.", file=sys.stderr)
        self.lose_context("device-side assert triggered")

    def lose_context(self, error: str) -> NoReturn:
        self.fatal_error = error
        raise cuda_error(error) from None

    def check_context(self) -> None:
        if self.fatal_error:
            raise cuda_error(self.fatal_error)

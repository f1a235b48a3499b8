"""Divides the memory that the plan leaves beside the weights between the KV cache, the steps and the graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil

from spanwise.worker.cache.kv_cache import CacheCost, KVCache
from spanwise.worker.rank_group import rpc
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.profiling import Bytes, StepProfiler
from spanwise.engine.block_manager import window_pages
from spanwise.engine.batch import PAGE_SIZE, CacheSize, pages_for
from spanwise.engine.scheduling.policy import IDLE_PREFILL_CHUNK, MAX_SEQUENCES, StepLimits
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.planning.tracing.footprint import SPARE_STATES
from spanwise.utils.memo import Memo
from spanwise.utils.units import MiB

_TYPICAL_LENGTH = 2048  # spare memory is spent as if on further sequences of this length
_USABLE = 0.95  # of that memory, since the allocator's blocks fragment
_MOST_FOR_GRAPHS = 512 * MiB  # beyond the plan's, on each GPU


@dataclass(frozen=True)
class _Device:
    room: int  # beside the weights, a draft model, and the graphs that the plan has
    cost: CacheCost
    gpu: GpuAllocation | None = None


@dataclass(frozen=True)
class Budget:
    size: CacheSize
    limits: StepLimits
    graph_room: dict[GpuAllocation, int]  # for the GPUs of all ranks

    @property
    def rows(self) -> int:
        """How many answers a step can write."""
        return min(self.limits.decode_rows, self.size.states or MAX_SEQUENCES)


class Budgeter:
    def __init__(self, runner: ModelRunner, contexts: int) -> None:
        """The cache is to hold `contexts` sequences of the served context, if memory allows."""
        self._runner, self._contexts, self._plan = runner, contexts, runner.executor.plan
        self._devices = [each for rank in runner.executor.collective_rpc(_devices, runner.kv_cache) for each in rank]
        self._gpus = [device for device in self._devices if device.gpu]
        self._allocations = [device.gpu for device in self._gpus if device.gpu]
        self._rows = MAX_SEQUENCES if contexts > 1 else 1
        self._most_sequences = 2 * self._rows * runner.executor.depth  # each that runs, and one in the prefix cache
        self._has_states = any(device.cost.state for device in self._devices)
        self._chunk = max(min(IDLE_PREFILL_CHUNK, self._plan.context // 2 // runner.executor.depth), 2)
        self.served_context = self._host_context()

    def divide(self, context: int, chunks: bool, reads_heads: bool, memo: Memo) -> Budget:
        """`context` is the longest sequence in a batch. With `reads_heads`, some prompts are read in one step."""
        rows, typical = self._rows, min(context, _TYPICAL_LENGTH)
        limits = StepLimits(self._chunk, rows, context, rows, max(rows * typical, context), context, chunks)
        most_further = SPARE_STATES + max(self._contexts * -(-context // _TYPICAL_LENGTH), self._most_sequences)
        spare, for_steps = self._left_by(self._size(context, 0)), np.zeros(0)
        if self._gpus:
            plenty = self._left_by(self._size(context, most_further)) / 2
            profiler = StepProfiler(self._runner, self._left_by(self._runner.kv_cache.size), plenty, memo)
            limits, for_steps = profiler.limits_within(spare, limits, context, typical)
        if self._gpus and reads_heads:
            for_heads, head_tokens = self._room_for_heads(spare)
            limits, for_steps = replace(limits, head_tokens=head_tokens), np.maximum(for_steps, for_heads)
        for_graphs = np.clip(
            (spare - for_steps) / 4, 0, [bool(gpu.graphs) * _MOST_FOR_GRAPHS for gpu in self._allocations]
        )
        for_cache = _USABLE * np.maximum(spare - for_steps - for_graphs, 0)

        def fits(further: int) -> bool:
            size = self._size(context, further)
            return self._fits_hosts(size) and bool((spare - self._left_by(size) <= for_cache).all())

        graph_room = {gpu: gpu.graphs + int(more) for gpu, more in zip(self._allocations, for_graphs, strict=True)}
        return Budget(self._size(context, _last_true(fits, most_further)), limits, graph_room)

    def _room_for_heads(self, spare: Bytes) -> tuple[Bytes, int]:
        """The bytes and the tokens: those of the planned context, and as many more as half the spare memory gives."""
        sizes = [(gpu.activations, gpu.longest_activations or gpu.activations) for gpu in self._allocations]
        planned, longest = np.transpose(sizes) - [gpu.graphs for gpu in self._allocations]
        growth = np.maximum(longest - planned, 0)
        part = max(min([1, *(spare / 2 - planned)[growth > 0] / growth[growth > 0]]), 0)
        return planned + part * growth, self._plan.context + int(part * (self.served_context - self._plan.context))

    def _size(self, context: int, further: int) -> CacheSize:
        """For the plan's sequences of `context` tokens, and `further` typical ones.

        Short sequences can share the planned pages but each needs a state, so a hybrid's first few get only that.
        """
        planned, in_flight = self._plan.batch, self._chunk * self._runner.executor.depth
        states = planned + min(further, self._most_sequences) if self._has_states else 0
        further, typical = max(further - SPARE_STATES * self._has_states, 0), pages_for(min(context, _TYPICAL_LENGTH))
        full = min(planned * pages_for(context) + further * typical, max(self._contexts, planned) * pages_for(context))

        def windowed(window: int) -> int:
            others = min(further, self._most_sequences) * min(window_pages(window, 0), typical)
            return min(planned * window_pages(window, in_flight) + others, full)

        windows = {window for device in self._devices for window in device.cost.page}
        return CacheSize({window: windowed(window) if window else full for window in windows}, states)

    def _left_by(self, size: CacheSize) -> Bytes:
        return np.array([gpu.room - gpu.cost.of(size) for gpu in self._gpus])

    def _fits_hosts(self, size: CacheSize) -> bool:
        return all(host.cost.of(size) <= host.room for host in self._devices if not host.gpu)

    def _host_context(self) -> int:
        """The plan's longest context, as far as the host's memory holds it."""
        longest = self._plan.longest_context or self._plan.context
        pages = _last_true(lambda pages: self._fits_hosts(self._size(pages * PAGE_SIZE, 0)), pages_for(longest))
        return max(min(pages * PAGE_SIZE, longest), self._plan.context)


def _last_true(holds: Callable[[int], bool], most: int) -> int:
    """The highest number from 1 to `most` for which `holds` is true, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))


@rpc
def _devices(plan: Plan, kv_cache: KVCache) -> list[_Device]:
    costs = kv_cache.costs()
    gpus = [
        _Device(gpu.available - gpu.weights - gpu.graphs - gpu.draft, costs[gpu.index], gpu)
        for gpu in plan.gpus
        if gpu.index >= 0
    ]
    return [*gpus, _Device(psutil.virtual_memory().available // 2, costs[-1])]

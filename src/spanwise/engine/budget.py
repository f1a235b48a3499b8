"""Divides the memory that the plan leaves beside the weights between the KV cache and the steps."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil

from spanwise.engine.cache.kv_cache import CacheCost, KVCache
from spanwise.engine.runners.model_runner import ModelRunner
from spanwise.engine.runners.profiling import Bytes, largest_fitting, step_peak
from spanwise.engine.scheduling.cache_manager import window_pages
from spanwise.engine.scheduling.metadata import PAGE_SIZE, CacheSize, pages_for
from spanwise.engine.scheduling.policy import IDLE_PREFILL_CHUNK, MAX_SEQUENCES, StepLimits
from spanwise.planning.plan import Plan
from spanwise.planning.tracing.footprint import SPARE_STATES

_TYPICAL_LENGTH = 2048  # spare memory is spent as if on further sequences of this length
_USABLE = 0.95  # of that memory, since the allocator's blocks fragment
_SHORT_ROW = 8  # tokens


@dataclass(frozen=True)
class _Device:
    room: int  # beside the weights
    cost: CacheCost
    activations: tuple[int, int] | None = None  # of a GPU: for a whole prompt of the planned and the longest context


@dataclass(frozen=True)
class Budget:
    size: CacheSize
    limits: StepLimits


class Budgeter:
    def __init__(self, runner: ModelRunner, contexts: int) -> None:
        """The cache is to hold `contexts` sequences of the served context, if memory allows."""
        self._runner, self._contexts, self._plan = runner, contexts, runner.executor.plan
        self._devices = [each for rank in runner.executor.collective_rpc(_devices, runner.kv_cache) for each in rank]
        self._gpus = [device for device in self._devices if device.activations]
        self._rows = MAX_SEQUENCES if contexts > 1 else 1
        self._most_sequences = 2 * self._rows * runner.executor.depth  # each that runs, and one in the prefix cache
        self._has_states = any(device.cost.state for device in self._devices)
        self._chunk = max(min(IDLE_PREFILL_CHUNK, self._plan.context // 2 // runner.executor.depth), 2)
        self.served_context = self._host_context()

    def divide(self, context: int, chunks: bool, reads_heads: bool) -> Budget:
        """`context` is the longest sequence in a batch."""
        typical, rows = min(context, _TYPICAL_LENGTH), self._rows
        limits = StepLimits(self._chunk, rows, context, rows, max(rows * typical, context), context, chunks)
        reserved = np.zeros(0)
        if self._gpus:
            spare = self._left_by(self._size(context, 0))
            limits, reserved = self._measure_limits(limits, spare, context)
            if reads_heads:
                for_heads, longest_head = self._room_for_heads(spare)
                limits, reserved = replace(limits, head_tokens=longest_head), np.maximum(reserved, for_heads)

        def fits(further: int) -> bool:
            size, least = self._size(context, further), self._size(context, 0)
            on_host = all(each.cost.of(size) <= each.room for each in self._devices if not each.activations)
            taken = self._left_by(least) - self._left_by(size)
            return on_host and bool((taken <= _USABLE * np.maximum(self._left_by(least) - reserved, 0)).all())

        return Budget(self._size(context, _last_true(fits, self._most_further(context))), limits)

    def _measure_limits(self, most: StepLimits, spare: Bytes, context: int) -> tuple[StepLimits, Bytes]:
        """A prefill step takes no more than one long row and several short ones together."""
        runner, typical, rows = self._runner, min(context, _TYPICAL_LENGTH), range(1, self._rows + 1)
        bounds = (
            self._left_by(runner.kv_cache.size),
            self._left_by(self._size(context, self._most_further(context))) / 2,
        )
        count, chunks = 2 if most.chunks else 1, range(2, min(self._chunk, context // 2) + 1)
        tokens, long_row = self._chunk, step_peak(runner, 1, 1, context)
        if most.chunks:
            tokens, long_chunk = largest_fitting(
                lambda size: step_peak(runner, 1, size, context, sampled=False), chunks, spare, 1 / 3, *bounds
            )
        else:
            long_chunk = long_row
        prefill_rows, short_rows = largest_fitting(
            lambda size: step_peak(runner, size, count, _SHORT_ROW), rows, spare - long_chunk, 1 / 4, *bounds
        )
        decode_rows, decode = largest_fitting(
            lambda size: step_peak(runner, size, 1, typical), rows, spare, 1 / 2, *bounds
        )
        limits = replace(
            most,
            prefill_tokens=tokens,
            prefill_rows=prefill_rows,
            decode_rows=decode_rows,
            decode_keys=decode_rows * typical,
        )
        return limits, np.max([long_row, long_chunk + short_rows, decode], axis=0)

    def _room_for_heads(self, spare: Bytes) -> tuple[Bytes, int]:
        """Always that of the planned context, and as much more as half of the spare memory gives."""
        planned, longest = np.transpose([gpu.activations for gpu in self._gpus])
        part = np.clip(
            np.where(longest > planned, (spare / 2 - planned) / np.maximum(longest - planned, 1), 1), 0, 1
        ).min()
        tokens = self._plan.context + part * (self.served_context - self._plan.context)
        return planned + part * np.maximum(longest - planned, 0), int(tokens)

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

    def _most_further(self, context: int) -> int:
        return SPARE_STATES + max(self._contexts * -(-context // _TYPICAL_LENGTH), self._most_sequences)

    def _left_by(self, size: CacheSize) -> Bytes:
        return np.array([gpu.room - gpu.cost.of(size) for gpu in self._gpus])

    def _host_context(self) -> int:
        """The plan's longest context, as far as the host's memory holds it."""
        longest, hosts = (
            self._plan.longest_context or self._plan.context,
            [d for d in self._devices if not d.activations],
        )

        def fits(pages: int) -> bool:
            return all(host.cost.of(self._size(pages * PAGE_SIZE, 0)) <= host.room for host in hosts)

        return max(min(_last_true(fits, pages_for(longest)) * PAGE_SIZE, longest), self._plan.context)


def _last_true(holds: Callable[[int], bool], most: int) -> int:
    """The highest number from 1 to `most` for which `holds` is true, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))


def _devices(plan: Plan, kv_cache: KVCache) -> list[_Device]:
    costs = kv_cache.costs()
    gpus = [
        _Device(
            gpu.available - gpu.weights, costs[gpu.index], (gpu.activations, gpu.longest_activations or gpu.activations)
        )
        for gpu in plan.gpus
        if gpu.index >= 0
    ]
    return [*gpus, _Device(psutil.virtual_memory().available // 2, costs[-1])]

"""Measures what forward passes take, and divides the plan's spare memory between those, the KV cache and the graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from spanwise.config import SamplingParams
from spanwise.engine.batch import MAX_SEQUENCES, PAGE_SIZE, CacheLocation, CacheSize, StepLimits, pages_for
from spanwise.engine.block_manager import window_pages
from spanwise.engine.scheduler import IDLE_PREFILL_CHUNK
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.planning.tracing.footprint import SPARE_STATES
from spanwise.runtime.recording import ORDINARY_TOKEN
from spanwise.utils.memo import Memo
from spanwise.utils.units import MiB
from spanwise.worker.backends.padded import PassLimits
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import CacheCost, KVCache
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.rank_group import rpc
from spanwise.worker.sampler import SamplingState, sample
from spanwise.worker.step_graphs import MASKED_KEYS

Bytes = np.ndarray  # for each GPU of each rank, in their order
_GROWTH = 8
_SHORT_ROW = 8  # tokens


@dataclass(frozen=True)
class StepProfiler:
    """Measures steps' peak memory. That grows at most linearly, so only steps that are sure to fit are run."""

    runner: ModelRunner
    room: Bytes  # no step is tried that might take more
    plenty: Bytes  # nor one that is sure to take less than this: half of what the largest KV cache leaves
    memo: Memo

    def limits_within(
        self, spare: Bytes, tokens: int, most: PassLimits, chunks: bool, width: int
    ) -> tuple[int, PassLimits, Bytes]:
        """Prefill tokens and limits up to the given ones, whose passes take about half of `spare`, and what they take.

        A prefill takes no more than one long chunk and several short rows together. `width` is that of a decode.
        """
        context = most.prefill_keys
        long_row = long_chunk = self._peak(1, 1, context)
        if chunks:
            sizes = range(2, min(tokens, context // 2) + 1)
            tokens, long_chunk = self._largest(
                lambda size: self._peak(1, size, context, sampled=False), sizes, spare, 1 / 3
            )
        sizes = range(1, most.decode_rows + 1)
        prefill_rows, short_rows = self._largest(
            lambda size: self._peak(size, 1 + chunks, _SHORT_ROW), sizes, spare - long_chunk, 1 / 4
        )
        rows, decode = self._largest(lambda size: self._peak(size, 1, width), sizes, spare, 1 / 2)
        apart = np.max([long_row, long_chunk + short_rows, decode], axis=0)
        together = long_chunk + short_rows + np.maximum(long_row, decode)
        affordable = np.max([apart, spare / 2, 2 * self.plenty], axis=0)  # more would be taken from the KV cache
        mixes = self.runner.is_ragged and bool((together <= affordable).all())
        return tokens, PassLimits(prefill_rows, context, rows, rows * width, mixes), together if mixes else apart

    def _largest(self, measure: Callable[[int], Bytes], sizes: range, spare: Bytes, share: float) -> tuple[int, Bytes]:
        """The largest of `sizes` that adds at most `share` of what the smallest leaves of `spare`, and its bytes."""
        size, peak, target = sizes[0], measure(sizes[0]), sizes[-1]
        budget = peak + share * np.maximum(spare - peak, 0)
        while size < target:
            if (peak * target / size <= self.plenty).all():
                return target, peak * target / size
            larger = min(int(size * min(_GROWTH, *self.room / np.maximum(peak, 1))), target)
            if larger <= size:
                break
            more = measure(larger)
            if (over := more > budget).any():  # a peak is convex in the size, so it is below the line between two
                part = min((budget - peak)[over] / (more - peak)[over])
                return size + int(part * (larger - size)), peak + part * np.maximum(more - peak, 0)
            size, peak = larger, more
        return size, peak

    def _peak(self, rows: int, count: int, length: int, sampled: bool = True) -> Bytes:
        """What a step that is padded to `length` takes beside the weights and the cache."""

        def entry() -> Memo:
            attention = self.runner.kv_cache.paged_attention
            return self.memo.under("peak", rows, count, length, sampled, attention and sorted(attention.in_use))

        if known := entry().recall():
            return np.array(known)
        peak = self._measure(rows, count, length, sampled)
        entry().keep(peak.tolist())  # for the kernels that are in use now, since one may just have failed its proof
        return peak

    def _measure(self, rows: int, count: int, length: int, sampled: bool) -> Bytes:
        """The step uses only one page."""
        runner, length = self.runner, length - 1 + length % 2  # SDPA copies a mask whose rows aren't aligned
        row = CacheLocation(1, dict.fromkeys(runner.kv_cache.size.pages, [0] * pages_for(1 + count)))
        before = runner.ranks.collective_rpc(_restart_peaks)
        metadata = AttentionMetadata((row,) * rows, count, extra_padding=length - count - 1)
        logits = runner.forward([[ORDINARY_TOKEN] * count] * rows, metadata)
        if sampled:
            _sample_at_most_cost(logits, length)
        return np.concatenate(runner.ranks.collective_rpc(_peaks)) - np.concatenate(before)


def _sample_at_most_cost(logits: Tensor, length: int) -> None:
    settings = SamplingParams(
        top_p=0.5, top_k=logits.shape[1] - 1, min_p=0.5, repetition_penalty=2, seed=0, logprobs=20
    )
    sample(logits, [SamplingState(settings, None, range(length))] * len(logits))


@rpc
def _restart_peaks(plan: Plan) -> list[int]:
    for gpu in plan.gpus:
        if gpu.index >= 0:
            torch.cuda.reset_peak_memory_stats(gpu.index)
    return _peaks(plan)


@rpc
def _peaks(plan: Plan) -> list[int]:
    return [torch.cuda.max_memory_allocated(gpu.index) for gpu in plan.gpus if gpu.index >= 0]


_TYPICAL_LENGTH = 2048  # spare memory is spent as if on further sequences of this length
_FEWEST_SCORED = 8  # tokens in a step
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
    passes: PassLimits
    graph_room: dict[GpuAllocation, int]  # for the GPUs of all ranks

    @property
    def rows(self) -> int:
        """The largest decode batch."""
        return min(self.passes.decode_rows, self.size.states or MAX_SEQUENCES)


class Budgeter:
    def __init__(self, runner: ModelRunner, contexts: int) -> None:
        """The cache is to hold `contexts` sequences of the served context, if memory allows."""
        self._runner, self._contexts, self._plan = runner, contexts, runner.ranks.plan
        self._devices = [each for rank in runner.ranks.collective_rpc(_devices, runner.kv_cache) for each in rank]
        self._gpus = [device for device in self._devices if device.gpu]
        self._allocations = [device.gpu for device in self._gpus if device.gpu]
        self._rows = MAX_SEQUENCES if contexts > 1 else 1
        self._most_sequences = 2 * self._rows * runner.ranks.depth  # each that runs, and one in the prefix cache
        self._has_states = any(device.cost.state for device in self._devices)
        self._chunk = max(min(IDLE_PREFILL_CHUNK, self._plan.context // 2 // runner.ranks.depth), 2)
        self.served_context = self._host_context()

    def divide(self, context: int, chunks: bool, reads_heads: bool, gathers: bool, memo: Memo) -> Budget:
        """`context` is the longest sequence in a batch. With `reads_heads`, some prompts are read in one step.

        Unless attention `gathers` its keys, padding takes no more than a mask, and in the ragged backend nothing.
        """
        rows, tokens, head_tokens = self._rows, self._chunk, context
        width = _TYPICAL_LENGTH if gathers else context if self._runner.is_ragged else MASKED_KEYS // MAX_SEQUENCES
        width = min(context, width)
        passes = PassLimits(rows, context, rows, max(rows * width, context))
        most_further = SPARE_STATES + max(self._contexts * -(-context // _TYPICAL_LENGTH), self._most_sequences)
        spare, for_steps = self._left_by(self._size(context, 0)), np.zeros(0)
        if self._gpus:
            plenty = self._left_by(self._size(context, most_further)) / 2
            profiler = StepProfiler(self._runner, self._left_by(self._runner.kv_cache.size), plenty, memo)
            tokens, passes, for_steps = profiler.limits_within(spare, tokens, passes, chunks, width)
        if self._gpus and reads_heads:
            for_heads, head_tokens = self._room_for_heads(spare)
            for_steps = np.maximum(for_steps, for_heads)
        limits = StepLimits(context, tokens, head_tokens, max(passes.decode_rows, _FEWEST_SCORED), chunks)
        for_graphs = np.clip(
            (spare - for_steps) / 4, 0, [bool(gpu.graphs) * _MOST_FOR_GRAPHS for gpu in self._allocations]
        )
        for_cache = _USABLE * np.maximum(spare - for_steps - for_graphs, 0)

        def fits(further: int) -> bool:
            size = self._size(context, further)
            return self._fits_hosts(size) and bool((spare - self._left_by(size) <= for_cache).all())

        graph_room = {gpu: gpu.graphs + int(more) for gpu, more in zip(self._allocations, for_graphs, strict=True)}
        return Budget(self._size(context, _last_true(fits, most_further)), limits, passes, graph_room)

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
        planned, in_flight = self._plan.batch, self._chunk * self._runner.ranks.depth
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
        longest = self._plan.max_context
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

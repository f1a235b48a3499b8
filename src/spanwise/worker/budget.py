"""Measures what forward passes take, and divides the plan's spare memory between those, the KV cache and the graphs."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spanwise.config import SamplingParams
from spanwise.engine.batch import MAX_SEQUENCES, PAGE_SIZE, CacheLocation, CacheSize, StepLimits, Window, pages_for
from spanwise.engine.block_manager import window_pages
from spanwise.engine.scheduler import IDLE_PREFILL_CHUNK
from spanwise.findings import Finding, refusal
from spanwise.hardware.host import memory_for_caches
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.planning.tracing.footprint import SPARE_STATES
from spanwise.runtime.recording import ORDINARY_TOKEN
from spanwise.utils.memo import Memo
from spanwise.utils.units import MiB
from spanwise.worker.backends.padded import PassLimits
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import CacheCost, KVCache
from spanwise.worker.long_context import length_limit
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.rank_group import RankGroup, rpc
from spanwise.worker.sampler import SamplingState, sample
from spanwise.worker.step_graphs import MASKED_KEYS

Bytes = np.ndarray  # for each GPU of each rank, in their order
_GROWTH = 8
_SHORT_ROW = 8  # tokens
_ROWS_BESIDE_A_CHUNK = 16
_LEAST_CHUNK = 32  # tokens, with which a context is still worth serving
_SHORT_CONTEXT = 256
_UNDER_THE_LINE = 0.95  # of the step towards a size that was found to be too large


@dataclass(frozen=True)
class StepProfiler:
    """Measures steps' peak memory. It grows about linearly, so only steps that should fit are run."""

    runner: ModelRunner
    room: Bytes  # no step is tried that might take more
    plenty: Bytes  # nor one that is sure to take less than this: half of what the largest KV cache leaves
    gathers: bool  # prefill copies keys out of their pages
    memo: Memo
    _measured: dict[tuple[object, ...], Bytes] = field(default_factory=dict)

    def longest_context(self, most: int, spare_at: Callable[[int], Bytes]) -> int:
        """Up to `most`, the longest at whose end a short chunk takes no more than the KV cache leaves. 0 for none."""

        def measure(length: int) -> Bytes:
            return self._peak(1, min(_LEAST_CHUNK, length // 2), length, sampled=False)

        sizes = range(min(_SHORT_CONTEXT, most), most + 1)
        return self._within(measure, sizes, spare_at)[0] if (measure(sizes[0]) <= spare_at(sizes[0])).all() else 0

    def limits_within(
        self, spare: Bytes, planned: Bytes, tokens: int, most: PassLimits, chunks: bool, width: int
    ) -> tuple[int, PassLimits, Bytes]:
        """Prefill tokens and limits up to the given ones, whose passes take about half of `spare`, and what they take.

        A chunk may always take what is `planned` for steps, less the room for a few short rows.
        A prefill takes no more than one long chunk and several short rows together. `width` is that of a decode.
        """
        context = most.prefill_keys
        long_row = long_chunk = self._peak(1, 1, context)
        if chunks:
            sizes = range(2, min(tokens, context // 2) + 1)
            measure = partial(self._chunk_peak, context)
            least = measure(sizes[0])  # first, so that the kernels' proofs aren't taken for a short row's memory
            granted = np.maximum(planned - _ROWS_BESIDE_A_CHUNK * self._peak(1, 2, _SHORT_ROW), 3 * planned / 4)
            budget = np.maximum(_share_of(spare, 1 / 3, least), granted)
            tokens, long_chunk = self._within(measure, sizes, lambda size: budget, power=2)  # a first chunk's scores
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
        budget = _share_of(spare, share, measure(sizes[0]))
        return self._within(measure, sizes, lambda size: budget)

    def _within(
        self, measure: Callable[[int], Bytes], sizes: range, budget_at: Callable[[int], Bytes], power: int = 1
    ) -> tuple[int, Bytes]:
        """About the largest of `sizes` that keeps within its budget, as the smallest does, and its bytes.

        Those grow at most with this `power` of the size.
        """
        size, peak, target = sizes[0], measure(sizes[0]), sizes[-1]
        while size < target:
            if ((bound := peak * (target / size) ** power) <= np.minimum(self.plenty, budget_at(target))).all():
                return target, bound
            larger = min(int(size * min(_GROWTH, *self.room / np.maximum(peak, 1))), target)
            if larger <= size:
                break
            try:
                more = measure(larger)
            except torch.cuda.OutOfMemoryError:  # the peak jumps where attention begins to be cut into parts
                target = (size + larger) // 2
                continue
            left, excess = budget_at(size) - peak, more - budget_at(larger)
            if (over := excess > 0).any():
                target = size + int(_UNDER_THE_LINE * min(left[over] / (left + excess)[over]) * (larger - size))
            else:
                size, peak = larger, more
        return size, peak

    def _chunk_peak(self, context: int, tokens: int) -> Bytes:
        """Of a prompt's last chunk, or of its first, whose keys don't come from pages and so miss the paged kernel."""
        lengths = (context, tokens) if self.runner.kv_cache.paged_attention else (context,)
        return np.max([self._peak(1, tokens, length, sampled=False) for length in lengths], axis=0)

    def _peak(self, rows: int, count: int, length: int, sampled: bool = True) -> Bytes:
        """What a step that is padded to `length` takes beside the weights and the cache."""

        def key() -> tuple[object, ...]:
            attention = self.runner.kv_cache.paged_attention
            return "peak", rows, count, length, sampled, attention and tuple(sorted(attention.in_use))

        if key() not in self._measured:
            if (peak := self.memo.under(*key()).recall()) is None:
                peak = self._measure(rows, count, length, sampled).tolist()
                self.memo.under(*key()).keep(peak)  # for the kernels in use now: one may just have failed its proof
            self._measured[key()] = np.array(peak)
        return self._measured[key()]

    def _measure(self, rows: int, count: int, length: int, sampled: bool) -> Bytes:
        """The step uses only one page. Its earlier tokens are padding, except where attention might skip that."""
        runner, has_past = self.runner, length > count
        length -= has_past * (1 - length % 2)  # SDPA copies a mask whose rows aren't aligned
        start = has_past * (max(length - count - 1, 1) if self.gathers and runner.is_ragged and count > 1 else 1)
        tables = dict.fromkeys(runner.kv_cache.size.pages, [0] * pages_for(start + count))
        row = CacheLocation(start, tables, state_to=0)
        before = runner.ranks.collective_rpc(_restart_peaks)
        metadata = AttentionMetadata((row,) * rows, count, extra_padding=length - count - start)
        shift = tuple(each - start + has_past for each in runner.convention.text_shift)  # to the first positions
        logits = runner.forward([[ORDINARY_TOKEN] * count] * rows, metadata, [shift] * rows)
        if sampled:
            _sample_at_most_cost(logits, length)
        return np.concatenate(runner.ranks.collective_rpc(_peaks)) - np.concatenate(before)


def _share_of(spare: Bytes, share: float, least: Bytes) -> Bytes:
    return least + share * np.maximum(spare - least, 0)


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
_LARGEST_PICTURE = 4  # times the planned one, if memory is spare
_TOKENS_FOR_A_STATE = 256


def largest_chunk(context: int, stages: int) -> int:
    """The most tokens of prefill in a step."""
    return max(min(IDLE_PREFILL_CHUNK, context // 2 // stages), 2)


def spare_states(context: int) -> int:
    """The state slots that a hybrid's plan has beyond its batch. A short context gets fewer."""
    return min(max(context // _TOKENS_FOR_A_STATE, 2), SPARE_STATES)


@dataclass(frozen=True)
class CacheSizes:
    """The pages and state slots that a workload takes. A plan is made for those that the worker then allocates."""

    windows: frozenset[Window]
    has_states: bool
    batch: int  # sequences of the full context
    in_flight: int  # the most tokens of one of those that are being read at once
    contexts: int = 1  # the pages of more full contexts are of no use
    most_sequences: int = SPARE_STATES  # nor the states and windows of more further sequences

    @classmethod
    def of(cls, costs: Iterable[CacheCost], batch: int, in_flight: int) -> "CacheSizes":
        costs = list(costs)
        windows = frozenset(window for cost in costs for window in cost.page)
        return cls(windows, any(cost.state for cost in costs), batch, in_flight)

    def size(self, context: int, further: int) -> CacheSize:
        """For the batch's sequences of `context` tokens, and `further` typical ones.

        Short sequences can share the batch's pages but each needs a state, so a hybrid's first few get only that.
        """
        batch, typical = self.batch, pages_for(min(context, _TYPICAL_LENGTH))
        most_states = max(self.most_sequences, SPARE_STATES)  # a single chat's drafts can use them all
        states = batch + min(further, most_states) if self.has_states else 0
        further = max(further - SPARE_STATES * self.has_states, 0)
        full = min(batch * pages_for(context) + further * typical, max(self.contexts, batch) * pages_for(context))

        def windowed(window: int) -> int:
            others = min(further, self.most_sequences) * min(window_pages(window, 0), typical)
            return min(batch * window_pages(window, self.in_flight) + others, full)

        return CacheSize({window: windowed(window) if window else full for window in self.windows}, states)

    def planned(self, context: int) -> CacheSize:
        return self.size(context, spare_states(context) * self.has_states)


def fit_whole_prompts(ranks: RankGroup, context: int, cause: str) -> tuple[int, Finding | None]:
    """The served context of a model that turns out to read its prompts in one piece, with a warning if it is lower."""
    longest = ranks.whole_prompts.longest_context(context, cause) if ranks.whole_prompts else context
    return longest, _shortened(longest, context, cause)


def _shortened(context: int, planned: int, cause: str) -> Finding | None:
    message = f"the context is {context:,} tokens instead of {planned:,}: {cause}, which takes more than was planned."
    fix = "more GPUs with --gpus, or --quantize 4bit, leave room for more"
    return Finding("context-overflow", message, fix, "warning") if context < planned else None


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
    warning: Finding | None = None  # that the served context is shorter than the plan's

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
        stages, plan = runner.ranks.depth, self._plan
        self._chunk = max(largest_chunk(plan.context, stages), plan.streamed_chunk or 0)
        in_flight = max(self._chunk * stages, plan.picture_tokens or 0)
        sizes = CacheSizes.of((device.cost for device in self._devices), plan.batch, in_flight)
        # Each sequence that runs, and one in the prefix cache.
        self._sizes = replace(sizes, contexts=contexts, most_sequences=2 * self._rows * stages)
        self.served_context = self._host_context()
        self._warning: Finding | None = None

    def fit_context(self, chunks: bool, gathers: bool, memo: Memo) -> None:
        """Shorten the served context if the model runs in a way that takes more than its plan foresaw."""
        runner, planned = self._runner, self.served_context
        if not chunks:
            cause = "this model reads a prompt in one piece"
            self.served_context, self._warning = fit_whole_prompts(runner.ranks, planned, cause)
        elif self._gpus and self._plan.prefill_chunk and (gathers or not runner.is_ragged):
            most = min(planned, length_limit(runner.language_model.config) or planned)
            profiler = self._profiler(most, gathers, memo)
            longest = profiler.longest_context(most, lambda context: self._left_by(self._sizes.size(context, 0)))
            cause = "attention runs without the paged kernel" if gathers else "this model makes its own attention masks"
            if not longest:
                raise refusal("out-of-memory", f"{cause}, and there is no room for that.", "allow it more memory")
            if longest < most:
                self.served_context, self._warning = longest, _shortened(longest, planned, cause)

    def divide(
        self, context: int, chunks: bool, has_atomic_spans: bool, gathers: bool, prefill_gathers: bool, memo: Memo
    ) -> Budget:
        """`context` is the longest sequence in a batch. With `has_atomic_spans`, some tokens must share a step.

        Unless decode `gathers` its keys, padding takes no more than a mask, and in the ragged backend nothing.
        """
        rows, tokens, atomic_tokens = self._rows, self._chunk, context
        width = _TYPICAL_LENGTH if gathers else context if self._runner.is_ragged else MASKED_KEYS // MAX_SEQUENCES
        width = min(context, width)
        passes = PassLimits(rows, context, rows, max(rows * width, context))
        planned = self._planned_activations()[1] * bool(self._plan.prefill_chunk and chunks)
        spare, for_steps = self._left_by(self._sizes.size(context, self._granted_states(context, planned))), np.zeros(0)
        if self._gpus:
            profiler, planned = self._profiler(context, prefill_gathers, memo), np.minimum(planned, spare)
            tokens, passes, for_steps = profiler.limits_within(spare, planned, tokens, passes, chunks, width)
        if self._gpus and has_atomic_spans:
            for_spans, atomic_tokens = self._room_for_atomic_spans(spare, chunks)
            for_steps = np.maximum(for_steps, for_spans)
        limits = StepLimits(context, tokens, atomic_tokens, max(passes.decode_rows, _FEWEST_SCORED), chunks)
        limits = replace(limits, streams_from=max((gpu.streams_from for gpu in self._allocations), default=0))
        for_graphs = np.clip(
            (spare - for_steps) / 4, 0, [bool(gpu.graphs) * _MOST_FOR_GRAPHS for gpu in self._allocations]
        )
        for_cache = _USABLE * np.maximum(spare - for_steps - for_graphs, 0)

        def fits(further: int) -> bool:
            size = self._sizes.size(context, further)
            return self._fits_hosts(size) and bool((spare - self._left_by(size) <= for_cache).all())

        graph_room = {gpu: gpu.graphs + int(more) for gpu, more in zip(self._allocations, for_graphs, strict=True)}
        size = self._sizes.size(context, _last_true(fits, self._most_further(context)))
        return Budget(size, limits, passes, graph_room, self._warning)

    def _profiler(self, context: int, gathers: bool, memo: Memo) -> StepProfiler:
        plenty = self._left_by(self._sizes.size(context, self._most_further(context))) / 2
        return StepProfiler(self._runner, self._left_by(self._runner.kv_cache.size), plenty, gathers, memo)

    def _most_further(self, context: int) -> int:
        return SPARE_STATES + max(self._contexts * -(-context // _TYPICAL_LENGTH), self._sizes.most_sequences)

    def _granted_states(self, context: int, for_steps: Bytes) -> int:
        """The spare states that the plan has counted. They come before any larger step."""
        most = spare_states(context) if self._plan.prefill_chunk and self._sizes.has_states else 0
        return _last_true(
            lambda count: bool((self._left_by(self._sizes.size(context, count)) >= for_steps).all()), most
        )

    def _planned_activations(self) -> Bytes:
        """Without the graphs: a line for the planned context, and one for the longest."""
        sizes = [(gpu.activations, gpu.longest_activations or gpu.activations) for gpu in self._allocations]
        return np.reshape(sizes, (-1, 2)).T - [gpu.graphs for gpu in self._allocations]

    def _room_for_atomic_spans(self, spare: Bytes, chunks: bool) -> tuple[Bytes, int]:
        """The bytes and the tokens: those that were planned, and as many more as half the spare memory gives."""
        least, most = min(self._plan.context, self.served_context), self.served_context
        planned, longest = self._planned_activations()
        if not chunks and (whole := self._runner.ranks.whole_prompts):
            planned, longest = np.array([whole.activations(least), whole.activations(most)])
        elif picture := self._plan.picture_tokens:
            least, most = min(picture, most), min(_LARGEST_PICTURE * picture, most)
            planned, longest = longest, longest * most / least
        growth = np.maximum(longest - planned, 0)
        part = max(min([1, *(spare / 2 - planned)[growth > 0] / growth[growth > 0]]), 0)
        return planned + part * growth, least + int(part * (most - least))

    def _left_by(self, size: CacheSize) -> Bytes:
        return np.array([gpu.room - gpu.cost.of(size) for gpu in self._gpus])

    def _fits_hosts(self, size: CacheSize) -> bool:
        return all(host.cost.of(size) <= host.room for host in self._devices if not host.gpu)

    def _host_context(self) -> int:
        """The plan's longest context, as far as the host's memory holds it."""
        longest = self._plan.max_context
        pages = _last_true(lambda pages: self._fits_hosts(self._sizes.size(pages * PAGE_SIZE, 0)), pages_for(longest))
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
    return [*gpus, _Device(memory_for_caches() // 2, costs[-1])]

"""Measures the GPU memory that steps take, and finds the largest of each shape that fits a budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from spanwise.config import SamplingParams
from spanwise.worker.rank_group import rpc
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.sampler import SamplingState, sample
from spanwise.engine.batch import AttentionMetadata, RowMetadata, pages_for
from spanwise.engine.scheduling.policy import StepLimits
from spanwise.planning.plan import Plan
from spanwise.runtime.recording import ORDINARY_TOKEN
from spanwise.utils.memo import Memo

Bytes = np.ndarray  # for each GPU of each rank, in their order
_GROWTH = 8
_SHORT_ROW = 8  # tokens


@dataclass(frozen=True)
class StepProfiler:
    """A step that is twice as large takes at most twice as much. That is known of a step before it is tried."""

    runner: ModelRunner
    room: Bytes  # no step is tried that might take more
    plenty: Bytes  # and none has to be that is sure to take less
    memo: Memo

    def limits_within(self, spare: Bytes, most: StepLimits, context: int, typical: int) -> tuple[StepLimits, Bytes]:
        """Limits up to `most` whose steps take about half of `spare`, and what they take.

        A prefill step takes no more than one long chunk and several short rows together.
        """
        long_row = self._peak(1, 1, context)
        tokens, long_chunk = most.prefill_tokens, long_row
        if most.chunks:
            sizes = range(2, min(most.prefill_tokens, context // 2) + 1)
            tokens, long_chunk = self._largest(
                lambda size: self._peak(1, size, context, sampled=False), sizes, spare, 1 / 3
            )
        sizes = range(1, most.decode_rows + 1)
        prefill_rows, short_rows = self._largest(
            lambda size: self._peak(size, 1 + most.chunks, _SHORT_ROW), sizes, spare - long_chunk, 1 / 4
        )
        rows, decode = self._largest(lambda size: self._peak(size, 1, typical), sizes, spare, 1 / 2)
        limits = replace(
            most, prefill_tokens=tokens, prefill_rows=prefill_rows, decode_rows=rows, decode_keys=rows * typical
        )
        return limits, np.max([long_row, long_chunk + short_rows, decode], axis=0)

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
        row = RowMetadata(1, dict.fromkeys(runner.kv_cache.size.pages, [0] * pages_for(1 + count)))
        before = runner.executor.collective_rpc(_restart_peaks)
        metadata = AttentionMetadata((row,) * rows, count, extra_padding=length - count - 1)
        logits = runner.forward([[ORDINARY_TOKEN] * count] * rows, metadata)
        if sampled:
            _sample_at_most_cost(logits, length)
        return np.concatenate(runner.executor.collective_rpc(_peaks)) - np.concatenate(before)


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

"""Measures the GPU memory that steps take, and finds the largest of each shape that fits a budget."""

from collections.abc import Callable

import numpy as np
import torch

from spanwise.config import SamplingParams
from spanwise.engine.runners.model_runner import ModelRunner
from spanwise.engine.runners.trial import LONG
from spanwise.engine.sampler import SamplingState, sample
from spanwise.engine.scheduling.metadata import AttentionMetadata, RowMetadata, pages_for
from spanwise.planning.plan import Plan

Bytes = np.ndarray  # for each GPU of each rank, in their order
_GROWTH = 8


def step_peak(runner: ModelRunner, rows: int, count: int, length: int, sampled: bool = True) -> Bytes:
    """What a step that is padded to `length` takes beside the weights and the cache. It uses only the first page."""
    row = RowMetadata(1, dict.fromkeys(runner.kv_cache.size.pages, [0] * pages_for(1 + count)))
    before = runner.executor.collective_rpc(_restart_peaks)
    logits = runner.forward([LONG[:1] * count] * rows, AttentionMetadata((row,) * rows, count, length - count - 1))
    if sampled:
        costliest = SamplingParams(
            top_p=0.5, top_k=logits.shape[1] - 1, min_p=0.5, repetition_penalty=2, seed=0, logprobs=20
        )
        sample(logits, [SamplingState(costliest, None, range(length))] * rows)
    return np.concatenate(runner.executor.collective_rpc(_peaks)) - np.concatenate(before)


def largest_fitting(
    measure: Callable[[int], Bytes], sizes: range, spare: Bytes, share: float, room: Bytes, plenty: Bytes
) -> tuple[int, Bytes]:
    """The largest of `sizes` that takes at most `share` of the `spare` bytes that the smallest leaves, and its bytes.

    A step that is twice as large takes at most twice as much. So no step that is tried takes more than `room`, and none
    has to be tried if the largest is sure to fit in `plenty`.
    """
    size, peak, target = sizes[0], measure(sizes[0]), sizes[-1]
    budget = peak + share * np.maximum(spare - peak, 0)
    while size < target:
        if (peak * target / size <= plenty).all():
            return target, peak * target / size
        larger = min(int(size * min(_GROWTH, *room / np.maximum(peak, 1))), target)
        if larger <= size:
            break
        more = measure(larger)
        if (more > budget).any():  # a peak is convex in the size, so it lies below the line between two others
            part = min((budget - peak)[more > budget] / (more - peak)[more > budget])
            return size + int(part * (larger - size)), peak + part * np.maximum(more - peak, 0)
        size, peak = larger, more
    return size, peak


def _restart_peaks(plan: Plan) -> list[int]:
    for gpu in plan.gpus:
        if gpu.index >= 0:
            torch.cuda.reset_peak_memory_stats(gpu.index)
    return _peaks(plan)


def _peaks(plan: Plan) -> list[int]:
    return [torch.cuda.max_memory_allocated(gpu.index) for gpu in plan.gpus if gpu.index >= 0]

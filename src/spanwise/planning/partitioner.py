"""Assigns blocks to GPUs, by giving `partition` the cost of each range of blocks."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from spanwise.hardware.gpus import Gpu
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.partition import Cost, fastest_partition, partition
from spanwise.planning.speed import SpeedModel
from spanwise.planning.tracing.footprint import GpuUsage

FULLEST = 0.9  # of a fast GPU, where others have room. The rest is for more graphs, larger steps and more sequences


class Partitioner:
    def __init__(
        self,
        needs: MemoryNeeds,
        gpus: Sequence[Gpu],
        capacity: Sequence[int],
        context: int,
        weights: Sequence[int],
        streamed_chunk: int = 0,
    ) -> None:
        """`weights` has the bytes of each block to assign, from the first on, and `capacity` those of each GPU."""
        self._weights, self._streamed_chunk, count = weights, streamed_chunk, len(weights)
        self._needs, self._gpus, self._capacity, self._context = needs, gpus, capacity, context
        stack = needs.split_points.stack if needs.split_points else ()
        # The stack that a pipeline cuts comes last, so that any others are in its first stage.
        self._order = [*(block for block in range(count) if block not in stack), *stack]
        self._stack_start = count - len(stack)
        self._cuts = {self._stack_start + cut for cut in needs.split_points.cuts} if needs.split_points else set()
        kinds = [(index == 0, gpu.capability) for index, gpu in enumerate(gpus)]
        self._alike = [kinds.index(kind) for kind in kinds]  # the first GPU on which blocks take the same memory
        self._usage = cache(self._usage_from)

    def blocks_by_gpu(self, by_speed: bool = False) -> list[list[int]]:
        """Balance memory. Or fill the fast GPUs first, as far as leaves them room, or as the balanced split does."""
        count, capacity = len(self._order), self._capacity
        runs = partition(count, capacity, self._memory)
        even = max(self._memory(gpu, run.start, run.stop) / max(capacity[gpu], 1) for gpu, run in enumerate(runs))
        if by_speed and even <= 1:
            overlap = self._needs.split_points is not None
            runs = fastest_partition(count, capacity, self._memory, self._time(), max(FULLEST, even), overlap) or runs
        return [self._order[run.start : run.stop] for run in runs]

    def _memory(self, gpu: int, start: int, stop: int) -> float:
        """The bytes that a GPU needs for a range of blocks. Infinite if a pipeline can't be cut before it."""
        if gpu and self._gpus[gpu].stage != self._gpus[gpu - 1].stage and start not in self._cuts:
            return math.inf
        return self._usage(self._alike[gpu], start)[stop - start]

    def _time(self) -> Cost:
        """In whole picoseconds, so that equally fast GPUs tie. Those of one stage take turns, so each gets less."""
        model, stages = SpeedModel(self._needs, self._gpus, self._context), [gpu.stage for gpu in self._gpus]
        heads, before = [], []
        for gpu in self._gpus:
            scale = 1e12 * (stages.count(gpu.stage) if self._needs.split_points else 1)
            head, blocks = model.costs_on(gpu)
            heads.append(round(scale * head))
            before.append([0, *accumulate(round(scale * blocks[block]) for block in self._order)])
        return lambda gpu, start, stop: before[gpu][stop] - before[gpu][start] + (heads[0] if gpu == 0 else 0)

    def _usage_from(self, gpu: int, start: int) -> list[int]:
        """For each number of blocks from `start`, the bytes that the GPU needs."""
        needs = self._needs
        footprint = needs.profiler.footprint(self._context, self._gpus[gpu].capability)
        usage = GpuUsage(footprint.with_chunk(self._streamed_chunk), is_main=gpu == 0)
        held = needs.weights.non_block if gpu == 0 else 0
        sizes = [held + usage.cache + needs.peak(usage, self._context)]
        for block in self._order[start:]:
            held += self._weights[block]
            usage.add(block)
            sizes.append(held + usage.cache + needs.peak(usage, self._context))
        return sizes

"""Decides whether offloaded experts are streamed to their GPUs for long prompts, and how long a chunk then is.

The buffer and the longer chunk take memory, so that more experts are offloaded, and decoding is a little slower.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from spanwise.planning.blocks import place_of
from spanwise.planning.host import host_room
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.plan import Place, Streaming
from spanwise.planning.sizing import Placement
from spanwise.planning.speed import SpeedModel

_CHUNKS = 1024, 2048, 4096  # tokens


def with_streamed_experts(problem: PlacementProblem, layout: Layout, context: int) -> Placement:
    """The fastest of this placement, and of those like it that stream."""
    needs, options = problem.needs, problem.options
    has_offloaded = any(place_of(name, layout.device_map) == "cpu" for name in needs.streamable)
    if not (has_offloaded and problem.gpus and layout.fits) or options.enforce_eager or options.pools:
        return problem, layout
    others = [each for each in _streaming(problem, layout, context) if _is_possible(*each)]
    return min([(problem, layout), *others], key=partial(_cost, context)) if others else (problem, layout)


def _streaming(problem: PlacementProblem, layout: Layout, context: int) -> Iterator[Placement]:
    speed = SpeedModel(problem.needs, problem.gpus, context)
    thresholds = {gpu.index: speed.least_to_stream(gpu) for gpu in problem.gpus if not gpu.unified}
    usual = problem.needs.profiler.footprint(context, problem.gpus[0].capability).chunk
    for chunk in sorted({usual, *(max(min(each, context // 2), usual) for each in _CHUNKS if usual)}):
        longest = chunk or context * problem.options.batch
        least: dict[Place, int] = {gpu: tokens for gpu, tokens in thresholds.items() if tokens and tokens <= longest}
        if least:
            other, is_free = replace(problem, streaming=Streaming(least, chunk)), problem.options.device_map is None
            yield other, other.lay_out(context, offload=True) if is_free else other.measure(layout.device_map, context)


def _is_possible(problem: PlacementProblem, layout: Layout) -> bool:
    streams = any(gpu.expert_buffer for gpu in layout.allocations)
    return streams and layout.fits and layout.cpu_weights + layout.host_embedding <= host_room(problem.options)


def _cost(context: int, placement: Placement) -> float:
    problem, layout = placement
    return SpeedModel(problem.needs, problem.gpus, context, problem.streaming).cost(layout.device_map)

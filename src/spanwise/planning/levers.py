"""The changes that may make a model fit, and what each costs its user."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spanwise.config import NO_SPECULATION
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import allowed, available, roomiest_first
from spanwise.planning.layout import PlacementProblem
from spanwise.planning.precision import overflows_float16
from spanwise.planning.sizing import Sizer

SHORTEST_CONTEXT = 128
_USEFUL_CONTEXT = 1024
LONG_CONTEXT = 8192  # from here on, contexts between the powers of two are offered too
_PIXELS = (2**21, 2**20, 2**19, 2**18)  # down to 512 by 512
_MAX_NEW_GPUS = 16

# Costs have no unit: they only rank. Speed and precision come before work that can't be done, and money comes last.
FREE, _SLOWER, _HALF_PRECISION, _EMULATED, _SMALLER, _TEXT_ONLY = 1, 2, 2, 12, 3, 14
_QUANTIZED = {"8bit": 5, "4bit": 8}
_QUANTIZED_CACHE = 4
_OFFLOAD, _NEW_GPUS, _EACH_NEW_GPU = 10, 14, 6
ALL_ON_CPU = 20  # added to offloading, by the share of the weights


@dataclass(frozen=True, eq=False)
class Step:
    """One setting of a lever."""

    options: dict[str, Any]  # keywords of `spanwise.load`
    cost: float
    new_gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True, eq=False)
class Lever:
    option: str  # a remedy pulls at most one lever for each
    steps: tuple[Step, ...]  # the mildest first
    is_workload: bool = field(default=False, kw_only=True)  # it leaves the weights and the GPUs as they are


def levers(sizer: Sizer, problem: PlacementProblem, machine: Sequence[Gpu]) -> list[Lever]:
    found = [*_for_weights(sizer, problem, machine)]
    if problem.gpus:
        for_gpus = _for_ranks if problem.options.shard_count > 1 else _for_gpus
        found += [*for_gpus(problem, machine), *_for_workload(sizer, problem)]
    return [lever for lever in found if lever.steps]


def _for_weights(sizer: Sizer, problem: PlacementProblem, machine: Sequence[Gpu]) -> Iterator[Lever]:
    options, checkpoint = problem.options, sizer.checkpoint
    gpus = allowed(machine, options) if problem.gpus and options.gpus is None else problem.gpus
    now, is_old = sizer.dtype(options, gpus).value, any(gpu.capability < AMPERE for gpu in gpus)
    wants_float16 = checkpoint.dtype == "float16" or (is_old and not overflows_float16(checkpoint))
    half = "float16" if wants_float16 else "bfloat16"
    if now == "float32" or (is_old and now == "bfloat16" != half):  # emulated, its attention takes more
        yield Lever("dtype", (Step({"dtype": half}, _EMULATED if is_old and half == "bfloat16" else _HALF_PRECISION),))
    for name, cost in _QUANTIZED.items() if not sizer.is_quantized_already else ():
        if cost > _QUANTIZED.get(options.quantize or "", 0):
            yield Lever("quantize", (Step({"quantize": name}, cost),))
    has_ranks = problem.needs.split_points or options.shard_count > 1
    if problem.gpus and problem.needs.can_offload and not (options.offload or has_ranks):
        yield Lever("offload", (Step({"offload": True}, _OFFLOAD),))


def _for_gpus(problem: PlacementProblem, machine: Sequence[Gpu]) -> Iterator[Lever]:
    options, used = problem.options, list(problem.gpus)
    named = replace(options, gpus=[0])  # then a GPU that `max_memory` leaves out has no limit
    smallest = min(problem.needs.weights.blocks, default=0) // 16  # of a block, even in 4 bits

    def listed(gpus: Sequence[Gpu]) -> list[int]:
        """Their indices, the roomiest first, without those that are full."""
        main, *others = roomiest_first(gpus, named)
        return [main.index, *(gpu.index for gpu in others if gpus[-1].stage or available(gpu, named) > smallest)]

    if not problem.needs.split_points:
        if options.gpus is None and options.device_map is None:  # the plan has tried them all, and without old ones
            used = allowed(machine, options)
        spare = [gpu for gpu in machine if gpu not in used and gpu.has_kernels and available(gpu, named) > smallest]
        spare.sort(key=lambda gpu: -available(gpu, named))
        sets = (used + spare[:count] for count in range(len(spare) + 1))
        lists = [listed(gpus) for gpus in sets][options.chooses_gpus :]  # the plan has tried its own in any order
        yield Lever("gpus", tuple(Step({"gpus": each}, FREE) for each in lists if each != list(options.gpus or ())))
        modern = [gpu for gpu in used + spare if gpu.capability >= AMPERE]
        if modern and options.gpus is not None and any(gpu.capability < AMPERE for gpu in used):
            yield Lever("gpus", (Step({"gpus": listed(modern)}, FREE),))  # an old card can cost more than it holds
        used += spare
    largest, first = max(used, key=lambda gpu: (gpu.total, gpu.peaks)), max(gpu.index for gpu in machine) + 1
    like = replace(largest, free=largest.total, stage=used[-1].stage)
    steps = []
    for count in range(1, _MAX_NEW_GPUS + 1) if not largest.unified and largest.index >= 0 else ():
        new = tuple(replace(like, index=first + offset) for offset in range(count))
        is_chosen = options.chooses_gpus and options.memory_limit(first) != 0
        steps.append(Step({} if is_chosen else {"gpus": listed([*used, *new])}, _NEW_GPUS + _EACH_NEW_GPU * count, new))
    yield Lever("gpus", tuple(steps))


def _for_ranks(problem: PlacementProblem, machine: Sequence[Gpu]) -> Iterator[Lever]:
    """Other GPUs, more ranks, or a layer split, which replicates nothing and can offload."""
    options, count = problem.options, len(problem.gpus)
    usable = len(allowed(machine, replace(options, gpus=None)))
    others: dict[str, Any] = {"gpus": "all"} if usable > count and not options.chooses_gpus else {}
    more = ({"tensor_parallel": ranks} | others for ranks in range(count + 1, usable + 1))
    yield Lever("gpus", tuple(Step(each, FREE) for each in (others, *more) if each))
    split = {"tensor_parallel": 1} | others
    offloading = [Step(split | {"offload": True}, _OFFLOAD)] * problem.needs.can_offload
    yield Lever("gpus", (Step(split, _SLOWER), *offloading))


def _for_workload(sizer: Sizer, problem: PlacementProblem) -> Iterator[Lever]:
    options, needs = problem.options, problem.needs

    def lever(option: str, *steps: tuple[Any, float]) -> Lever:
        return Lever(option, tuple(Step({option: value}, cost) for value, cost in steps), is_workload=True)

    def halving(option: str, now: int, least: int = 1) -> Lever:
        halves = dict.fromkeys(max(now >> times, least) for times in range(1, now.bit_length()))
        return lever(option, *((each, _SMALLER + math.log2(now / each) / 2) for each in halves if each < now))

    now = min(sizer.context(options), sizer.checkpoint.context_limit or sys.maxsize)
    yield lever("context", *((each, _context_cost(each, now)) for each in _contexts_below(now)))
    is_chunked = not needs.not_chunked(sizer.context(options), problem.gpus[0].capability)
    if is_chunked and not options.kv_cache:
        yield lever("kv_cache", ("8bit", _QUANTIZED_CACHE))
    yield halving("batch", options.batch, sizer.checkpoint.least_batch)
    if images := sizer.images(options):
        if not is_chunked:  # or else they are read one at a time
            yield halving("images", images)
        yield lever("images", (0, _TEXT_ONLY))
        if tiles := sizer.checkpoint.max_tiles:
            yield halving("max_tiles", tiles)
        elif pixels := sizer.checkpoint.max_pixels:
            fewer = (each for each in _PIXELS if each < pixels)
            yield lever("max_pixels", *((each, _SMALLER + math.log2(pixels / each) / 2) for each in fewer))
    if options.attention == "eager":
        yield lever("attention", ("auto", FREE))
    if options.asks_to_speculate:
        yield lever("speculate", (NO_SPECULATION, _SLOWER))


def _contexts_below(now: int) -> list[int]:
    """The longest first: 98,304, 81,920, 65,536, 57,344 and so on."""
    powers = (SHORTEST_CONTEXT << shift for shift in range(now.bit_length()))
    lengths = (power + power * part // 4 for power in powers for part in range(4 if power >= LONG_CONTEXT else 1))
    return sorted((each for each in lengths if each < now), reverse=True)


def _context_cost(context: int, instead_of: int) -> float:
    return _SMALLER + math.log2(instead_of / context) + 3 * max(math.log2(_USEFUL_CONTEXT / context), 0)

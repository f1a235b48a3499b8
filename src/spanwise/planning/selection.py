"""Chooses the GPUs, their order and the split: the fastest that fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from spanwise.config import LoadOptions
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import are_alike, available, orders, pools, prefixes, roomiest
from spanwise.planning.host import host_room
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.partitioner import FULLEST
from spanwise.planning.sizing import Placement, Sizer
from spanwise.planning.speed import SpeedModel

_WORTHWHILE = 1.05  # the least gain in speed for which another GPU is taken, or an even split given up
USEFUL_CONTEXTS = 32_768, 16_384, 8_192  # with none requested, these are worth a slower split or slower GPUs
_SLOWER_FOR_ROOM = 2  # times at most, for GPUs that hold a longer context or a larger batch


def fitting(sizer: Sizer, options: LoadOptions, machine: Sequence[Gpu]) -> Placement | None:
    """Any placement that fits. It is found quickly, and if there is one, `fastest` finds one too."""
    on_host = host_room(options) if options.offload else 0
    hopeful = (pool for pool in pools(machine, options) if _may_hold(sizer, options, pool, on_host))
    placements = (_place(sizer, options, pool, options.offload) for pool in hopeful)
    fit = (placement for placement in placements if placement[1].fits)
    return min(fit, key=partial(_badness, sizer.context(options)), default=None) if on_host else next(fit, None)


def fastest(sizer: Sizer, options: LoadOptions, machine: Sequence[Gpu]) -> Placement:
    """The fastest placement on GPUs alone. If there is none, one with `offload`, or else the one that comes closest."""
    return _Selection(sizer, options).among(pools(machine, options))


def with_longest_context(problem: PlacementProblem, layout: Layout, context: int, limit: int) -> tuple[Layout, int]:
    """A split for the longest context up to `limit` that the GPUs hold, and that context. `layout` is for `context`.

    Beyond a useful length, the context is halved for as long as its split would be noticeably slower.
    """

    def split_for(length: int) -> Layout:
        longer = problem.lay_out(length, host_embedding=bool(layout.host_embedding))
        return problem.keeping(longer).measure(longer.device_map, context)

    target = longest = replace(problem, by_speed=False).longest_context(context, limit)
    if longest <= context:
        return layout, longest
    split, affordable = split_for(target), problem.by_speed and _WORTHWHILE * _cost((problem, layout), context)
    while affordable and target > USEFUL_CONTEXTS[0] and _cost((problem, split), context) > affordable:
        split = split_for(target := max(target // 2, USEFUL_CONTEXTS[0]))
    if target == longest:
        return split, longest
    return split, problem.keeping(split).longest_context(target, longest, split.device_map)


def is_noticeably_slower(placement: Placement, other: Placement, context: int) -> bool:
    return _cost(placement, context) > _WORTHWHILE * _cost(other, context)


class _Selection:
    def __init__(self, sizer: Sizer, options: LoadOptions) -> None:
        self._sizer, self._options, self._context = sizer, options, sizer.context(options)
        self._on = cache(self._fastest_on)

    def among(self, choices: Sequence[Sequence[Gpu]]) -> Placement:
        """GPUs that would change the dtype are taken only if the others are too small, whatever their speed."""
        sizer, options, best = self._sizer, self._options, None
        for pool in choices:
            changes_dtype = best and sizer.dtype(options, pool).value != sizer.dtype(options, best[0].gpus).value
            if best and changes_dtype and self._context_held(best) == self._wanted_contexts[0]:
                break
            found = [*filter(None, [best]), *self._fewest_from(pool)]
            if len(found) > 1:
                quickest = best if best and changes_dtype else min(found, key=self._cost)
                rivals = (each for each in found if self._cost(each) <= _SLOWER_FOR_ROOM * self._cost(quickest))
                found = sorted(rivals, key=lambda each: (-self._context_held(each), each is not quickest))
            best = found[0] if found else None
        if best:
            return best
        tried = [_place(sizer, options, pool, options.offload) for pool in choices]
        return min(tried, key=partial(_badness, self._context))

    def _fewest_from(self, pool: Sequence[Gpu]) -> Iterator[Placement]:
        """As few of the roomiest GPUs as hold the model, and as few of the fastest. Or one for each rank."""
        if not _may_hold(self._sizer, self._options, pool):
            return
        if self._options.shard_count > 1:
            problems = (self._sizer.problem(self._options, order) for order in orders(pool, self._options))
            placements = [(problem, problem.lay_out(self._context)) for problem in problems]
            yield from (placement for placement in placements if placement[1].fits)
            return
        rankings = [roomiest(pool, self._options)]
        if self._options.gpus is None and not are_alike(pool):
            rankings.append(self._fastest_first(rankings[0]))
        chains = [prefixes(ranking) if self._options.gpus is None else [pool] for ranking in rankings]
        yield from {id(each): each for each in map(self._first_of, chains) if each}.values()

    def _first_of(self, sets: Sequence[Sequence[Gpu]]) -> Placement | None:
        """An embedding in host memory saves a GPU, unless the others would still have no room to spare."""
        placements = filter(None, map(self._on, map(tuple, sets)))
        first = next(placements, None)
        is_cramped = first and first[1].host_embedding and first[1].fullness > FULLEST
        if first and is_cramped and (roomier := next(placements, None)):
            return roomier if self._cost(roomier) <= _SLOWER_FOR_ROOM * self._cost(first) else first
        return first

    def _fastest_on(self, gpus: Sequence[Gpu]) -> Placement | None:
        """The best order and split on these GPUs, if the model fits. The even one stands unless another is faster."""
        sizer, options = self._sizer, self._options
        if not _may_hold(sizer, options, gpus) or not (best := _place(sizer, options, gpus, offload=False))[1].fits:
            return None
        even, gpus = best[0], best[0].gpus
        is_pipeline = even.needs.split_points is not None
        # To `load`, "all" is transformers' "balanced", which programs use to leave room for more than was planned.
        if not is_pipeline and (are_alike(gpus) or (options.gpus == "all" and not even.needs.for_engine)):
            return best
        others = [gpus]
        if options.chooses_gpus and not is_pipeline:  # a slow main device holds weights that a token doesn't read
            ranked = self._fastest_first(gpus)
            others = [ranked, ranked[::-1], gpus]
        for order in dict.fromkeys(map(tuple, others)):
            problem = replace(sizer.problem(options, order), by_speed=True)
            layout = problem.lay_out(self._context)
            if layout.fits and (is_pipeline or _WORTHWHILE * self._cost((problem, layout)) < self._cost(best)):
                best = problem, layout
        return best

    def _fastest_first(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        speed = SpeedModel(self._sizer.needs(self._options, gpus), gpus, self._context)
        return sorted(gpus, key=lambda gpu: speed.cost({"": gpu.index}))

    def _cost(self, placement: Placement) -> float:
        return _cost(placement, self._context) * _WORTHWHILE ** len(placement[0].gpus)

    @property
    def _wanted_contexts(self) -> list[int]:
        """The longest first, down to the planned one."""
        limit = self._options.requested_context or self._sizer.checkpoint.context_limit or USEFUL_CONTEXTS[0]
        return [*(min(each, limit) for each in USEFUL_CONTEXTS if min(each, limit) > self._context), self._context]

    def _context_held(self, placement: Placement) -> int:
        even = replace(placement[0], by_speed=False)
        return next((each for each in self._wanted_contexts[:-1] if even.lay_out(each).fits), self._context)


def _cost(placement: Placement, context: int) -> float:
    problem, layout = placement
    return replace(problem, streaming=None).speed_model(layout, context).cost(layout.device_map)


def _badness(context: int, placement: Placement) -> tuple[float, ...]:
    """For placements that may not fit, or that may run in part on the CPU."""
    problem, layout = placement
    if not (layout.fits and layout.cpu_weights):
        return (layout.shortfall,)
    beyond_host = max(layout.cpu_weights + layout.host_embedding - host_room(problem.options), 0)
    return 0, beyond_host, _cost(placement, context)


def _may_hold(sizer: Sizer, options: LoadOptions, gpus: Sequence[Gpu], on_host: int = 0) -> bool:
    """Whether there is room for the weights, which takes no trace to tell."""
    return on_host + sum(available(gpu, options) for gpu in gpus) >= sizer.needs(options, gpus).least_weights


def _place(sizer: Sizer, options: LoadOptions, gpus: Sequence[Gpu], offload: bool) -> Placement:
    """The most even layout on these GPUs, whether it fits or not. One that has no room for anything is left out."""
    tried = []
    for order in orders(gpus, options):
        problem = sizer.problem(options, order)
        tried.append((problem, layout := problem.lay_out(sizer.context(options), offload)))
        if layout.fits and not layout.cpu_weights:
            break
    problem, layout = min(tried, key=lambda each: (each[1].shortfall, each[1].cpu_weights))
    return problem.without_full_gpus(layout) if options.chooses_gpus else (problem, layout)

"""The ways to use a machine's GPUs for one model, each with its speeds by the roofline. `spanwise tune` times them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import SpanwiseError
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import allowed, available, pools, roomiest
from spanwise.planning.host import host_room
from spanwise.planning.pipeline import limited, on_one_machine
from spanwise.planning.planner import sizer_for
from spanwise.planning.replicas import evenest_deal
from spanwise.planning.selection import USEFUL_CONTEXTS, fastest
from spanwise.planning.sizing import Placement
from spanwise.planning.tracing.engine_profiler import Engine

MANY_USERS = 16
SPLIT, STAGES, TENSOR_PARALLEL = "layer split", "stages", "tensor parallelism"


class Rates(NamedTuple):
    """In tokens a second, without speculation."""

    one_user: float  # decoding at the end of the context
    many_users: float  # all their answers together
    prefill: float  # of one prompt


@dataclass(frozen=True)
class Parallelism:
    """A layout of the whole machine: how each replica uses its GPUs, and which those are."""

    kind: str  # SPLIT, which on one GPU splits nothing, STAGES or TENSOR_PARALLEL
    size: int  # the GPUs of one replica. On the CPU, its processes
    groups: tuple[tuple[int, ...], ...]  # each replica's GPUs, which on the CPU are none
    rates: Rates | None = None  # None on the CPU, whose speed isn't known

    @property
    def stages(self) -> int:
        return self.size if self.kind == STAGES else 1

    @property
    def changes(self) -> dict[str, Any]:
        """With `stages`, what asks for it: keywords for `LoadOptions.updated`."""
        gpus = [index for group in self.groups for index in group]
        ranks = self.size if self.kind == TENSOR_PARALLEL else 1
        return {"tensor_parallel": ranks, "replicas": len(self.groups)} | ({"gpus": gpus} if gpus else {})

    @property
    def name(self) -> str:
        """Such as "2 replicas, tensor parallelism on GPU 0,1 and 2,3"."""
        places = " and ".join(",".join(map(str, group)) for group in self.groups)
        where = f"on GPU {places}" if self.groups[0] else "on the CPU"
        how = {STAGES: f"{self.size} stages", TENSOR_PARALLEL: f"{TENSOR_PARALLEL} over {self.size} ranks"}
        parts = [f"{len(self.groups)} replicas"] * (len(self.groups) > 1) + [how.get(self.kind, SPLIT)] * (
            self.size > 1
        )
        return f"{' with '.join(parts) or 'one process'} {where}"


def layouts(
    checkpoint: Checkpoint, machine: Sequence[Gpu], engine: Engine, users: int = MANY_USERS
) -> list[Parallelism]:
    """All that fit, with the default first. None changes the default's dtype, or holds less of a useful context.

    Empty if the default doesn't fit. The checkpoint's options apply, apart from the numbers of ranks and replicas.
    """
    options = replace(checkpoint.options, tensor_parallel=None, replicas=None)
    search = _Search(checkpoint.with_options(options), machine, engine, users)
    return list(dict.fromkeys(search.on_gpus() if search.gpus else search.on_cpu()))


class _Search:
    def __init__(self, checkpoint: Checkpoint, machine: Sequence[Gpu], engine: Engine, users: int) -> None:
        self._sizer, self._options, self._users = sizer_for(checkpoint, engine), checkpoint.options, users
        self._context = self._sizer.context(self._options)
        self.gpus = [] if self._options.device_map == "cpu" else allowed(machine, self._options)
        self._place = cache(self._placement)

    def on_gpus(self) -> Iterator[Parallelism]:
        default = fastest(self._sizer, self._options, self.gpus)
        if not default[1].fits:
            return
        own, limit = tuple(default[0].gpus), self._sizer.checkpoint.context_limit or USEFUL_CONTEXTS[0]
        yield self._layout(SPLIT, [own], [default])
        if default[1].cpu_weights or self._options.device_map is not None:
            return
        wanted = () if self._options.requested_context else (min(each, limit) for each in USEFUL_CONTEXTS)
        useful = next((each for each in wanted if each > self._context and _holds(default, each)), self._context)
        dtype, has_split = self._sizer.dtype(self._options, own).value, set[int]()
        for kind, groups in self._deals():
            if kind == SPLIT and (len(groups) in has_split or (len(groups) == 1 and len(groups[0]) >= len(own))):
                continue  # a split over more GPUs than it needs is no faster
            if any(self._sizer.dtype(self._options, group).value != dtype for group in groups):
                continue
            placements = [each for group in groups if (each := self._place(kind, group)) and _holds(each, useful)]
            if len(placements) == len(groups):
                has_split |= {len(groups)} if kind == SPLIT else set()
                yield self._layout(kind, groups, placements)

    def on_cpu(self) -> Iterator[Parallelism]:
        """For 2, 4, 8... processes, each with a core at least."""
        sizer, room = self._sizer, host_room(self._options)
        if (weights := sizer.on_cpu(self._options)[1].cpu_weights) > room:
            return
        yield Parallelism(SPLIT, 1, ((),))
        for count in (2**power for power in range(1, torch.get_num_threads().bit_length())):
            with suppress(SpanwiseError):
                if sizer.on_cpu(replace(self._options, tensor_parallel=count))[1].cpu_weights <= room:
                    yield Parallelism(TENSOR_PARALLEL, count, ((),))
            if count * weights <= room:
                yield Parallelism(SPLIT, 1, ((),) * count)

    def _deals(self) -> Iterator[tuple[str, list[tuple[Gpu, ...]]]]:
        """For each size, one replica on the fastest GPUs or the roomiest, and as many replicas as there can be."""
        options = replace(self._options, gpus=None)
        for size in range(1, len(self.gpus) + 1):
            deals: list[tuple[tuple[Gpu, ...], ...]] = []
            for pool in (each for each in pools(self.gpus, options) if len(each) >= size):
                ranked = sorted(pool, key=lambda gpu: (-gpu.peaks.bandwidth, -available(gpu, options)))
                count = len(pool) // size
                deals += [(tuple(ranked[:size]),), (tuple(roomiest(ranked, options)[:size]),)]
                deals += [evenest_deal(ranked[: count * size], count, size, options)]
            for deal in {frozenset(map(frozenset, each)): each for each in reversed(deals)}.values():
                yield from ((kind, list(deal)) for kind in (SPLIT, TENSOR_PARALLEL, STAGES)[: 3 if size > 1 else 1])

    def _placement(self, kind: str, gpus: tuple[Gpu, ...]) -> Placement | None:
        """As the planner will place it, once it is asked for this layout."""
        options, machine = self._options, list(gpus)
        if kind == STAGES:
            machine = on_one_machine([[limited(gpu, options)] for gpu in gpus])
            options = replace(options, gpus="all", max_memory=None)
        with suppress(SpanwiseError):  # the model can't be cut that way, or an option rules it out
            if kind != STAGES:
                ranks = len(gpus) if kind == TENSOR_PARALLEL else None
                options = replace(options, gpus=[gpu.index for gpu in gpus], tensor_parallel=ranks)
            placement = fastest(self._sizer, options, machine)
            return placement if placement[1].fits and not placement[1].cpu_weights else None
        return None

    def _layout(self, kind: str, groups: Sequence[Sequence[Gpu]], placements: Sequence[Placement]) -> Parallelism:
        indices = tuple(tuple(gpu.index for gpu in group) for group in groups)
        speeds = [problem.speed(layout, self._context) for problem, layout in placements]
        if not (known := [each for each in speeds if each]):
            return Parallelism(kind, len(groups[0]), indices)
        each_has = -(-self._users // len(groups))
        models = ((problem.speed_model(layout, self._context), layout) for problem, layout in placements)
        together = sum(model.throughput(layout.device_map, each_has) for model, layout in models)
        many_users = together * self._users / (each_has * len(groups))
        rates = Rates(min(each.decode for each in known), round(many_users, 1), min(each.prefill for each in known))
        return Parallelism(kind, len(groups[0]), indices, rates)


def _holds(placement: Placement, context: int) -> bool:
    return replace(placement[0], by_speed=False).lay_out(context).fits

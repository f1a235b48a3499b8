"""Lays a model's blocks out over given GPUs, at a given context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spanwise.machine.gpus import Gpu
from spanwise.options import Options
from spanwise.planning.blocks import DeviceMap, Place, complete_map, place_of
from spanwise.planning.choice import available, reserve
from spanwise.planning.demand import Demand
from spanwise.planning.division import Division
from spanwise.planning.footprint import Tally
from spanwise.planning.plan import Share

_CONTEXT_STEP = 64
_MOST_TRIES = 6


@dataclass(frozen=True)
class Layout:
    device_map: DeviceMap
    shares: tuple[Share, ...]
    cpu_weights: int = 0
    caveats: tuple[str, ...] = ()

    @property
    def fullness(self) -> float:
        return max((share.needed / max(share.available, 1) for share in self.shares), default=0)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def shortfall(self) -> int:
        return sum(max(share.needed - share.available, 0) for share in self.shares)


@dataclass(frozen=True)
class Site:
    """A model on some GPUs. The first is home."""

    demand: Demand
    gpus: Sequence[Gpu]
    options: Options

    def lay_out(self, context: int, offload: bool = False) -> Layout:
        """The best split. With `offload`, the fewest blocks that it takes go to the CPU, from the end."""
        count = len(self.demand.blocks)
        layout = self._split(context, count)
        if layout.fits or not offload:
            return layout
        layout, fitting, failing = self._split(context, 0), 0, count
        while layout.fits and failing - fitting > 1:
            middle = (fitting + failing) // 2
            if (trial := self._split(context, middle)).fits:
                layout, fitting = trial, middle
            else:
                failing = middle
        return layout

    def measure(self, device_map: Mapping[str, Place], context: int) -> Layout:
        """What a complete map takes."""
        demand, shares = self.demand, []
        caveats: set[str] = set()
        places = [place_of(block.name, device_map) for block in demand.blocks]
        weights = dict.fromkeys(device_map.values(), 0)
        for name, size in demand.weights.by_name.items():
            place = place_of(name, device_map)
            weights[self.gpus[0].index if place is None else place] += size
        for gpu in self.gpus:
            footprint = demand.workload.footprint(context, gpu.capability)
            caveats.update(footprint.caveats)
            own = [index for index, place in enumerate(places) if place == gpu.index]
            own_weights = weights.get(gpu.index, 0)
            has_glue = gpu is self.gpus[0] or own_weights > sum(demand.weights.blocks[index] for index in own)
            tally = Tally(footprint, has_glue, own)
            names = tuple(demand.blocks[index].name for index in own)
            room = available(gpu, self.options), reserve(gpu)
            shares.append(Share(gpu.index, gpu.name, own_weights, tally.cache, demand.peak(tally), *room, names))
        on_cpu = sum(size for name, size in demand.full_weights.by_name.items() if place_of(name, device_map) == "cpu")
        return Layout(dict(device_map), tuple(shares), on_cpu, tuple(sorted(caveats)))

    def longest_context(self, fitting: int, limit: int, device_map: DeviceMap | None = None) -> int:
        """The longest context up to `limit` that was planned and found to fit, given one that does."""

        def fullness(context: int) -> float:
            return (self.measure(device_map, context) if device_map else self.lay_out(context)).fullness

        tried = [(fitting, fullness(fitting))]
        failing, guess = limit + 1, min(2 * max(fitting, 1024), limit)
        for _ in range(_MOST_TRIES):
            if not fitting < guess < failing:
                break
            tried.append((guess, fullness(guess)))
            fitting, failing = (guess, failing) if tried[-1][1] <= 1 else (fitting, guess)
            (near, near_fullness), (far, far_fullness) = sorted(tried, key=lambda entry: abs(entry[1] - 1))[:2]
            slope = (far_fullness - near_fullness) / (far - near)
            guess = int(near + (1 - near_fullness) / slope) if slope > 0 else limit
            guess = limit if guess >= limit else guess - guess % _CONTEXT_STEP
            if guess >= failing or guess < fitting:
                guess = (fitting + failing) // 2 // _CONTEXT_STEP * _CONTEXT_STEP
        return fitting

    def _split(self, context: int, count: int) -> Layout:
        """The first `count` blocks on the GPUs, and the others on the CPU."""
        demand, room = self.demand, [available(gpu, self.options) for gpu in self.gpus]
        shares = Division(demand, self.gpus, room, context, count).shares()
        places: DeviceMap = {block.name: "cpu" for block in demand.blocks}
        places |= {
            demand.blocks[block].name: gpu.index for gpu, own in zip(self.gpus, shares, strict=True) for block in own
        }
        return self.measure(complete_map(demand.model, places, self.gpus[0].index), context)

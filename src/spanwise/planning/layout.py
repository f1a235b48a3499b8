"""Lays a model's blocks out over given GPUs, at a given context."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from spanwise.checkpoint.model import Checkpoint
from spanwise.config import DEFAULT_CONTEXT, LoadOptions
from spanwise.hardware.attention import Capability
from spanwise.hardware.gpus import Gpu
from spanwise.planning.blocks import complete_map, place_of
from spanwise.planning.gpu_selection import available, reserve
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.partitioner import Partitioner
from spanwise.planning.plan import DeviceMap, GpuAllocation, Place, Speed, Streaming
from spanwise.planning.speed import SpeedModel
from spanwise.planning.tracing.footprint import Footprint, GpuUsage
from spanwise.sharding.shard import Shard

_CONTEXT_STEP = 64
_MAX_TRIES = 6


def planned_context(checkpoint: Checkpoint, options: LoadOptions) -> int:
    return options.requested_context or min(DEFAULT_CONTEXT, checkpoint.context_limit or DEFAULT_CONTEXT)


@dataclass(frozen=True)
class Layout:
    """One way to place a model: a device map, and what it takes on each GPU."""

    device_map: DeviceMap
    allocations: tuple[GpuAllocation, ...]
    cpu_weights: int = 0
    caveats: tuple[str, ...] = ()
    host_embedding: int = 0  # the bytes of an embedding in host memory. Nothing computes there, so they are apart
    shards: tuple[Shard, ...] = field(default=(), repr=False)  # under tensor parallelism, one for each rank

    @property
    def fullness(self) -> float:
        return max((allocation.needed / max(allocation.available, 1) for allocation in self.allocations), default=0)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def shortfall(self) -> int:
        return sum(max(allocation.needed - allocation.available, 0) for allocation in self.allocations)


@dataclass(frozen=True)
class PlacementProblem:
    """A model and the GPUs to place it on. The first GPU is the main device."""

    needs: MemoryNeeds
    gpus: Sequence[Gpu]
    options: LoadOptions
    draft: int = 0  # the bytes of a draft model, which is on the main device
    by_speed: bool = False  # the blocks are split for speed, where otherwise the GPUs are filled evenly
    streaming: Streaming | None = None

    def lay_out(self, context: int, offload: bool = False, host_embedding: bool | None = None) -> Layout:
        """The best layout. Unless `host_embedding` says, the embedding stays in host memory only if it must.

        With `offload`, as little more as it takes goes to the CPU: from the last block on, experts, since a token
        reads only a few of those. Whole blocks follow once all the experts are there.
        """
        count = len(self.needs.blocks)
        layout = self._split(context, count, (), bool(host_embedding))
        if host_embedding is None and not layout.fits and self._may_leave_embedding:
            layout = self._split(context, count, (), host_embedding := True)
        if layout.fits or not offload:
            return layout
        with_experts = [index for index in reversed(range(count)) if self.needs.experts[index]]

        @cache
        def after(steps: int) -> Layout:
            on_gpus = min(count + len(with_experts) - steps, count)
            return self._split(context, on_gpus, with_experts[:steps], bool(host_embedding))

        most = len(with_experts) + count
        if not after(most).fits:
            return after(most)
        return after(bisect_left(range(most), True, lo=1, key=lambda steps: after(steps).fits))

    def measure(
        self,
        device_map: Mapping[str, Place],
        context: int,
        footprint_on: Callable[[Capability], Footprint] | None = None,
    ) -> Layout:
        """The layout of a device map that covers the whole model. `footprint_on` replaces the planned workload's."""
        footprint_on = footprint_on or partial(self._footprint, context)
        needs, allocations = self.needs, []
        caveats: set[str] = set()
        places = [place_of(block.name, device_map) for block in needs.blocks]
        weights = dict.fromkeys(device_map.values(), 0)
        for name, size in needs.weights.by_name.items():
            place = place_of(name, device_map)
            weights[self.gpus[0].index if place is None else place] += size
        outside_blocks = {place_of(name, device_map) for name in needs.weights.non_block_names}
        on_cpu = sum(size for name, size in needs.host_weights.by_name.items() if place_of(name, device_map) == "cpu")
        for gpu in self.gpus:
            footprint = footprint_on(gpu.capability)
            caveats.update(footprint.caveats)
            own = [index for index, place in enumerate(places) if place == gpu.index]
            experts = (each for block in own for each in needs.experts[block].items())
            buffer = self._expert_buffer(gpu, (each for each in experts if place_of(each[0], device_map) == "cpu"))
            streams_from = self.streaming.least_tokens[gpu.index] if self.streaming and buffer else 0
            own_weights = weights.get(gpu.index, 0) + buffer
            is_main = gpu is self.gpus[0] or gpu.index in outside_blocks
            usage = GpuUsage(footprint, is_main, own)
            names = tuple(needs.blocks[index].name for index in own)
            capacity = available(gpu, self.options, on_cpu), reserve(gpu)
            draft = self.draft if gpu is self.gpus[0] else 0
            sizes, graphs = (own_weights, usage.cache, needs.peak(usage, context)), needs.graphs(usage, context)
            parts = graphs, draft, buffer, streams_from
            allocations.append(GpuAllocation(gpu.index, gpu.name, *sizes, *capacity, names, None, *parts))
        table = needs.embedding if needs.can_offload else None
        embedding = needs.host_weights.under(table) if table and place_of(table, device_map) == "cpu" else 0
        return Layout(dict(device_map), tuple(allocations), on_cpu - embedding, tuple(sorted(caveats)), embedding)

    def keeping(self, layout: Layout) -> "PlacementProblem":
        """The problem whose `measure` gives this layout for its device map. Only shards aren't told by that."""
        return self

    def speed_model(self, layout: Layout, context: int) -> SpeedModel:
        return SpeedModel(self.needs, self.gpus, context, self.streaming)

    def speed(self, layout: Layout, context: int) -> Speed | None:
        """None for a model that doesn't fit or isn't a decoder, and on CPUs, whose speed isn't known."""
        is_decoder = not (self.options.pools or self.needs.model.config.is_encoder_decoder)
        is_known = layout.fits and is_decoder and not all(gpu.is_cpu for gpu in self.gpus)
        return self.speed_model(layout, context).speed(layout.device_map) if is_known else None

    def without_full_gpus(self, layout: Layout) -> tuple["PlacementProblem", Layout]:
        """Leave out the GPUs that have got nothing, and have no room for a block."""
        smallest = min(self.needs.weights.blocks, default=0)
        full = {each.index for each in layout.allocations[1:] if not each.weights and each.available < smallest}
        if self.needs.split_points or not layout.fits:
            return self, layout
        kept = tuple(each for each in layout.allocations if each.index not in full)
        return replace(self, gpus=[gpu for gpu in self.gpus if gpu.index not in full]), replace(
            layout, allocations=kept
        )

    def with_longest_activations(self, layout: Layout, longest: int) -> Layout:
        pairs = zip(layout.allocations, self.measure(layout.device_map, longest).allocations, strict=True)
        return replace(layout, allocations=tuple(replace(own, longest_activations=at.activations) for own, at in pairs))

    def longest_context(self, fitting: int, limit: int, device_map: DeviceMap | None = None) -> int:
        """Search for the longest context up to `limit` that fits, starting from `fitting`, which does.

        The embedding stays where it is for `fitting`: no host memory is taken for a context that nobody asked for.
        """
        on_host = not device_map and bool(self.lay_out(fitting).host_embedding)

        def fullness(context: int) -> float:
            layout = self.measure(device_map, context) if device_map else self.lay_out(context, host_embedding=on_host)
            return layout.fullness

        tried = [(fitting, fullness(fitting))]
        failing, guess = limit + 1, min(2 * max(fitting, 1024), limit)
        for _ in range(_MAX_TRIES):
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

    def _footprint(self, context: int, capability: Capability) -> Footprint:
        return self.needs.profiler.footprint(context, capability).with_chunk(self._streamed_chunk)

    @property
    def _streamed_chunk(self) -> int:
        return self.streaming.chunk if self.streaming else 0

    def _expert_buffer(self, gpu: Gpu, offloaded: Iterable[tuple[str, int]]) -> int:
        """The bytes that streaming takes on a GPU, whose blocks have these experts on the CPU, by name and size."""
        if not (self.streaming and gpu.index in self.streaming.least_tokens):
            return 0
        return max((size for name, size in offloaded if name in self.needs.streamable), default=0)

    @property
    def _may_leave_embedding(self) -> bool:
        """Not where the main device's memory is the host's: unified memory, or a pipeline's rank on the CPU."""
        return bool(self.needs.host_embedding) and not (self.gpus[0].unified or self.gpus[0].is_cpu)

    def _split(self, context: int, count: int, without_experts: Sequence[int], host_embedding: bool) -> Layout:
        """The layout with the first `count` blocks on the GPUs. The others are on the CPU, with some experts."""
        needs, capacity = self.needs, [available(gpu, self.options) for gpu in self.gpus]
        weights, on_cpu = list(needs.weights.blocks[:count]), DeviceMap()
        for block in (block for block in without_experts if block < count):
            weights[block] -= sum(needs.experts[block].values())
            on_cpu |= dict.fromkeys(needs.experts[block], "cpu")
        if host_embedding and needs.host_embedding:
            capacity[0] += needs.weights.under(needs.host_embedding)
            on_cpu[needs.host_embedding] = "cpu"
        capacity[0] = max(capacity[0] - self.draft, 0)
        offloaded = [each for block in without_experts if block < count for each in needs.experts[block].items()]
        for index, gpu in enumerate(self.gpus):
            capacity[index] = max(capacity[index] - self._expert_buffer(gpu, offloaded), 0)
        partitioner = Partitioner(needs, self.gpus, capacity, context, weights, self._streamed_chunk)
        blocks_by_gpu = partitioner.blocks_by_gpu(self.by_speed)
        places: DeviceMap = {block.name: "cpu" for block in needs.blocks}
        places |= {
            needs.blocks[block].name: gpu.index
            for gpu, own in zip(self.gpus, blocks_by_gpu, strict=True)
            for block in own
        }
        return self.measure(complete_map(needs.model, places, self.gpus[0].index, on_cpu), context)

"""Plans tensor parallelism: each rank has one GPU, and a share of every layer that follows that GPU's bandwidth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from spanwise.checkpoint.adapters import needs_wrapper, read_adapter_config
from spanwise.checkpoint.model import Checkpoint
from spanwise.config import DEFAULT_CONTEXT
from spanwise.findings import SpanwiseError, refusal
from spanwise.hardware.attention import Capability
from spanwise.planning.blocks import complete_map, place_of
from spanwise.planning.gpu_selection import available, reserve
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.partitioner import FULLEST
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import GpuAllocation, Place, Plan, RankShare
from spanwise.planning.shard_sizes import ShardSizes
from spanwise.planning.sharded_speed import ShardedSpeedModel
from spanwise.planning.tracing.footprint import Footprint, GpuUsage, MemoryUse
from spanwise.sharding.shard import Shard
from spanwise.utils.units import format_size

_ATTEMPTS = 6  # to find shares that still fit once they are rounded to whole units
_LEAST_SHARE = 1e-6
_SUM_BYTES = 8  # for each number in a reduction: the term's copy, and the sum in float32
_LOGIT_COPIES = 8  # of the sampler's memory, one in so many holds the logits while they are gathered
_LOGIT_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class ShardedProblem(PlacementProblem):
    """Rank r has `gpus[r]`. With `by_speed` the shares follow the bandwidths, and otherwise the free memory."""

    sizes: ShardSizes
    divide: Callable[[tuple[float, ...]], list[Shard]]  # from each rank's share
    shards: Sequence[Shard] = field(default=(), repr=False)  # those that `measure` takes

    def keeping(self, layout: Layout) -> "ShardedProblem":
        return replace(self, shards=layout.shards)

    def speed_model(self, layout: Layout, context: int) -> ShardedSpeedModel:
        return ShardedSpeedModel(self.needs, self.gpus, context, self.sizes, layout.shards)

    def without_full_gpus(self, layout: Layout) -> tuple[PlacementProblem, Layout]:
        return self, layout

    def on_cpu(self) -> Layout:
        shards = tuple(self.divide((1,) * self.options.shard_count))
        weights = sum(self.sizes.weights(shard, self.needs.host_weights) for shard in shards)
        return Layout({"": "cpu"}, (), weights + self.draft, shards=shards)

    def measure(
        self,
        device_map: Mapping[str, Place],
        context: int,
        footprint_on: Callable[[Capability], Footprint] | None = None,
    ) -> Layout:
        """`device_map` is rank 0's."""
        needs, footprint_on = self.needs, footprint_on or partial(self._footprint, context)
        on_host = needs.embedding if needs.embedding and place_of(needs.embedding, device_map) == "cpu" else ""
        allocations, caveats = [], set[str]()
        for gpu, shard in zip(self.gpus, self.shards, strict=True):
            footprint, is_first = self._of_rank(footprint_on(gpu.capability), shard, context), shard["rank"] == 0
            caveats.update(footprint.caveats)
            own = [index for index, name in enumerate(self._block_names) if is_first or not self._is_rank_0s(name)]
            usage = GpuUsage(footprint, True, own)
            weights = self.sizes.weights(shard, needs.weights) - (needs.weights.under(on_host) if is_first else 0)
            sizes = weights, usage.cache, needs.peak(usage, context)
            capacity = available(gpu, self.options), reserve(gpu, self.options)
            names, parts = tuple(self._block_names[index] for index in own), (needs.graphs(usage, context), self.draft)
            allocation = GpuAllocation(gpu.index, gpu.name, *sizes, *capacity, names, None, *parts)
            allocations.append(allocation if is_first else replace(allocation, draft=0))
        embedding = needs.host_weights.under(on_host)
        return Layout(dict(device_map), tuple(allocations), 0, tuple(sorted(caveats)), embedding, tuple(self.shards))

    def rank_shares(self, layout: Layout) -> Iterator[RankShare]:
        elsewhere = dict.fromkeys(self.sizes.on_rank_0, OTHER_RANK)
        for rank, shard in enumerate(layout.shards):
            place = self.gpus[rank].index if self.gpus else "cpu"
            device_map = complete_map(self.needs.model, elsewhere, place) if rank else layout.device_map
            weights = (
                layout.allocations[rank].weights if self.gpus else self.sizes.weights(shard, self.needs.host_weights)
            )
            yield RankShare(place, weights, self.sizes.shares(shard), device_map)

    def _split(self, context: int, count: int, without_experts: Sequence[int], host_embedding: bool) -> Layout:
        """A tenth of each GPU stays free for more sequences, unless a long context that they can share fills it."""
        needs, main, ranks = self.needs, self.gpus[0].index, range(len(self.gpus))
        inside = {needs.host_embedding: "cpu"} if host_embedding and needs.host_embedding else {}
        device_map = complete_map(needs.model, {}, main, dict(inside))

        def with_shards(shards: Sequence[Shard]) -> Layout:
            return replace(self, shards=shards).measure(device_map, context)

        fixed = with_shards([self.sizes.empty(rank, len(ranks)) for rank in ranks]).allocations
        whole = with_shards([Shard(rank=rank, modules={}) for rank in ranks]).allocations
        shared = max(whole[0].needed - fixed[0].needed, 1)
        limits, ample = ([(full * each.available - each.needed) / shared for each in fixed] for full in (1, FULLEST))
        is_planned = context <= (self.options.requested_context or DEFAULT_CONTEXT)
        limits = ample if self.by_speed and is_planned and min(ample) > 0 and sum(ample) >= 1 else limits
        bandwidths, tried = [gpu.peaks.bandwidth for gpu in self.gpus], []
        for attempt in range(_ATTEMPTS if sum(limits) >= 1 else 1):
            limits = [max(each, _LEAST_SHARE) for each in limits]
            shares = shares_within(bandwidths if self.by_speed else limits, limits)
            tried.append(layout := with_shards(self.divide(shares)))
            if layout.fits:
                break
            for rank, each in enumerate(layout.allocations):
                if each.needed > each.available:  # by more each time, until it loses a unit
                    limits[rank] = shares[rank] - 2**attempt * (each.needed - each.available) / shared
        return min(tried, key=lambda each: each.shortfall)

    def _of_rank(self, footprint: Footprint, shard: Shard, context: int) -> Footprint:
        """The other ranks have no sampler and no towers, but they go through the decoder's code and get logits."""
        needs, non_block = self.needs, footprint.non_block
        blocks = [use and self.sizes.narrowed(index, use, shard) for index, use in enumerate(footprint.blocks)]
        tokens = max(footprint.chunk, footprint.picture_tokens) or context * self.options.batch
        held = tokens * getattr(needs.model.config.get_text_config(), "hidden_size", 0) * _SUM_BYTES
        held += needs.whole_profiler.sampling(max(_LOGIT_ROWS, self.options.batch)) // _LOGIT_COPIES
        if shard["rank"]:
            non_block = MemoryUse()
            blocks = [use and replace(use, on_main_gpu=use.shared + use.input_copy) for use in blocks]
        return replace(footprint, non_block=replace(non_block, held=non_block.held + held), blocks=tuple(blocks))

    @property
    def _block_names(self) -> list[str]:
        return [block.name for block in self.needs.blocks]

    def _is_rank_0s(self, name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in self.sizes.on_rank_0)


def shares_within(weights: Sequence[float], limits: Sequence[float]) -> tuple[float, ...]:
    """Fractions that sum to 1, in proportion to `weights` but within `limits`. If those are too low, to the limits."""
    if sum(limits) <= 1:
        return tuple(limit / sum(limits) for limit in limits)
    shares, left, weight_left = [0.0] * len(weights), 1.0, sum(weights)
    for rank in sorted(range(len(weights)), key=lambda rank: limits[rank] / weights[rank]):
        shares[rank] = min(limits[rank], left * weights[rank] / weight_left)
        left, weight_left = left - shares[rank], weight_left - weights[rank]
    return tuple(shares)


def require_shardable(checkpoint: Checkpoint) -> None:
    """Refuse what is clear without looking at the model's modules."""
    if checkpoint.config.is_encoder_decoder:
        raise unshardable(checkpoint.name, "it is an encoder-decoder")
    if checkpoint.adapter and needs_wrapper(read_adapter_config(checkpoint.adapter)):
        raise unshardable(checkpoint.name, "its adapter works on each prompt as a whole")


def unshardable(name: str, why: str) -> SpanwiseError:
    fix = "leave out --tensor-parallel, and its layers are split instead"
    return refusal("model-unsupported", f"{name} can't be sharded: {why}.", fix)


def plan_of_rank(plan: Plan, rank: int) -> Plan:
    """The part of a tensor-parallel plan that one rank loads."""
    share = plan.ranks[rank]
    own = replace(
        plan, device_map=share.device_map, gpus=plan.gpus[rank : rank + 1], shard=plan.shards[rank], shards=()
    )
    return replace(
        own, cpu_weights=0 if plan.gpus else share.weights, host_embedding=0 if rank else plan.host_embedding
    )


def describe_ranks(plan: Plan) -> list[str]:
    """A line for each rank of a tensor-parallel plan."""
    places = [
        f"GPU {gpu.index} ({gpu.name}), {format_size(gpu.needed)} of {format_size(gpu.available)}" for gpu in plan.gpus
    ] or [f"CPU, {format_size(share.weights)} of weights" for share in plan.ranks]
    return [f"rank {rank}: {place}: {plan.ranks[rank].summary}" for rank, place in enumerate(places)]


def with_leeway(plan: Plan) -> Plan:
    """For a server, whose worker plans again within the bytes of this plan, and may round its shares another way.

    So each rank's activations get as much more as a whole block takes, where there is room.
    """
    if not (plan.ranks and plan.gpus and plan.fits):
        return plan
    in_one_copy = sum(gpu.weights + gpu.cache for gpu in plan.gpus) // max(len(plan.replicas), 1)
    block = in_one_copy // max(min(len(gpu.blocks) for gpu in plan.gpus), 1)
    gpus = (replace(gpu, activations=gpu.activations + min(block, gpu.available - gpu.needed)) for gpu in plan.gpus)
    return replace(plan, gpus=tuple(gpus))

"""Estimates the speed of tensor parallelism: each module takes as long as its slowest rank, and then a reduction."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from spanwise.hardware.gpus import Gpu
from spanwise.hardware.roofline import reduction_seconds
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.plan import Place
from spanwise.planning.shard_sizes import ShardSizes
from spanwise.planning.speed import Part, SpeedModel
from spanwise.planning.work import Matrix, Step
from spanwise.sharding.shard import Shard

Shared = tuple[Part, tuple[float, ...]]  # some work, and each rank's fraction of it


class ShardedSpeedModel(SpeedModel):
    """Rank r has `gpus[r]` and `shards[r]`. Its methods need no device map."""

    def __init__(
        self, needs: MemoryNeeds, gpus: Sequence[Gpu], context: int, sizes: ShardSizes, shards: Sequence[Shard]
    ) -> None:
        super().__init__(needs, gpus, context)
        self._ranks, self._sizes, self._shards = gpus, sizes, shards
        config = needs.model.config.get_text_config()
        self._hidden, self._logits = (
            getattr(config, name, 0) * self._kernels.itemsize for name in ("hidden_size", "vocab_size")
        )
        modules: dict[object, list[Shared]] = defaultdict(list)  # a block's number stands for what it replicates
        for block, parts in enumerate(self._blocks):
            for part in parts.values():
                for module, shared in (*self._matrices(part), *self._mixers(block, part)):
                    modules[module if module in shards[0]["modules"] else block].append(shared)
        self._modules = Counter(map(tuple, modules.values()))  # most blocks are alike
        self._reductions = sum(isinstance(module, str) for module in modules)
        self._output_layer = [shared for _, shared in self._matrices(self._head)]

    def _by_stage(self, device_map: Mapping[str, Place], step: Step) -> list[float]:
        """The input embeddings are broadcast, which counts as one more reduction."""
        blocks = sum(count * self._slowest(module, step) for module, count in self._modules.items())
        reduction = reduction_seconds(step.sequences * step.tokens * self._hidden, len(self._ranks))
        return [blocks + (self._reductions + 1) * reduction + self._head_seconds(step)]

    def _head_seconds(self, step: Step) -> float:
        ranks, logits = len(self._ranks), step.sequences * (1 + step.drafts) * self._logits
        return self._slowest(self._output_layer, step) + reduction_seconds(logits / ranks, ranks)

    def _slowest(self, module: Sequence[Shared], step: Step) -> float:
        return max(
            sum(self._load(part, own[rank], step) * self._seconds(step, part, gpu) for part, own in module)
            for rank, gpu in enumerate(self._ranks)
        )

    def _load(self, part: Part, fraction: float, step: Step) -> float:
        """Tokens choose their experts at random, so the rank that gets most has more than its fraction of those."""
        experts = next((matrix for matrix in part.matrices if matrix.stack > 1), None)
        if experts is None:
            return fraction
        unused = (1 - experts.share) ** (step.sequences * step.tokens)
        variance = fraction * (1 - fraction) * unused / (experts.stack * (1 - unused))
        return min(fraction + math.sqrt(variance * math.log(len(self._ranks))), 1)

    def _matrices(self, part: Part) -> Iterable[tuple[str | None, Shared]]:
        """Each with the sharded module that it belongs to."""
        groups: dict[tuple[str | None, tuple[float, ...]], list[Matrix]] = defaultdict(list)
        for matrix in part.matrices:
            piece = self._sizes.piece_of(matrix.name)
            fractions = tuple(piece.fraction(shard) if piece else 1 for shard in self._shards)
            groups[piece and piece.module, fractions].append(matrix)
        for (module, fractions), matrices in groups.items():
            yield module, (Part(tuple(matrices), is_head=part.is_head), fractions)

    def _mixers(self, block: int, part: Part) -> Iterable[tuple[str | None, Shared]]:
        if mixer := part.mixer:
            keys, state = zip(*(self._sizes.cache_fractions(block, shard) for shard in self._shards), strict=True)
            yield self._sizes.cache_module(block, "keys"), (Part((), replace(mixer, state=0)), keys)
            yield self._sizes.cache_module(block, "state"), (Part((), replace(mixer, per_token=0)), state)

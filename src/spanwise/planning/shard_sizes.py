"""What a rank holds of a model's weights and KV cache, worked out from the whole model's sizes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from spanwise.kernels.packed.layout import PLANES
from spanwise.planning.blocks import place_of
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.tracing.footprint import MemoryUse
from spanwise.planning.weight_sizes import WeightSizes
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.sharding.finders import output_embeddings
from spanwise.sharding.rule import Cut
from spanwise.sharding.shard import ModuleShard, Shard
from spanwise.sharding.sharding import Sharding
from spanwise.utils.dotted_names import join, parents_of
from spanwise.utils.torch_internals import allocation_size

_PLACEHOLDER_BYTES = 16  # at most, for each token, in the cache of a layer of which a rank has no heads


class Piece(NamedTuple):
    """Something that is divided with the units of one of a module's splits."""

    module: str
    split: int
    cut: Cut

    def fraction(self, shard: Shard) -> float:
        """How much of it a rank has. All, if its module is replicated after all."""
        if (held := shard["modules"].get(self.module)) is None:
            return 1
        bounds, rank = held["bounds"][self.split], shard["rank"]
        return _fraction(self.cut, bounds[rank], bounds[rank + 1])


class ShardSizes:
    def __init__(self, needs: MemoryNeeds, sharding: Sharding) -> None:
        self._needs, self.sharding = needs, sharding
        self.pieces: dict[str, Piece] = {}  # by the names of tensors, packed ones too
        self._tied: dict[str, Piece] = {}  # likewise, for an embedding of which the output layer gets its own rows
        self._caches: dict[int, dict[str, Piece]] = defaultdict(dict)  # by block, and then "keys" or "state"
        self._find_pieces()
        self.on_rank_0 = _only_on_rank_0(needs, sharding)
        only = dict.fromkeys(self.on_rank_0, 0)
        self._left_out = {name for name in needs.host_weights.by_name if place_of(name, only) is not None}

    def weights(self, shard: Shard, sizes: WeightSizes) -> int:
        whole = (name for name in sizes.by_name.keys() - self.pieces if not (shard["rank"] and name in self._left_out))
        pieces = self._all_pieces() if shard["rank"] else self.pieces.items()  # its tied rows are a view of the table
        parts = (sizes.by_name.get(name, 0) * piece.fraction(shard) for name, piece in pieces)
        return sum(map(sizes.by_name.__getitem__, whole)) + sum(allocation_size(math.ceil(size)) for size in parts)

    def piece_of(self, matrix: str) -> Piece | None:
        """By the name of a weight, or of a packed matrix."""
        return self.pieces.get(matrix) or self.pieces.get(f"{matrix}.codes") or self._of_output_layer(matrix)

    def empty(self, rank: int, ranks: int) -> Shard:
        """A shard without any units, which shows what a rank holds whatever its share."""
        modules = {
            name: ModuleShard(rule=each.number, returns=each.returns, bounds=[[0] * (ranks + 1)] * len(each.weights))
            for name, each in self.sharding.rules.items()
        }
        return Shard(rank=rank, modules=modules)

    def cache_fractions(self, block: int, shard: Shard) -> tuple[float, float]:
        """How much a rank keeps of a block's keys and values, and of its recurrent state."""
        pieces = self._caches[block]
        keys, state = (pieces[kind].fraction(shard) if kind in pieces else 1 for kind in ("keys", "state"))
        return keys, state

    def cache_module(self, block: int, kind: str) -> str | None:
        """The sharded module whose units divide a block's "keys" or its "state"."""
        return self._caches[block][kind].module if kind in self._caches[block] else None

    def narrowed(self, block: int, use: MemoryUse, shard: Shard) -> MemoryUse:
        """With a rank's part of the block's cache. Its activations stay those of the whole block, which bound them."""
        keys, state = self.cache_fractions(block, shard)
        keys = max(keys, min(_PLACEHOLDER_BYTES / use.per_token, 1)) if use.per_token else 0
        cache = math.ceil(use.cache * (max(keys, state * bool(use.state)) if use.per_token or use.state else 1))
        return replace(use, cache=cache, per_token=math.ceil(use.per_token * keys), state=math.ceil(use.state * state))

    def shares(self, shard: Shard) -> dict[str, float]:
        """For each kind of unit, the fraction of its weights that a rank has."""
        own, total = Counter[str](), Counter[str]()
        for name, piece in self._all_pieces():
            kind = self.sharding.rules[piece.module].rule.splits[piece.split].kind
            size = self._needs.weights.by_name.get(name, 0)
            own[kind] += round(size * piece.fraction(shard))
            total[kind] += size
        return {kind: round(own[kind] / size, 4) for kind, size in total.items() if size}

    def _of_output_layer(self, matrix: str) -> Piece | None:
        return next((each for each in self._tied.values() if each.module == matrix.removesuffix(".weight")), None)

    def _all_pieces(self) -> Iterator[tuple[str, Piece]]:
        yield from self.pieces.items()
        yield from self._tied.items()

    def _find_pieces(self) -> None:
        model, blocks = self._needs.model, {block.name: index for index, block in enumerate(self._needs.blocks)}
        counted = {id(weight): name for name, weight in model.named_parameters()}  # a tied weight's one name
        for module, proven in self.sharding.rules.items():
            for number, split in enumerate(proven.rule.splits):
                for tensor, cut in split.cuts.items():
                    for name, weight in _holders(model, join(module, tensor)):
                        first = counted.get(id(weight), name)
                        (self.pieces if first == name else self._tied)[first] = Piece(module, number, cut)
                if split.keeps and isinstance(block := place_of(module, blocks), int):
                    self._caches[block][split.keeps] = Piece(module, number, Cut.even(0, split.units, split.units))


@lru_cache(4096)
def _fraction(cut: Cut, start: int, stop: int) -> float:
    return cut.length(range(start, stop)) / sum(section.size for section in cut.sections)


def _holders(model: Any, name: str) -> list[tuple[str, Any]]:
    """The tensors that hold a plain model's tensor: itself, or a packed layer's planes, and its table on the CPU."""
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    if leaf in layer._parameters or leaf in layer._buffers:
        return [(name, getattr(layer, leaf))]
    found: list[tuple[str, Any]] = []
    for prefix, holder in layer.named_modules(prefix=path):
        if isinstance(holder, PackedMatrix):
            planes = [(plane, getattr(holder, plane)) for plane in PLANES if getattr(holder, plane) is not None]
            found += [(f"{prefix}.{plane}", tensor) for plane, tensor in (*planes, ("table", None))]
    return found


def _only_on_rank_0(needs: MemoryNeeds, sharding: Sharding) -> list[str]:
    """The names of the modules that only rank 0 runs: the token embeddings, and all that is outside the decoder."""
    model, found = needs.model, []
    names, head = {module: name for name, module in model.named_modules()}, output_embeddings(model)
    with suppress(AttributeError, NotImplementedError, KeyError):
        embedding = model.get_input_embeddings()
        is_the_head = head is not None and names[head] not in sharding.rules and not needs.embedding
        found += [names[embedding]] * (not is_the_head)
    with suppress(AttributeError, KeyError):
        found.append(names[model.get_per_layer_input_embeddings()])
    with suppress(AttributeError, NotImplementedError, KeyError):
        kept = {names[model.get_decoder()], *([names[head]] if head else [])}
        above = parents_of(kept)
        if "" not in kept and all(place_of(name, dict.fromkeys(kept, 0)) == 0 for name in sharding.rules):
            beside = (name for name in names.values() if name and name.rpartition(".")[0] in {"", *above})
            outside = (name for name in beside if name not in kept | above)
            found += [name for name in outside if needs.weights.under(name) and name not in found]
    return found

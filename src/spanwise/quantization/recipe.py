"""Decides, from headers alone, which stored matrices go into which packed layers of a model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.weights import WeightMatch
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.expert_pieces import SECOND, Assembled, place_by_name
from spanwise.quantization.formats.base import StoredMatrix
from spanwise.quantization.layers.embedding import PackedEmbedding
from spanwise.quantization.layers.experts import (
    has_inputs_first,
    is_fused_experts,
    is_interleaved,
    pack_experts,
    stack_shapes,
    weight_names,
)
from spanwise.quantization.layers.linear import JoinedLinear, PackedLinear
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.quantization.linear import widths


@dataclass(frozen=True)
class Part:
    """One packed matrix of a layer, or one stack."""

    packing: Packing
    shape: tuple[int, ...]
    sources: Sequence[StoredMatrix] = ()  # one for all of it, or one for each expert. A config alone has none


@dataclass(frozen=True)
class Recipe:
    layers: Mapping[str, Sequence[Part]]
    expanded: Sequence[StoredMatrix] = ()  # stored matrices that no packed layer takes
    unpacked: frozenset[str] = frozenset()  # layers that end up full-size, on request or for an adapter
    skipped: frozenset[str] = frozenset()  # stored tensors that aren't loaded as they are
    rounds: bool = False  # the sources are full-size
    tied: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for an embedding, the layers that share its table
    assembled: Sequence[Assembled] = ()

    def pack(self, model: nn.Module, name: str, device: torch.device) -> list[PackedMatrix]:
        """Give a layer empty packed matrices in place of its weights, and return them. Those tied to it follow."""
        layer, parts = model.get_submodule(name), self.layers[name]
        rooms = [part.packing.empty(part.shape, device) for part in parts]
        if is_fused_experts(layer):
            return pack_experts(layer, rooms)
        if len(parts) > 1:
            return JoinedLinear.convert(layer, rooms, _rows_of(parts))
        holder = _converted(layer, rooms[0])
        if others := self.tied.get(name):
            layers = holder, *(_converted(model.get_submodule(other), holder.packed) for other in others)
            for each in layers:
                each.tied = layers
        return [holder]


def _converted(layer: nn.Module, matrix: Packed) -> PackedEmbedding | PackedLinear:
    return (PackedEmbedding if isinstance(layer, nn.Embedding) else PackedLinear).convert(layer, matrix)


def _rows_of(parts: Sequence[Part]) -> list[int]:
    return [row for part in parts for row in part.sources[0].rows]


def shapes_of(layer: nn.Module) -> list[tuple[int, ...]]:
    """Of a layer's weights, with the inputs last."""
    if isinstance(layer, nn.Embedding):
        return [tuple(layer.weight.shape)]
    return stack_shapes(layer) if is_fused_experts(layer) else [widths(layer)[::-1]]


def can_pack(packing: Packing, layer: nn.Module) -> bool:
    """A row must be whole bytes, and one of integers whole words, since that is how it would be saved."""
    unit = 8 if packing.code.startswith("fp") else 32
    return all(shape[-1] * packing.bits % unit == 0 for shape in shapes_of(layer))


def assign(
    layers: Mapping[str, Any], matrices: Iterable[tuple[WeightMatch, StoredMatrix]]
) -> dict[str, Sequence[Part]]:
    """The parts of each of these layers whose weights are all among the matrices."""
    found: dict[str, dict[int, dict[int | None, StoredMatrix]]] = defaultdict(lambda: defaultdict(dict))
    for match, matrix in matrices:
        if place := _place(layers, match, matrix):
            name, part, expert, oriented = place
            found[name][part][expert] = oriented
    candidates = {name: [_part(parts[number]) for number in sorted(parts)] for name, parts in found.items()}
    return {name: parts for name, each in candidates.items() if (parts := _if_whole(layers[name], each))}


def _place(
    layers: Mapping[str, Any], match: WeightMatch, matrix: StoredMatrix
) -> tuple[str, int, int | None, StoredMatrix] | None:
    """The layer, the number of the part, the expert if it is only one, and the matrix as (outputs, inputs)."""
    name, _, leaf = match.names[0].rpartition(".")
    if (layer := layers.get(name)) is None:
        place = place_by_name(layers, match)
        return (place.layer, place.part, place.expert, matrix) if place else None
    if leaf not in (weight_names(layer) if is_fused_experts(layer) else ["weight"]):
        return None
    inputs_first = (
        has_inputs_first(layer) if is_fused_experts(layer) else not isinstance(layer, nn.Linear | nn.Embedding)
    )
    part = SECOND if leaf == "down_proj" else 0
    if matrix.rows:  # experts have only the gate and the up projection for parts
        return name, min(matrix.rows[0], 1) if is_fused_experts(layer) else matrix.rows[0], None, matrix
    if match.expert is not None and is_fused_experts(layer) and not inputs_first:
        return name, part + match.part, match.expert, matrix
    if match.converted and not match.transposed:
        return None
    return name, part, None, matrix if matrix.oriented or inputs_first == match.transposed else matrix.transposed()


def _part(matrices: Mapping[int | None, StoredMatrix]) -> Part | None:
    first = next(iter(matrices.values()))
    if list(matrices) == [None]:
        return Part(first.packing, first.shape, [first])
    sources = [matrices[expert] for expert in range(len(matrices)) if expert in matrices]
    if len(sources) < len(matrices) or {(each.packing, each.shape) for each in sources} != {
        (first.packing, first.shape)
    }:
        return None
    return Part(first.packing, (len(sources), *first.shape), sources)


def _if_whole(layer: nn.Module, given: Sequence[Part | None]) -> list[Part]:
    """The parts if they make up the layer's weights, and otherwise none."""
    parts = [part for part in given if part and can_pack(part.packing, layer)]
    shapes = [part.shape for part in parts]
    rows = _rows_of(parts)
    if rows and not is_fused_experts(layer):
        is_whole = len(parts) > 1 and sorted(rows) == list(range(len(rows)))
        shapes = [(len(rows), columns) for columns in {shape[-1] for shape in shapes} if is_whole]
    elif rows != sorted(range(len(rows)), key=lambda row: row % 2 * is_interleaved(layer)):
        return []
    elif len(shapes) == 3 and shapes[0] == shapes[1]:  # gate and up
        shapes[:2] = [(*shapes[0][:-2], 2 * shapes[0][-2], shapes[0][-1])]
    return parts if len(parts) == len(given) and shapes == shapes_of(layer) else []


def as_matched(recipe: Recipe, model: nn.Module, matches: Iterable[WeightMatch]) -> list[WeightMatch]:
    """The matches, with each packed matrix, or piece of an expert, under the name of the weight that it is part of."""
    weights = {name: each.name for each in recipe.assembled for name in each.stored_names}
    for name, parts in recipe.layers.items():
        layer = model.get_submodule(name)
        first, last = weight_names(layer) if is_fused_experts(layer) else ("weight", "weight")
        for part in parts:
            weights |= {source.name: f"{name}.{last if part is parts[-1] else first}" for source in part.sources}
    return [
        replace(match, names=(weights[match.stored_name],), converted=True, expert=None)
        if match.stored_name in weights
        else match
        for match in matches
    ]

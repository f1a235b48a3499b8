"""Decides, from headers alone, which stored matrices go into which packed layers of a model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.weights import WeightMatch
from spanwise.kernels.packed.layout import Packing
from spanwise.quantization.formats.base import StoredMatrix
from spanwise.quantization.layers.experts import is_experts, pack_experts, stack_shapes, weight_names
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.quantization.linear import widths

_SECOND = 2  # the number of an expert's second weight among its parts, after the gate and the up projection
# Quantizers write each expert's matrices under these names, even where the unquantized model has others.
_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": _SECOND, "w2": _SECOND}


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

    def pack(self, layer: Any, name: str, device: torch.device) -> list[PackedMatrix]:
        """Give a layer empty packed matrices in place of its weights, and return them."""
        rooms = [part.packing.empty(part.shape, device) for part in self.layers[name]]
        return pack_experts(layer, rooms) if is_experts(layer) else [PackedLinear.convert(layer, rooms[0])]


def shapes_of(layer: nn.Module) -> list[tuple[int, ...]]:
    """Of a layer's weights, with the inputs last."""
    return stack_shapes(layer) if is_experts(layer) else [widths(layer)[::-1]]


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
        places = (_place_by_name(layers, each) for each in (match.names[0], match.stored_name))
        return next(((*place, matrix) for place in places if place), None)
    if leaf not in (weight_names(layer) if is_experts(layer) else ["weight"]):
        return None
    inputs_first = layer.is_transposed if is_experts(layer) else not isinstance(layer, nn.Linear)
    part = _SECOND if leaf == "down_proj" else 0
    if match.expert is not None and is_experts(layer) and not inputs_first:
        return name, part + match.part, match.expert, matrix
    if match.converted and not match.transposed:
        return None
    return name, part, None, matrix if matrix.oriented or inputs_first == match.transposed else matrix.transposed()


def _place_by_name(layers: Mapping[str, Any], name: str) -> tuple[str, int, int] | None:
    """For one expert's matrix that transformers has no rule for."""
    found = re.fullmatch(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})\.weight", name)
    if not found or found[1] not in layers or not getattr(layers[found[1]], "is_concatenated", True):
        return None
    return found[1], _PARTS[found[3]], int(found[2])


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
    if len(shapes) == 3 and shapes[0] == shapes[1]:  # gate and up
        shapes[:2] = [(*shapes[0][:-2], 2 * shapes[0][-2], shapes[0][-1])]
    return parts if len(parts) == len(given) and shapes == shapes_of(layer) else []


def as_matched(recipe: Recipe, model: nn.Module, matches: Iterable[WeightMatch]) -> list[WeightMatch]:
    """The matches, with each packed matrix under the name of the weight that it is part of."""
    weights: dict[str, str] = {}
    for name, parts in recipe.layers.items():
        layer = model.get_submodule(name)
        first, last = weight_names(layer) if is_experts(layer) else ("weight", "weight")
        for part in parts:
            weights |= {source.name: f"{name}.{last if part is parts[-1] else first}" for source in part.sources}
    return [
        replace(match, names=(weights[match.stored_name],), converted=True, expert=None)
        if match.stored_name in weights
        else match
        for match in matches
    ]

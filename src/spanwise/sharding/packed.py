"""Where packed matrices may be cut, and the recipe for a rank's parts of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from spanwise.quantization.formats.base import COLUMNS, EXPERTS, ROWS, Tensors
from spanwise.quantization.recipe import Part, Recipe
from spanwise.quantization.slicing import input_order, inputs_kept_together, kept_together, slice_part
from spanwise.sharding.rule import Cut, Split
from spanwise.sharding.sharding import Alignment, Sharding
from spanwise.sharding.tensors import Selection
from spanwise.utils.dotted_names import join
from spanwise.utils.indexing import index_of, places_in


def alignment(model: nn.Module, recipe: Recipe | None, sharding: Sharding) -> Alignment:
    """The rows or columns that each weight's packing keeps together. `model` is whole, and may be packed already."""
    if recipe is None:
        return lambda name, dim: 1
    splits = ((name, split) for name, proven in sharding.rules.items() for split in proven.rule.splits)
    outputs = ((name, _act_order_output(model, recipe, name, split)) for name, split in splits)
    in_act_order = {join(name, output) for name, output in outputs if output}

    def together(name: str, dim: int) -> int:
        layer, parts = _packed_layer_of(recipe, name)
        if not parts:
            return 1
        axis = matrix_axis(model, layer, dim - len(parts[0].shape))
        if len(parts[0].shape) == 3 and axis != EXPERTS:
            return math.prod(parts[0].shape[1:])  # an expert is never cut
        if axis == COLUMNS and name not in in_act_order:
            return math.lcm(*map(inputs_kept_together, parts))
        return math.lcm(*(kept_together(part.packing, axis) for part in parts))

    return together


def _packed_layer_of(recipe: Recipe, name: str) -> tuple[str, Sequence[Part]]:
    """A tensor's layer, and if it is a packed weight, that layer's parts. A tied layer has those of its embedding."""
    layer, _, leaf = name.rpartition(".")
    owner = next((table for table, others in recipe.tied.items() if layer in others), layer)
    return layer, recipe.layers.get(owner, ()) if leaf == "weight" or leaf.endswith("_proj") else ()


def _act_order_output(model: nn.Module, recipe: Recipe, module: str, split: Split) -> str | None:
    """The weight of an MLP's output layer, as the split names it, if GPTQ's act-order has scattered its groups.

    The order of an MLP's inner width is arbitrary, so a rank takes whole groups, and the other layers' rows to match.
    """
    if split.kind != "MLP":
        return None
    found = []
    for name, cut in split.cuts.items():
        layer, parts = _packed_layer_of(recipe, join(module, name))
        if any(part.packing.block_rows > 1 for part in parts):
            return None
        if len(parts) == 1 and parts[0].packing.reordered and matrix_axis(model, layer, cut.dim - 2) == COLUMNS:
            found.append(name)
    return found[0] if len(found) == 1 else None


def indices_of(
    model: nn.Module, recipe: Recipe, tensors: Tensors, module: str, split: Split, units: range
) -> dict[str, Tensor]:
    """For each tensor that a split cuts, the rows or columns of these units."""
    if not (output := _act_order_output(model, recipe, module, split)):
        return {name: index_of(cut.spans(units)) for name, cut in split.cuts.items()}
    _, (part,) = _packed_layer_of(recipe, join(module, output))
    order = input_order(part.sources[0], tensors)
    own = order[index_of(split.cuts[output].spans(units))]
    return {name: torch.cat([*_following(cut, own, len(order))]) for name, cut in split.cuts.items()}


def _following(cut: Cut, own: Tensor, inner_size: int) -> Iterator[Tensor]:
    """Section by section, the rows for these places in the inner width. A fused layer may have several for each."""
    offset = 0
    for size, _ in cut.sections:
        yield offset + torch.arange(size, device="cpu").view(inner_size, -1)[own].flatten()
        offset += size


def narrow_recipe(
    recipe: Recipe, model: nn.Module, selections: Mapping[str, Selection], tensors: Tensors, device: torch.device
) -> Recipe:
    """For a rank. A layer of which it has nothing isn't packed, and one with a selection is no longer tied."""
    layers, tied = dict(recipe.layers), {table: list(others) for table, others in recipe.tied.items()}
    unpacked = set(recipe.unpacked)
    for name, selection in selections.items():
        layer, parts = _packed_layer_of(recipe, name)
        for table in (table for table, others in tied.items() if parts and layer in others):
            tied[table].remove(layer)
            unpacked |= {layer} if table in unpacked else set()
        if parts and not len(selection.indices):
            layers.pop(layer, None)
        elif parts:
            axis = matrix_axis(model, layer, selection.dim)
            layers[layer] = parts if selection.is_all else _sliced(parts, axis, selection.indices, tensors, device)
    return replace(recipe, layers=layers, tied=tied, unpacked=frozenset(unpacked))


def matrix_axis(model: nn.Module, layer: str, dim: int) -> int:
    """Of the packed matrix, for a dimension of the weight. GPT-2's Conv1D has its inputs first."""
    return ROWS + COLUMNS - dim if hasattr(model.get_submodule(layer), "nf") else dim


def _sliced(parts: Sequence[Part], axis: int, index: Tensor, tensors: Tensors, device: torch.device) -> list[Part]:
    if axis != ROWS or len(parts) == 1:
        return [_with_rows(slice_part(part, axis, index, tensors, device), part.sources[0].rows) for part in parts]
    places, found = places_in(index, sum(part.shape[ROWS] for part in parts)), []
    for part in parts:  # of a layer whose rows differ in their packing
        outputs, rows = places[list(part.sources[0].rows)].sort()
        if (kept := outputs >= 0).any():
            found.append(_with_rows(slice_part(part, ROWS, rows[kept], tensors, device), outputs[kept].tolist()))
    return found


def _with_rows(part: Part, rows: Sequence[int]) -> Part:
    return replace(part, sources=[replace(source, rows=tuple(rows)) for source in part.sources])

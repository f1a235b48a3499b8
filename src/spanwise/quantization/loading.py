"""Fills a model's packed layers, a matrix at a time, from the files to each layer's device."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.plain import expand_whole
from spanwise.patches import layers_for_training
from spanwise.quantization.formats.base import StoredMatrix, Tensors, by_name
from spanwise.quantization.layers.embedding import keep_ties
from spanwise.quantization.layers.experts import is_fused_experts, unpack_experts, weight_names
from spanwise.quantization.layers.fast_paths import scratch_to_prove
from spanwise.quantization.layers.linear import PackedLayer
from spanwise.quantization.recipe import Part, Recipe
from spanwise.quantization.rounding import round_into, scratch_for
from spanwise.quantization.saving import make_saveable
from spanwise.utils.override import Override

_META = torch.device("meta")


def pack_skeleton(model: nn.Module, recipe: Recipe) -> None:
    for name in recipe.layers.keys() - recipe.unpacked:
        recipe.pack(model, name, _META)


def scratch_to_load(recipe: Recipe, itemsize: int) -> int:
    """The most that a GPU needs while loading, beside the weights. Stored codes are rearranged on the host."""
    sizes = [0]
    for name, parts in recipe.layers.items():
        if name in recipe.unpacked:  # the codes, unpacked too, and the weights in parts and reordered
            sizes.append(sum(math.prod(part.shape) for part in parts) * (3 + 2 * itemsize))
        sizes += [scratch_to_prove(part.shape, itemsize) for part in parts]
        if recipe.rounds:
            sizes += [scratch_for(*part.shape[-2:]) for part in parts]
    return max(sizes)


def packed_weights(model: nn.Module, recipe: Recipe) -> list[str]:
    """The names of the weights that packed matrices take the place of."""
    layers = {name: model.get_submodule(name) for name in chain(recipe.layers, *recipe.tied.values())}
    return [
        f"{name}.{leaf}"
        for name, layer in layers.items()
        for leaf in (weight_names(layer) if is_fused_experts(layer) else ["weight"])
    ]


class HiddenWeights:
    """Makes these weights plain attributes, which transformers neither loads nor misses, until `show` is called."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._places = [(model.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in names)]
        self._tying = Override(model, "tie_weights", self._tie_and_hide)
        self._hide()

    def show(self) -> None:
        self._tying.remove()
        for layer, leaf in self._places:
            if leaf in vars(layer):
                layer._parameters[leaf] = vars(layer).pop(leaf)

    def _hide(self) -> None:
        for layer, leaf in self._places:
            if leaf in layer._parameters:
                vars(layer)[leaf] = layer._parameters.pop(leaf)

    def _tie_and_hide(self, *args: Any, **kwargs: Any) -> None:
        """Tying makes a head's weight a parameter again, which transformers 4 would then fill with random numbers."""
        self._tying.__wrapped__(*args, **kwargs)
        self._hide()


class PackedLoading:
    """Takes the packed layers out of transformers' hands while it loads the rest of a model."""

    def __init__(
        self,
        recipe_for: Callable[[nn.Module, Tensors], Recipe],
        device_of: Callable[[str], torch.device],
        main_device: torch.device,
    ) -> None:
        self._recipe_for, self._device_of, self._main_device = recipe_for, device_of, main_device

    def divert(self, model: nn.Module, tensors: Tensors) -> dict[str, Callable[[], Tensor]]:
        """Returns what transformers is to load."""
        self._recipe = self._recipe_for(model, tensors)
        self._hidden = HiddenWeights(model, packed_weights(model, self._recipe))
        return plain_tensors(self._recipe, tensors)

    @torch.no_grad()
    def finish(self, model: nn.Module, tensors: Tensors) -> None:
        recipe = self._recipe
        self._hidden.show()
        fill_packed_layers(model, recipe, tensors, self._device_of, self._main_device)
        if recipe.tied:
            keep_ties(model)
        make_saveable(model)
        weakref.finalize(model, layers_for_training.hold())


def plain_tensors(recipe: Recipe, tensors: Tensors) -> dict[str, Callable[[], Tensor]]:
    """A reader for each tensor that goes into no packed layer."""
    rest = {name: partial(tensors.__getitem__, name) for name in tensors if name not in recipe.skipped}
    rest |= {each.name: partial(each.read, tensors) for each in recipe.assembled}
    expanded = by_name(recipe.expanded)
    return rest | {name: partial(_expanded, parts, tensors) for name, parts in expanded.items()}


def fill_packed_layers(
    model: nn.Module,
    recipe: Recipe,
    tensors: Tensors,
    device_of: Callable[[str], torch.device],
    main_device: torch.device,
) -> None:
    for name in logging.tqdm(list(recipe.layers), desc="Loading packed weights"):
        layer: Any = model.get_submodule(name)
        device = device_of(name)
        holders = recipe.pack(model, name, device)
        for holder, part in zip(holders, recipe.layers[name], strict=True):
            if device != _META:  # another process has it
                _fill(holder.packed, part, tensors, main_device)
        if name in recipe.unpacked:
            (unpack_experts if is_fused_experts(layer) else PackedLayer.unpack)(layer)


def _fill(target: Packed, part: Part, tensors: Tensors, main_device: torch.device) -> None:
    values: Iterable[Any] = (source.read(tensors) for source in part.sources)
    if len(part.shape) == len(part.sources[0].shape) == 3:  # all the experts in one tensor
        (stack,) = values
        values = stack if isinstance(stack, Tensor) else map(stack.select, range(part.shape[0]))
    rooms = [target] if len(part.shape) == 2 else map(target.select, range(part.shape[0]))
    for room, value in zip(rooms, values, strict=True):
        if isinstance(value, Tensor):
            round_into(room, value, room.codes.device if room.codes.is_cuda else main_device)
            continue
        for own, stored in zip(room[1:], value[1:], strict=True):
            if own is not None:
                own.copy_(stored)


def _expanded(parts: Sequence[StoredMatrix], tensors: Tensors) -> Tensor:
    values = [expand_whole(part.read(tensors), torch.float32) for part in parts]
    if not (rows := [row for part in parts for row in part.rows]):
        return values[0]
    return torch.cat(values, -2).index_select(-2, torch.tensor(rows, device="cpu").argsort())

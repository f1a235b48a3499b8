"""Loads a rank's model, reading only its shard.

transformers builds the whole model, and loads what isn't cut. So its checks, its ties and the buffers that it computes
are those of one device. The weights that are cut are hidden from it, and read afterwards, a slice at a time.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import refusal
from spanwise.quantization.formats.base import Tensors
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.quantization.library import LibraryQuantization
from spanwise.quantization.loading import HiddenWeights, fill_packed_layers, packed_weights
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.scheme import Quantization
from spanwise.sharding.adapters import why_not_cut
from spanwise.sharding.finders import candidates
from spanwise.sharding.packed import indices_of, narrow_recipe
from spanwise.sharding.shard import Held, Shard, narrow_model
from spanwise.sharding.tensors import FullSizeTensors, Selection
from spanwise.utils.dotted_names import join
from spanwise.utils.indexing import take
from spanwise.utils.versions import at_least, installed

_OLDEST_TRANSFORMERS = "5.27"  # for its converters
_LAYER_SPLIT = "leave out --tensor-parallel, which splits it by layers"


def require_sliceable(checkpoint: Checkpoint, quantization: Quantization | None) -> None:
    """Refuse weights of which a rank can't read just its part."""
    if not at_least("transformers", _OLDEST_TRANSFORMERS):
        message = f"--tensor-parallel needs transformers {_OLDEST_TRANSFORMERS}, not {installed('transformers')}."
        raise refusal("version-mismatch", message, "pip install --upgrade transformers")
    if isinstance(quantization, LibraryQuantization):
        message = f"--tensor-parallel can't cut the layers of {quantization.title}, which another library holds."
        raise refusal("quantization", message, f"use the original weights with --quantize, or {_LAYER_SPLIT}")
    can_inspect = checkpoint.adapter_headers.files and installed("peft")  # or the plan says what is missing
    if checkpoint.adapter and can_inspect and (why := why_not_cut(checkpoint)):
        message = f"--tensor-parallel can't cut the adapter {checkpoint.adapter.name}, which {why}."
        raise refusal("model-unsupported", message, f"merge it into its base model with PEFT, or {_LAYER_SPLIT}")


class ShardLoading:
    """Takes the weights that are cut or packed out of transformers' hands, as `PackedLoading` does with the latter.

    `device_of` gives `meta` for what the rank does without, such as a follower's embedding. None of that is read.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        shard: Shard,
        recipe_for: Callable[[nn.Module, Tensors], Recipe],
        device_of: Callable[[str], torch.device],
        main_device: torch.device,
    ) -> None:
        self._checkpoint, self._shard, self._recipe_for = checkpoint, shard, recipe_for
        self._device_of, self._main_device = device_of, main_device
        self.selections: dict[str, Selection] = {}  # of the weights that are cut or untied

    def divert(self, model: Any, tensors: Tensors) -> dict[str, Callable[[], Tensor]]:
        """Returns what transformers is to load."""
        self._recipe = self._recipe_for(model, tensors)
        self._stored = stored = FullSizeTensors(self._checkpoint, model, self._recipe, tensors)
        self.selections = dict(self._select(model, tensors))
        self._untied = self._untie(model)
        packed, weights = packed_weights(model, self._recipe), dict(model.named_parameters(remove_duplicate=False))
        cut = {name for name in self.selections.keys() - packed if name in weights and self._source_of(name)}
        # A conversion may make several weights, of which only some are cut.
        cut |= {name for each in cut for match in stored.sources.get(each, ()) for name in match.names}
        stored.check([*filter(None, map(self._source_of, sorted(cut)))])
        self._dtypes = _dtypes_of(model, sorted(cut))
        hidden = cut | set(filter(self._is_absent, weights))
        self._hidden = HiddenWeights(model, hidden.union(packed))
        left = (match.stored_name for match in stored.matches if not hidden.issuperset(match.names))
        readers = {name: stored.readers[name] for name in left}
        for head, table in self._untied.items():  # some files have a tied weight only under the head's name
            if head in stored.sources and table not in stored.sources and table not in hidden:
                readers[table] = stored.readers[stored.sources[head][0].stored_name]
        return readers

    @torch.no_grad()
    def finish(self, model: Any, tensors: Tensors) -> None:
        self._hidden.show()
        values = {name: self._read(model, name) for name in logging.tqdm(self._dtypes, desc="Loading the shard")}
        narrow_model(model, self._shard)
        for name in packed_weights(model, self._recipe):
            if not (weight := model.get_parameter(name)).numel():  # the layer stays full-size
                values[name] = torch.empty_like(weight, device=self._device_of(name))
        for name, value in values.items():
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, nn.Parameter(value, requires_grad=value.is_floating_point()))
        recipe = narrow_recipe(self._recipe, model, self.selections, tensors, self._main_device)
        views = {head: table for head, table in self._packed_ties() if head in recipe.layers}
        recipe = replace(recipe, layers={name: parts for name, parts in recipe.layers.items() if name not in views})
        fill_packed_layers(model, recipe, tensors, self._device_of, self._main_device)
        for head, table in views.items():
            first, last = self.selections[f"{head}.weight"].indices[[0, -1]].tolist()
            matrix = model.get_submodule(table).packed.map(Tensor.detach)
            PackedLinear.convert(model.get_submodule(head), matrix.narrow(first, last + 1))

    def _select(self, model: Any, tensors: Tensors) -> Iterator[tuple[str, Selection]]:
        rules = candidates(model, list(self._shard["modules"]))
        for module, part in self._shard["modules"].items():
            held = Held(rules[module][part["rule"]], self._shard["rank"], part["bounds"])
            for split, units in zip(held.rule.splits, held.ranges, strict=True):
                for name, index in indices_of(model, self._recipe, tensors, module, split, units).items():
                    shape = tuple(attrgetter(join(module, name))(model).shape)
                    yield join(module, name), Selection(split.cuts[name].dim % len(shape) - len(shape), index, shape)

    def _untie(self, model: Any) -> dict[str, str]:
        """Keep transformers from tying the weights that will differ from their sources. Returns those sources."""
        ties = model.all_tied_weights_keys
        for name, source in ties.items():
            if (source in self.selections or self._is_absent(source)) and not self._is_absent(name):
                self.selections.setdefault(name, Selection.all_of(model.get_parameter(name).shape))
        return {name: ties.pop(name) for name in self.selections.keys() & ties.keys()}

    def _source_of(self, name: str) -> str | None:
        """The weight that the files have for this one. transformers too prefers a tied weight's own values."""
        return next((each for each in (name, self._untied.get(name)) if each in self._stored.sources), None)

    def _read(self, model: Any, name: str) -> Tensor:
        whole, source, dtype = model.get_parameter(name), self._source_of(name), self._dtypes[name]
        selection, device = self.selections.get(name) or Selection.all_of(whole.shape), self._device_of(name)
        assert source
        if not len(selection.indices):
            return torch.empty_like(whole.narrow(selection.dim, 0, 0), dtype=dtype, device=device)
        table = model.get_parameter(self._untied.get(name, name))
        if (table.device, table.dtype) == (device, dtype):  # the embedding is here, and may have these very rows
            if not table.untyped_storage().resizable():  # it is still mapped from its file
                table.data = table.data.clone()
            rows = take(table.detach(), selection.dim, selection.indices)
            if source != name or torch.equal(rows.cpu(), self._stored.read(name, selection, dtype).to(dtype)):
                return rows
        value = self._stored.read(source, selection, dtype)
        return value.to(device, dtype, memory_format=torch.contiguous_format, copy=True)

    def _packed_ties(self) -> Iterator[tuple[str, str]]:
        """Each untied layer that can use rows of its packed embedding. A kernel for the CPU may rearrange codes."""
        for table in self._recipe.tied.keys() - self._recipe.unpacked:
            device = self._device_of(table)
            for head in self._recipe.tied[table] if device.type == "cuda" else ():
                if f"{head}.weight" in self.selections and self._device_of(head) == device:
                    yield head, table

    def _is_absent(self, name: str) -> bool:
        return self._device_of(name).type == "meta"


def _dtypes_of(model: Any, names: Iterable[str]) -> dict[str, torch.dtype]:
    """As transformers chooses them. It keeps some weights in float32."""
    plan = model._get_dtype_plan(model.dtype)
    patterns = {re.compile(pattern.replace("*", ".*")): dtype for pattern, dtype in plan.items()}
    return {
        name: next((dtype for each, dtype in patterns.items() if each.search(name)), model.get_parameter(name).dtype)
        for name in names
    }

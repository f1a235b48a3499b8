"""Reads a rank's slices of full-size weights, under whatever names and in whatever pieces the files have them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.checkpoint.gguf.model import read_slice
from spanwise.checkpoint.headers import StoredTensor
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.unmatched import other_config
from spanwise.checkpoint.weights import WeightMatch, check_fit, match_weights
from spanwise.findings import raise_errors, refusal
from spanwise.quantization.formats.base import Tensors, by_name, whole_shape
from spanwise.quantization.loading import plain_tensors
from spanwise.quantization.recipe import Recipe
from spanwise.utils.indexing import take


class Selection(NamedTuple):
    """A rank's part of a tensor."""

    dim: int  # from the end
    indices: Tensor
    shape: tuple[int, ...]  # of the whole tensor

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Selection":
        return cls(-len(shape), torch.arange(shape[0], device="cpu"), tuple(shape))

    @property
    def is_all(self) -> bool:
        return torch.equal(self.indices, torch.arange(self.shape[self.dim], device="cpu"))


class FullSizeTensors:
    """A checkpoint's tensors that go into no packed layer, matched to a model that is still whole."""

    def __init__(self, checkpoint: Checkpoint, model: Any, recipe: Recipe, tensors: Tensors) -> None:
        self._checkpoint, self._model, self._tensors = checkpoint, model, tensors
        self.readers: dict[str, Callable[[], Tensor]] = plain_tensors(recipe, tensors)
        computed = {name: whole_shape(parts) for name, parts in by_name(recipe.expanded).items()}
        computed |= {each.name: each.shape_in_model for each in recipe.assembled}
        known: Mapping[str, Any] = checkpoint.gguf.headers.tensors if checkpoint.gguf else tensors
        self._computed = computed.keys()
        shapes = {name: computed.get(name) or tuple(known[name].shape) for name in self.readers}
        self.matches = match_weights(checkpoint, model, {name: StoredTensor(shapes[name], "", 0) for name in shapes})
        self.sources: dict[str, list[WeightMatch]] = defaultdict(list)  # of each weight that the files have
        for match in self.matches:
            for name in match.names:
                self.sources[name].append(match)
        self.sources = dict(self.sources)

    def check(self, names: Sequence[str]) -> None:
        """What transformers would find wrong with these weights, which it doesn't get to see."""
        matches = {match.stored_name: match for name in names for match in self.sources[name]}
        raise_errors(check_fit(self._checkpoint, self._model.state_dict(), list(matches.values())))

    def read(self, name: str, selection: Selection, dtype: torch.dtype) -> Tensor:
        """On the host, perhaps as a view of a file. Only splitting, joining or expanding it reads more."""
        (dim, index, shape), matches = selection, self.sources[name]
        first = matches[-1]
        if not first.converted and first.stored_name not in self._computed:
            self._require_shape(name, first.stored.shape, shape)
            return read_slice(self._tensors, first.stored_name, dim, index)
        if first.transposed and first.stored_name not in self._computed:
            self._require_shape(name, first.stored.shape, (*shape[:-2], shape[-1], shape[-2]))
            return read_slice(self._tensors, first.stored_name, {-1: -2, -2: -1}.get(dim, dim), index).mT
        if first.expert is not None and dim == -len(shape):
            experts = set(index.tolist())
            stack = self._converted(name, [match for match in matches if match.expert in experts], dtype)
            self._require_shape(name, tuple(stack.shape), (len(index), *shape[1:]))
            return stack
        whole = self._converted(name, matches, dtype) if first.converted else self.readers[first.stored_name]()
        self._require_shape(name, tuple(whole.shape), shape)
        return take(whole, dim, index)

    def _converted(self, name: str, matches: Sequence[WeightMatch], dtype: torch.dtype) -> Tensor:
        steps = [(match, *match.converter) for match in matches if match.converter]
        converter, target = deepcopy(steps[0][1]), matches[0].names[0]
        for match, _, pattern in steps:
            converter.add_tensor(target, match.stored_name, pattern, self.readers[match.stored_name]().to(dtype))
        value = converter.convert(target, model=self._model, config=self._model.config)[name]
        return value[0] if isinstance(value, list) else value

    def _require_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            message = f"the files make {name} {list(found)}, where the config calls for {list(wanted)}."
            raise refusal("checkpoint-damaged", message, f"copy the weights again, or {other_config(self._checkpoint)}")

"""Quantization in Spanwise's own packed layers: of a checkpoint that has a reader, or while loading."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from spanwise.checkpoint.gguf.model import read_slice
from spanwise.checkpoint.headers import StoredTensor
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.weights import WeightMatch, match_weights
from spanwise.findings import Finding, refusal
from spanwise.hardware.gpus import Gpu
from spanwise.kernels.packed.layout import Packing
from spanwise.quantization.expert_pieces import assemble, gate_and_up, place_by_name
from spanwise.quantization.formats.base import Contents, Format, StoredMatrix, Tensors, by_name, whole_shape
from spanwise.quantization.layers.embedding import is_packable_embedding
from spanwise.quantization.layers.experts import is_fused_experts, is_interleaved
from spanwise.quantization.linear import is_linear
from spanwise.quantization.recipe import Part, Recipe, as_matched, assign, can_pack, shapes_of
from spanwise.quantization.rounding import PACKINGS
from spanwise.quantization.scheme import Quantization
from spanwise.quantization.targets import (
    heads_of,
    is_listed,
    is_router,
    kept_in_float32,
    language_blocks,
    layers_in,
    needs_full_size,
)
from spanwise.utils.dotted_names import parents_of

Blocks = Mapping[str, nn.Module]
_LOW_RANK = re.compile(r"\.lora_(embedding_)?[AB]\b")
_SHARE_IN_8_BITS = 1 / 12  # of a block's weights, at most


@dataclass(frozen=True, eq=False)
class PackedCheckpoint(Quantization):
    format: Format
    contents: Contents
    expands: bool = False  # the user has asked for full-size weights

    @property
    def is_expanded(self) -> bool:
        return self.expands

    def check(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        return iter(self.contents.findings)

    def recipe(self, checkpoint: Checkpoint, model: Any, blocks: Blocks) -> tuple[Recipe, list[WeightMatch]]:
        """Also returns the matches of the unquantized checkpoint that this one stands for."""
        matrices = by_name(self.contents.matrices)
        tensors = {name: StoredTensor(whole_shape(parts), checkpoint.dtype, 0) for name, parts in matrices.items()}
        expected = model.state_dict()
        matches = match_weights(checkpoint, model, tensors | self.contents.others)
        tied = _embeddings(model, {match.names[0] for match in matches})
        experts = {name: module for name, module in model.named_modules() if is_fused_experts(module)}
        matrices |= self._for_interleaved(
            {name for name in experts if is_interleaved(experts[name])}, matches, matrices
        )
        if matches:
            pairs = [(match, matrix) for match in matches for matrix in matrices.get(match.stored_name, ())]
            embeddings = {name: model.get_submodule(name) for name in tied}
            layers = assign(layers_in(model, {"": model}, _is_packable) | embeddings, pairs)
        else:
            layers = _from_config(model, blocks, self.format.expected)
        packed = _source_names(layers)
        assembled = assemble(experts, [match for match in matches if match.stored_name not in packed], matrices)
        taken = packed | {name for each in assembled for name in each.stored_names}
        # Files may have matrices that the model has no use for, such as those of a head for speculation.
        wanted = {match.stored_name for match in matches if match.names[0] in expected} - taken
        plain = {match.stored_name for match in matches} - matrices.keys() - taken
        # AutoGPTQ gives each layer a bias, of zeros where the model has none. transformers would report each one.
        plain -= {m.stored_name for m in matches if m.names[0].endswith(".bias") and m.names[0] not in expected}
        recipe = Recipe(
            layers,
            expanded=[matrix for name, parts in matrices.items() if name in wanted for matrix in parts],
            unpacked=frozenset(layers) if self.expands else _adapted(checkpoint, model, layers),
            skipped=frozenset(checkpoint.headers.tensors.keys() - plain),
            tied={name: others for name, others in tied.items() if others and name in layers},
            assembled=assembled,
        )
        return recipe, as_matched(recipe, model, matches)

    def _for_interleaved(
        self, layers: Container[str], matches: Sequence[WeightMatch], matrices: Mapping[str, Sequence[StoredMatrix]]
    ) -> dict[str, list[StoredMatrix]]:
        """For experts whose gates and up projections take turns: the parts of the stacks that have them as halves."""
        if not self.format.separates_gates and any(place_by_name(layers, match) for match in matches):
            message = (
                "llm-compressor 0.12 and 0.13 store a mix of each expert's gate and up projection under the name of "
                "either, and the files don't say whether one of them wrote this checkpoint."
            )
            raise refusal("quantization", message, "quantize it again with llm-compressor 0.14 or later")
        stacks = (match.stored_name for match in matches if match.names[0].rpartition(".")[0] in layers)
        return {name: gate_and_up(each) for name in stacks for each in matrices.get(name, ()) if each.in_halves}


@dataclass(frozen=True, eq=False)
class PackedWhileLoading(Quantization):
    packing: Packing

    def recipe(self, checkpoint: Checkpoint, model: Any, blocks: Blocks, matches: Sequence[WeightMatch]) -> Recipe:
        kept = kept_in_float32(model)
        layers = _from_config(model, blocks, lambda name: None if is_listed(name, kept) else self.packing)
        for name, head in {} if checkpoint.pooling else heads_of(model).items():
            if not (is_listed(name, kept) or needs_full_size(model, name)):
                layers[name] = [Part(PACKINGS["8bit"], shape) for shape in shapes_of(head)]
        adapted = _adapted(checkpoint, model, layers)
        layers = {name: parts for name, parts in layers.items() if name not in adapted}
        if matches:
            pairs = [(match, _FullSize.of(match, self.packing)) for match in matches if len(match.stored.shape) > 1]
            layers = assign({name: model.get_submodule(name) for name in layers}, pairs)
        for name in [*_smallest(layers, blocks), *layers.keys() & heads_of(model).keys()]:
            layers[name] = [replace(part, packing=PACKINGS["8bit"]) for part in layers[name]]
        return Recipe(layers, unpacked=adapted, skipped=frozenset(_source_names(layers)), rounds=True)


class _FullSize(StoredMatrix):
    @classmethod
    def of(cls, match: WeightMatch, packing: Packing) -> StoredMatrix:
        parts = {"weights": match.stored_name}
        return cls(match.stored_name, match.stored.shape, packing, parts, _as_stored, oriented=False, crop=_crop)

    def transposed(self) -> StoredMatrix:
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return replace(self, shape=shape, decode=lambda _, parts: parts["weights"].mT, crop=None)


def _as_stored(matrix: StoredMatrix, parts: Tensors) -> Tensor:
    return parts["weights"]


def _crop(matrix: StoredMatrix, tensors: Tensors, dim: int, index: Tensor) -> Tensor:
    return read_slice(tensors, matrix.name, dim, index)


def _is_packable(module: nn.Module) -> bool:
    return is_linear(module) or is_fused_experts(module)


def _embeddings(model: nn.Module, stored: Container[str]) -> dict[str, list[str]]:
    """The embeddings that can stay packed, each with the layers that are tied to it and have no `stored` weight."""
    names_of = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names_of[weight].append(name)

    def can_share(name: str) -> bool:
        layer = model.get_submodule(name.rpartition(".")[0])
        return name.endswith(".weight") and (type(layer) is nn.Linear or is_packable_embedding(layer))

    found = {}
    for path, layer in model.named_modules():
        if is_packable_embedding(layer) and (names := names_of[layer.weight]):
            others = [name for name in names if name != f"{path}.weight"]
            is_alias = any(model.get_submodule(name.rpartition(".")[0]) is layer for name in others)
            if not is_alias and all(can_share(name) and name not in stored for name in others):
                found[path] = [name.removesuffix(".weight") for name in others]
    return found


def _from_config(model: Any, blocks: Blocks, packing_of: Callable[[str], Packing | None]) -> dict[str, Sequence[Part]]:
    """The layers that a quantizer would take. Settings know fused experts by the names of each expert's layers."""
    layers: dict[str, Sequence[Part]] = {}
    for name, layer in layers_in(model, language_blocks(blocks), _is_packable).items():
        packing = packing_of(f"{name}.0.down_proj" if is_fused_experts(layer) else name)
        if packing and can_pack(packing, layer) and not is_router(name, layer):
            layers[name] = [Part(packing, shape) for shape in shapes_of(layer)]
    return layers


def _smallest(layers: Mapping[str, Sequence[Part]], blocks: Blocks) -> Iterator[str]:
    """Each block's smallest layers, such as those of shared keys and values, which do harm out of all proportion.

    Layers of one size are taken together or not at all.
    """
    by_block: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, parts in layers.items():
        for block in parents_of([name]) & blocks.keys():
            by_block[block][sum(math.prod(part.shape) for part in parts)].append(name)
    for by_size in by_block.values():
        room = _SHARE_IN_8_BITS * sum(size * len(names) for size, names in by_size.items())
        for size, names in sorted(by_size.items()):
            if size * len(names) <= room:
                room -= size * len(names)
                yield from names


def _source_names(layers: Mapping[str, Sequence[Part]]) -> set[str]:
    return {source.name for parts in layers.values() for part in parts for source in part.sources}


def _adapted(checkpoint: Checkpoint, model: Any, layers: Mapping[str, object]) -> frozenset[str]:
    """The layers that the adapter needs at full size.

    PEFT adapts fused experts by adding to their weights. A plain LoRA works on a packed head, but an adapter may also
    bring a whole head, or an embedding with more rows.
    """
    if not checkpoint.adapter:
        return frozenset()
    experts = [name for name in layers if is_fused_experts(model.get_submodule(name))]
    adapted = {name for name in experts if checkpoint.adapter_weights(name)}
    tables = layers.keys() & heads_of(model).keys()
    tables |= {name for name in layers if isinstance(model.get_submodule(name), nn.Embedding)}
    if tables:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        names = tables | {name for name, each in model.named_modules() if each in ends}
        if not all(_LOW_RANK.search(weight) for name in names for weight in checkpoint.adapter_weights(name)):
            adapted |= tables
    return frozenset(adapted)

"""Fused experts that a quantizer has stored otherwise than the model holds them, with no rule in transformers.

Quantizers know only linear layers, so they give each expert its own. Matrices that stay packed are `recipe`'s business.
The rest is put together here: the biases, and the weights that end up full-size.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.checkpoint.weights import WeightMatch
from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.plain import expand_whole
from spanwise.quantization.formats.base import StoredMatrix, Tensors
from spanwise.quantization.layers.experts import has_inputs_first, is_interleaved, weight_names

SECOND = 2  # the number of an expert's second weight among its parts, after the gate and the up projection
# Quantizers write each expert's matrices under these names, even where the unquantized model has others.
_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": SECOND, "w2": SECOND}
_OF_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})\.(weight|bias)")
_ALL = slice(None)


class Place(NamedTuple):
    layer: str
    part: int
    expert: int
    is_bias: bool


class _Piece(NamedTuple):
    experts: int | slice
    rows: slice
    source: StoredMatrix | str  # or the name of a plain tensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Assembled:
    """A full-size weight or bias of fused experts."""

    name: str  # in the model
    shape: tuple[int, ...]  # as (experts, outputs) or (experts, outputs, inputs)
    inputs_first: bool  # in the model
    pieces: Sequence[_Piece]

    @property
    def stored_names(self) -> list[str]:
        return [piece.source if isinstance(piece.source, str) else piece.source.name for piece in self.pieces]

    @property
    def shape_in_model(self) -> tuple[int, ...]:
        return (self.shape[0], *self.shape[:0:-1]) if self.inputs_first else self.shape

    @property
    def expands(self) -> bool:
        return any(isinstance(piece.source, StoredMatrix) for piece in self.pieces)

    @property
    def is_whole(self) -> bool:
        """Whether the pieces have the right shapes, and leave no gap."""
        room, filled = torch.empty(self.shape, device="meta"), torch.zeros(self.shape[:2], device="cpu")
        for experts, rows, _, shape in self.pieces:
            if (isinstance(experts, int) and experts >= len(room)) or room[experts, rows].shape != shape:
                return False
            filled[experts, rows] += 1
        return bool((filled == 1).all())

    def read(self, tensors: Tensors) -> Tensor:
        whole = torch.empty(self.shape_in_model, dtype=torch.float32, device="cpu")
        for experts, rows, source, _ in self.pieces:
            values = tensors[source] if isinstance(source, str) else expand_whole(source.read(tensors), torch.float32)
            (whole.mT if self.inputs_first else whole)[experts, rows] = values
        return whole


def place_by_name(layers: Container[str], match: WeightMatch) -> Place | None:
    """For a tensor of one expert. llm-compressor 0.10 and 0.11 keep the experts in a list inside their module."""
    for found in filter(None, map(_OF_ONE_EXPERT.fullmatch, (match.names[0], match.stored_name))):
        for layer in (found[1], found[1].removesuffix(".experts")):
            if layer in layers:
                return Place(layer, _PARTS[found[3]], int(found[2]), found[4] == "bias")
    return None


def gate_and_up(stack: StoredMatrix) -> list[StoredMatrix]:
    """The halves of a stack, as the parts of a weight that interleaves them."""
    experts, rows, columns = stack.shape
    half = rows // 2

    def decode(matrix: StoredMatrix, parts: Tensors) -> Packed:
        start = matrix.rows[0] * half
        return stack.decode(stack, parts).narrow(start, start + half)

    halved = replace(stack, shape=(experts, half, columns), decode=decode, crop=None)
    return [replace(halved, rows=tuple(range(n, rows, 2))) for n in (0, 1)]


def assemble(
    layers: Mapping[str, Any], matches: Sequence[WeightMatch], matrices: Mapping[str, Sequence[StoredMatrix]]
) -> list[Assembled]:
    """What can be made of these tensors, which no packed layer takes, for these fused experts."""
    pieces: dict[tuple[str, str], list[_Piece]] = defaultdict(list)
    for match in (each for each in matches if not each.converted):
        for layer, leaf, piece in _pieces_in(layers, match, matrices.get(match.stored_name, ())):
            pieces[layer, leaf].append(piece)
    found = []
    for (layer, leaf), own in pieces.items():
        if (tensor := getattr(layers[layer], leaf, None)) is not None:  # AutoGPTQ gives every layer a bias
            inputs_first = tensor.dim() == 3 and has_inputs_first(layers[layer])
            shape = tuple((tensor.mT if inputs_first else tensor).shape)
            found.append(Assembled(f"{layer}.{leaf}", shape, inputs_first, own))
    return [each for each in found if each.is_whole]


def _pieces_in(
    layers: Mapping[str, Any], match: WeightMatch, matrices: Sequence[StoredMatrix]
) -> Iterator[tuple[str, str, _Piece]]:
    """Each with its layer, and the name of the weight or bias there."""
    layer, _, leaf = match.names[0].rpartition(".")
    if layer in layers and has_inputs_first(layers[layer]):  # a whole stack, which only has to be turned
        for matrix in (each for each in matrices if each.oriented):
            rows = _rows_of(layers[layer], min(matrix.rows[0], 1)) if matrix.rows else _ALL
            yield layer, leaf, _Piece(_ALL, rows, matrix, matrix.shape)
    elif place := place_by_name(layers, match):
        experts = layers[place.layer]
        leaf = weight_names(experts)[place.part == SECOND]
        rows = _rows_of(experts, place.part) if leaf == "gate_up_proj" else _ALL
        piece = _Piece(place.expert, rows, matrices[0] if matrices else match.stored_name, match.stored.shape)
        yield place.layer, f"{leaf}_bias" if place.is_bias else leaf, piece


def _rows_of(experts: Any, part: int) -> slice:
    """The outputs of the gate, which is part 0, or of the up projection."""
    if is_interleaved(experts):
        return slice(part, None, 2)
    half = experts.gate_up_proj.shape[-1 if has_inputs_first(experts) else 1] // 2
    return slice(part * half, (part + 1) * half)

"""The quantized matrices of a GGUF file, as one more stored format."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from gguf import LlamaFileType
from torch import Tensor

from spanwise.checkpoint.gguf.model import ORDER, GgufModel
from spanwise.checkpoint.gguf.weight import Region, Weight, within
from spanwise.checkpoint.headers import StoredTensor
from spanwise.findings import Finding, listing, refusal
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.formats import ggml
from spanwise.quantization.formats.base import COLUMNS, Contents, Format, StoredMatrix, Tensors

_NOTABLE = 1 / 100  # of the weights' bytes


class Gguf(Format):
    def __init__(self, model: GgufModel) -> None:
        super().__init__({"quant_method": "gguf"})
        self._model = model
        self.title = f"GGUF {_name_of(model)}"

    def scan(self, tensors: Mapping[str, StoredTensor]) -> Contents:
        weights = self._model.weights
        matrices = [self._matrix(name) for name, weight in weights.items() if weight.is_quantized]
        matrices += [self._part(name, *part) for name, weight in weights.items() for part in weight.parts]
        others = {name: tensors[name] for name, weight in weights.items() if not (weight.is_quantized or weight.parts)}
        return Contents(matrices, others, list(self._check_expanded(tensors)))

    def _matrix(self, name: str) -> StoredMatrix:
        weight = self._model.weights[name]
        packing = replace(self._packing(name, weight), reordered=weight.order is not None)
        parts = {"blocks": name} | ({"order": name + ORDER} if packing.reordered else {})

        def decode(matrix: StoredMatrix, parts: Tensors) -> Packed:
            packed = _packed(weight, parts["blocks"])._replace(packing=matrix.packing)
            return packed._replace(order=parts["order"].int()) if "order" in parts else packed

        return StoredMatrix(name, weight.shape, packing, parts, decode, order=weight.order, crop=partial(_crop, weight))

    def _part(self, name: str, part: Weight, rows: Tensor) -> StoredMatrix:
        def decode(matrix: StoredMatrix, parts: Tensors) -> Packed:
            return _packed(part, part.read(None))

        packing, crop = self._packing(name, part), partial(_crop, part)
        return StoredMatrix(name, part.shape, packing, {}, decode, rows=tuple(rows.tolist()), crop=crop)

    def _packing(self, name: str, weight: Weight) -> Packing:
        if weight.type.name not in ggml.PACKINGS:
            message = f"{self._model.stored_names[name]} has the type {weight.type.name}, which isn't read."
            raise refusal("quantization", message, "use another quantization of the model, such as Q4_K_M")
        return ggml.PACKINGS[weight.type.name]

    def _check_expanded(self, tensors: Mapping[str, StoredTensor]) -> Iterator[Finding]:
        weights = self._model.weights.items()
        sizes = {name: tensors[name].size for name, each in weights if each.expanded_from and not each.parts}
        if sum(sizes.values()) > _NOTABLE * sum(each.size for each in tensors.values()):
            names = listing(self._model.stored_names[name] for name in sizes)
            message = f"{names} can't stay packed in this model's layout. They are expanded, and are planned so."
            yield Finding("quantization", message, severity="warning")


def _packed(weight: Weight, blocks: Tensor) -> Packed:
    packed = ggml.read_blocks(weight.type.name, blocks)
    return packed._replace(super_scales=weight.scales.floats()) if weight.scales else packed


def _crop(weight: Weight, matrix: StoredMatrix, tensors: Tensors, dim: int, index: Tensor) -> Packed:
    region = Region(dim, index)
    packed = ggml.read_blocks(weight.type.name, weight.read(None, region))._replace(packing=matrix.packing)
    if weight.scales:
        packed = packed._replace(super_scales=within(weight.scales.floats(), None if dim == COLUMNS else region))
    return packed if weight.order is None else packed._replace(order=weight.order.int())


def _name_of(model: GgufModel) -> str:
    """The name that its user knows, such as Q4_K_M, which is a mix of types. Failing that, its commonest type."""
    stated = model.header.metadata.get("general.file_type")
    names = (each.name.removeprefix("MOSTLY_") for each in LlamaFileType if each == stated)
    return next((name for name in names if name.endswith(("_XS", "_S", "_M", "_L"))), model.types[0])

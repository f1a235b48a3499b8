"""Packed products and experts on Ampere and later: the Triton kernel as PyTorch ops. Triton is imported late."""

from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.hardware.attention import AMPERE
from spanwise.hardware.cards import known_card
from spanwise.hardware.gpus import reported_peaks
from spanwise.hardware.roofline import Peaks
from spanwise.kernels.ops import define_triton_op
from spanwise.kernels.packed import cuda, plain
from spanwise.kernels.packed.fast import FastKernel, Product, Stack
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.kernels.packed.routing import ByExpert, Routing
from spanwise.kernels.packed.tiling import MOST_EXPERTS, TILES, Tiling, run_of, tile_product

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FULL_SIZE, _TRANSPOSED = "full-size", "transposed"  # in place of a packing's name
_SMALL = 2**20  # weights. Up to this many, a second launch takes longer than cuBLAS saves
_EXPANDING_SHARE = 0.25  # of a product's time. With less, cuBLAS's lead over a fused product should make up for it


class TritonProduct(FastKernel):
    name = "the Triton kernel"
    proof_rows = (1, 3, 9, 17, 33, 65)
    proof_tokens = (1, 2, 5, 9, 17, 33)
    routes = True

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return run_of(matrix.packing, matrix.columns) > 0 and _takes(matrix.codes, dtype)

    def runs_full_size(self, stack: Tensor) -> bool:
        return _takes(stack, stack.dtype) and (stack.is_contiguous() or stack.mT.is_contiguous())

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        if len(inputs) > TILES[-1].inputs and (expanded := self.for_many_rows(matrix)):
            card = torch.cuda.get_device_properties(inputs.device)
            if len(inputs) >= rows_to_expand(_known_peaks(card.name) or reported_peaks(card), inputs.dtype.itemsize):
                return expanded(inputs, matrix)
        return _multiply(matrix.in_column_order(inputs), matrix)

    def for_many_rows(self, matrix: Packed) -> Product | None:
        is_large = matrix.rows * matrix.columns > _SMALL
        return cuda.expanded_product if is_large and cuda.takes(matrix.packing, matrix.columns) else None

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        inputs = routing.in_column_order(inputs, stack.order if isinstance(stack, Packed) else None)
        if routing.tokens == 1:  # its experts differ, so there is nothing to sort
            return _multiply(inputs, stack, ids=routing.ids)
        return _multiply(inputs, stack, None, *routing.by_expert)


def rows_to_expand(peaks: Peaks, itemsize: int) -> float:
    """From this many rows of inputs, the weights are expanded in one pass for cuBLAS."""
    expanding = (itemsize + 1) / (1e9 * peaks.bandwidth)  # seconds for each weight
    multiplying = 2 / (1e12 * (peaks.float16 if itemsize == 2 else peaks.float32))  # and for each weight and row
    return expanding / (_EXPANDING_SHARE * multiplying)


@cache
def _known_peaks(name: str) -> Peaks | None:
    return card.peaks if (card := known_card(name)) else None


def _takes(weights: Tensor, dtype: torch.dtype) -> bool:
    on_gpu = weights.is_cuda and torch.cuda.get_device_capability(weights.device) >= AMPERE
    is_usual = dtype in _DTYPES and weights.shape[:-2].numel() <= MOST_EXPERTS
    return on_gpu and is_usual and find_spec("triton") is not None


def _multiply(
    inputs: Tensor, matrix: Stack, ids: Tensor | None = None, pairs: Tensor | None = None, starts: Tensor | None = None
) -> Tensor:
    if isinstance(matrix, Packed):
        planes, packing, columns = matrix.map(Tensor.contiguous).planes, matrix.packing.name, matrix.columns
    else:
        planes, packing = ([matrix], _FULL_SIZE) if matrix.is_contiguous() else ([matrix.mT], _TRANSPOSED)
        columns = matrix.shape[-1]
    device = (matrix.codes if isinstance(matrix, Packed) else matrix).device
    if inputs.shape[1] != columns:
        raise RuntimeError(f"inputs of {inputs.shape[1]} columns can't be multiplied by a matrix of {columns}")
    if inputs.device != device:  # Triton would follow a pointer into another GPU's memory
        raise RuntimeError(f"inputs on {inputs.device} and a matrix on {device} aren't on one GPU")
    processors = torch.cuda.get_device_properties(inputs.device).multi_processor_count
    output = _packed_product(inputs.contiguous(), ids, pairs, starts, planes, packing, processors)
    return output if output.dim() == 2 else _add_splits(output, inputs.dtype)


class _Call(NamedTuple):
    """The op's arguments, put together again."""

    inputs: Tensor
    matrix: Stack
    routed: ByExpert | Tensor | None  # sorted pairs, or else each one's expert
    tiling: Tiling
    count: int  # type: ignore[assignment]
    rows: int

    @classmethod
    def of(cls, inputs: Tensor, ids: Any, pairs: Any, starts: Any, planes: list[Any], *rest: Any) -> "_Call":
        packing, processors = rest
        codes = planes[0].mT if packing == _TRANSPOSED else planes[0]
        matrix: Stack = codes if packing in (_FULL_SIZE, _TRANSPOSED) else Packed.of(Packing.named(packing), planes)
        routed, rows = ids if pairs is None else ByExpert(pairs, starts), codes.shape[-2]
        count = next(each for each in (ids, pairs, inputs) if each is not None).shape[0]
        experts = 0 if routed is None else count if pairs is None else codes.shape[0]  # that may have a tile
        bits = matrix.packing.bits if isinstance(matrix, Packed) else 8 * codes.itemsize
        tiling = tile_product(count, rows, inputs.shape[1], bits, inputs.dtype, processors, experts)
        return cls(inputs, matrix, routed, tiling, count, rows)

    def new_output(self) -> Tensor:
        """The product, or else each split's sums."""
        if self.tiling.splits == 1:
            return self.inputs.new_empty(self.count, self.rows)
        return self.inputs.new_empty(self.tiling.splits, self.count, self.rows, dtype=torch.float32)


def _launch(*arguments: Any) -> Tensor:
    from spanwise.kernels.packed import triton_kernel

    call = _Call.of(*arguments)
    triton_kernel.launch(call.inputs, call.matrix, call.routed, call.tiling, output := call.new_output())
    return output


def _plainly(*arguments: Any) -> Tensor:
    inputs, matrix, routed, tiling, *_ = call = _Call.of(*arguments)
    if isinstance(routed, Tensor):
        routed = Routing(routed[None], len(matrix.codes if isinstance(matrix, Packed) else matrix)).by_expert
    if routed:
        product = plain.sorted_product(inputs, matrix, routed)
    else:
        assert isinstance(matrix, Packed)
        product = plain.product(inputs, matrix)
    if tiling.splits == 1:
        return product
    sums = call.new_output().zero_()
    sums[0] = product
    return sums


def _bytes_read(*arguments: Any) -> int:
    """Each tile of inputs reads a whole matrix. The tiles of rows share the inputs through the GPU's cache."""
    inputs, matrix, routed, tiling, *_ = _Call.of(*arguments)
    parts: Any = matrix.planes if isinstance(matrix, Packed) else (matrix,)
    stored = sum(part.nbytes for part in parts if part is not None)
    if routed is None:
        return inputs.nbytes + tiling.grid[0] * stored
    if isinstance(routed, Tensor):
        return inputs.nbytes + routed.nbytes + int((routed < len(parts[0])).sum()) * stored // len(parts[0])
    counts = routed.starts.diff().tolist()
    tiles = sum(-(-count // tiling.tile.inputs) for count in counts)
    return inputs.nbytes + routed.pairs.nbytes + routed.starts.nbytes + tiles * stored // len(counts)


def _flops(*arguments: Any) -> int:
    call = _Call.of(*arguments)
    return 2 * call.count * call.rows * call.inputs.shape[1]


def _launch_sum(sums: Tensor, dtype: torch.dtype) -> Tensor:
    from spanwise.kernels.packed import triton_kernel

    triton_kernel.launch_sum(sums, output := _new_total(sums, dtype))
    return output


def _new_total(sums: Tensor, dtype: torch.dtype) -> Tensor:
    return sums.new_empty(sums.shape[1:], dtype=dtype)


_packed_product = define_triton_op(
    "packed_product(Tensor inputs, Tensor? ids, Tensor? pairs, Tensor? starts, Tensor?[] planes, str packing, "
    "int processors) -> Tensor",
    _launch,
    lambda *arguments: _Call.of(*arguments).new_output(),
    plain=_plainly,
    flops=_flops,
    bytes_moved=_bytes_read,
)
_add_splits = define_triton_op(
    "add_splits(Tensor sums, ScalarType dtype) -> Tensor",
    _launch_sum,
    _new_total,
    plain=lambda sums, dtype: sums.sum(0).to(dtype),
)

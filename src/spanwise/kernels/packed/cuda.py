"""Packed products and experts in CUDA C: for cards before Ampere, and for later ones where Triton can't launch."""

import math
import struct
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.hardware.attention import AMPERE
from spanwise.kernels import nvrtc
from spanwise.kernels.alignment import aligned
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel, Linear, Product, Stack
from spanwise.kernels.packed.layout import IQ4_VALUES, PLANES, Packed, Packing
from spanwise.kernels.packed.routing import Routing

_PRODUCT, _PARTIALS, _EXPAND = (Path(__file__).with_name(f"cuda_{job}.cu") for job in ("product", "partials", "expand"))
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_VOLTA, _TURING = (7, 0), (7, 5)
_WARP, _WARPS, _THREADS, _BAND, _SLICES = 32, 4, 128, 4, 4  # as in the kernels
_FUSED_TILES = 8  # of inputs. With more, cuBLAS makes up for the pass that expands the weights
_BLOCKS_TO_FILL = 2  # on each multiprocessor, to keep enough loads in flight
_NEARLY = 0.75  # full. To fill the rest would cost more, in a second launch
_PARTIALS_SHARE, _DECODE_ROWS = 0.18, 16  # of the codes' bytes, that partial sums may move for up to so many inputs
_IQ4_WORDS = ",".join(map(hex, struct.unpack("<4I", struct.pack("16b", *IQ4_VALUES))))


def takes(packing: Packing, columns: int) -> bool:
    """A lane loads 16 bytes of a row at once, and finds a scale for every 16 columns."""
    is_in_chunks = not (packing.group % 16 or packing.super_group % 32 or columns * packing.bits % 128)
    return is_in_chunks and packing.code != "blocks"


def has_tensor_cores(name: str, capability: tuple[int, int], dtype: torch.dtype) -> bool:
    """For this dtype. The GTX 16 series and its kin have Turing's instructions, but none of its tensor cores."""
    since = {torch.float16: _VOLTA, torch.bfloat16: AMPERE}.get(dtype)
    lacks_them = any(model in name for model in ("GTX", " MX", " T400", " T500", " T600", " T1000", " T1200", " T2000"))
    return since is not None and capability >= since and not (lacks_them and capability == _TURING)


class CudaProduct(FastKernel):
    """One kernel for dense matrices and for experts, with a variant for each size of its tiles of inputs."""

    routes = True

    def __init__(self, on_tensor_cores: bool) -> None:
        self.on_tensor_cores = on_tensor_cores
        self.name = f"the CUDA kernel for {'tensor' if on_tensor_cores else 'float32'} cores"
        self.tiles = (8, 16, 32) if on_tensor_cores else (1, 4, 8, 16)
        self.most_fused = _FUSED_TILES * self.tiles[-1]
        self.proof_rows = self.proof_tokens = (1, 15, 35) if on_tensor_cores else (1, 3, 7, 19)

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return self._runs_on(matrix.codes.device, dtype) and takes(matrix.packing, matrix.columns)

    def runs_full_size(self, stack: Tensor) -> bool:
        in_order = stack.is_contiguous() or (stack.mT.is_contiguous() and not stack.shape[1] % _BAND)
        return self._runs_on(stack.device, stack.dtype) and in_order and not stack.shape[2] % 8

    def product(self, inputs: Tensor, matrix: Packed, bias: Tensor | None = None) -> Tensor:
        if len(inputs) > self.most_fused:
            output = expanded_product(inputs, matrix)
            return output if bias is None else output.add_(bias)
        inputs, tokens = matrix.in_column_order(inputs), self._tile_for(len(inputs))
        return _OPS[self.on_tensor_cores](inputs, *Weights.of(matrix), bias, None, None, None, tokens)

    def for_many_rows(self, matrix: Packed) -> Product:
        return expanded_product

    def bind(self, matrix: Packed) -> Linear:
        return partial(self._linear, matrix)

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        """Tiles have room for twice the average expert's tokens. One token's experts differ, and need no sorting."""
        inputs = routing.in_column_order(inputs, stack.order) if isinstance(stack, Packed) else inputs
        tokens = self._tile_for(min(routing.tokens, max(2 * len(routing.ids) // routing.experts, 2)))
        choices = (routing.ids, None, None) if routing.tokens == 1 else (None, *routing.by_expert)
        return _OPS[self.on_tensor_cores](inputs, *Weights.of(stack), None, *choices, tokens)

    def _linear(self, matrix: Packed, inputs: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(inputs.dtype)
        return self.product(inputs.reshape(-1, matrix.columns), matrix, bias).view(*inputs.shape[:-1], matrix.rows)

    def _runs_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        if device.type != "cuda" or torch.version.cuda is None or dtype not in _DTYPES:
            return False
        card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        return not self.on_tensor_cores or has_tensor_cores(*card, dtype)

    def _tile_for(self, count: int) -> int:
        return next((size for size in self.tiles if size >= count), self.tiles[-1])


ON_TENSOR_CORES, ON_FLOAT32_CORES = CudaProduct(on_tensor_cores=True), CudaProduct(on_tensor_cores=False)


def expanded_product(inputs: Tensor, matrix: Packed) -> Tensor:
    """`inputs @ matrix.T` by cuBLAS, for many inputs. One pass expands each piece, in the plain path's scratch."""
    inputs, together = matrix.in_column_order(inputs), 128 * matrix.packing.block_rows
    room = plain.piece_size((matrix.rows, matrix.columns), inputs.element_size()) // inputs.element_size()
    if matrix.rows * matrix.columns <= room:
        return inputs @ expand(matrix, inputs.dtype).T
    together = matrix.packing.block_rows if together * matrix.columns > room else together
    step, output = max(room // matrix.columns // together, 1) * together, inputs.new_empty(len(inputs), matrix.rows)
    for start in range(0, matrix.rows, step):
        stop = min(start + step, matrix.rows)
        torch.mm(inputs, expand(matrix.narrow(start, stop), inputs.dtype).T, out=output[:, start:stop])
    return output


def expand(matrix: Packed, dtype: torch.dtype) -> Tensor:
    """What `matrix.expand` gives, in one pass, for one matrix on a GPU whose packing this module `takes`."""
    return _expand_op(*Weights.of(matrix), dtype)


class Weights(NamedTuple):
    """A matrix or a stack as the ops take it. A full-size one has its weights for codes, and no packing."""

    planes: list[Any]
    packing: str  # its name

    @classmethod
    def of(cls, matrix: Stack) -> "Weights":
        if isinstance(matrix, Tensor):
            return cls([matrix, *[None] * (len(PLANES) - 1)], "")
        return cls(matrix.planes, matrix.packing.name)

    @property
    def codes(self) -> Tensor:
        return self.planes[0]

    @property
    def bits(self) -> int:
        return Packing.named(self.packing).bits if self.packing else 8 * self.codes.element_size()

    @property
    def shape(self) -> tuple[int, int]:
        rows, size = self.codes.shape[-2:]
        return rows, size * self.codes.element_size() * 8 // self.bits

    @property
    def is_transposed(self) -> bool:
        return not self.packing and not self.codes.is_contiguous()

    def tensors(self) -> tuple[Tensor | None, ...]:
        codes = self.codes.mT if self.is_transposed else self.codes
        return aligned(codes.contiguous()), *map(_contiguous, self.planes[1:])

    def macros(self, dtype: torch.dtype) -> dict[str, nvrtc.Constant]:
        """The dtypes are the planes' own, which change when a model is cast."""
        packing, scales, zeros, *_, supers = Packing.named(self.packing or Packing("int8").name), *self.planes[1:]
        is_fp8 = packing.scale_dtype == torch.float8_e4m3fn
        return {
            "T": dtype,
            "CODE": packing.code.upper() if self.packing else "FULL_SIZE",
            "SCALE": "none" if scales is None else "e4m3" if is_fp8 else scales.dtype,
            "GROUP": packing.group,
            "BLOCK_ROWS": packing.block_rows,
            "ZEROS": zeros is not None,
            "MINS": packing.mins,
            "SUPER": "none" if supers is None else supers.dtype,
            "SUPER_GROUP": packing.super_group,
            "IQ4_WORDS": _IQ4_WORDS,
        }


def product_kernel(weights: Weights, dtype: torch.dtype, cores: str, tokens: int) -> nvrtc.Kernel:
    """`cores` is a struct of cuda_cores.cuh."""
    tiling = {"TOKENS": tokens, "ROW_WARPS": _row_warps(tokens), "TRANSPOSED": weights.is_transposed}
    return nvrtc.kernel(_PRODUCT, "product", CORES=cores, **tiling, **weights.macros(dtype))


def _row_warps(tokens: int) -> int:
    """Few rows to a block fill the card. With many inputs, more rows must share them, or they outweigh the weights."""
    return max(tokens // 8, 1)


def _span(weights: Weights, tokens: int, inputs: int, blocks: int, multiprocessors: int) -> int:
    """The columns for a block: all, unless too few blocks would leave the card idle. A matrix has so many `inputs`."""
    columns, wanted = weights.shape[1], _BLOCKS_TO_FILL * multiprocessors
    if blocks >= _NEARLY * wanted:
        return columns
    traffic_of_a_split = 2 * torch.float32.itemsize * min(inputs, _DECODE_ROWS)  # for each row
    affordable = max(int(_PARTIALS_SHARE * columns * weights.bits / 8 / traffic_of_a_split), 1)
    step = _WARPS // _row_warps(tokens) * _SLICES * max(128 // weights.bits, 8)
    return math.ceil(columns / min(math.ceil(wanted / blocks), affordable) / step) * step


def _launch_product(on_tensor_cores: bool, inputs: Tensor, *arguments: Any) -> Tensor:
    weights, (bias, ids, pairs, starts, tokens) = Weights(*arguments[:2]), arguments[2:]
    (rows, columns), output = weights.shape, _empty_product(inputs, *arguments)
    count, experts = len(output), weights.codes.shape[:-2].numel()
    if inputs.shape[1] != columns or count % len(inputs) or (bias is not None and bias.shape != (rows,)):
        raise RuntimeError(f"Inputs of {tuple(inputs.shape)}, or their bias, don't suit weights of {(rows, columns)}.")
    card = torch.cuda.get_device_properties(inputs.device)
    tensor_cores = "TuringCores" if (card.major, card.minor) >= _TURING else "VoltaCores"
    kernel = product_kernel(weights, inputs.dtype, tensor_cores if on_tensor_cores else "Float32Cores", tokens)

    # The host doesn't know the experts' shares, so there are tiles for the worst case, and one for each of `ids`.
    tiles = count if ids is not None else min(count, (count - 1) // tokens + experts)
    blocks = tiles * math.ceil(rows / (_WARP * _row_warps(tokens)))
    span = _span(weights, tokens, math.ceil(count / min(experts, tiles)), blocks, card.multi_processor_count)
    splits = math.ceil(columns / span)
    partials = inputs.new_empty(splits, count, rows, dtype=torch.float32) if splits > 1 else None

    given = aligned(inputs.contiguous()), *weights.tensors(), _contiguous(bias), ids, pairs, starts
    sizes = experts, count, count // len(inputs), rows, columns, span
    kernel.launch((blocks, splits), _THREADS, *given, output, partials, *sizes)
    if partials is not None:
        adding = nvrtc.kernel(_PARTIALS, "add_partials", T=inputs.dtype)
        adding.launch(math.ceil(output.numel() / _THREADS), _THREADS, partials, output, splits, output.numel())
    return output


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _empty_product(inputs: Tensor, planes: list[Any], *arguments: Any) -> Tensor:
    ids, pairs = arguments[-4:-2]
    return inputs.new_empty(len(next(each for each in (ids, pairs, inputs) if each is not None)), planes[0].shape[-2])


def _product_flops(inputs: Tensor, *arguments: Any) -> int:
    return 2 * inputs.shape[1] * _empty_product(inputs.to("meta"), *arguments).numel()


def _launch_expand(*arguments: Any) -> Tensor:
    weights, output = Weights(*arguments[:-1]), _empty_weights(*arguments)
    rows, columns = weights.shape
    threads = math.ceil(rows / 4) * (columns // 8)  # each takes an octet of four rows
    kernel = nvrtc.kernel(_EXPAND, "expand", **weights.macros(output.dtype))
    kernel.launch(math.ceil(threads / _THREADS), _THREADS, *weights.tensors(), output, rows, columns)
    return output


def _empty_weights(*arguments: Any) -> Tensor:
    weights = Weights(*arguments[:-1])
    return weights.codes.new_empty(weights.shape, dtype=arguments[-1])


_WEIGHTS = "Tensor?[] planes, str packing"
_expand_op = define_cuda_op(f"expand_packed({_WEIGHTS}, ScalarType dtype) -> Tensor", _launch_expand, _empty_weights)
_OPS = {
    on_tensor_cores: define_cuda_op(
        f"{name}(Tensor inputs, {_WEIGHTS}, Tensor? bias, Tensor? ids, Tensor? pairs, Tensor? starts, int tokens) "
        "-> Tensor",
        partial(_launch_product, on_tensor_cores),
        _empty_product,
        flops=_product_flops,
        on_tensor_cores=on_tensor_cores,
    )
    for on_tensor_cores, name in ((False, "float32_core_product"), (True, "tensor_core_product"))
}

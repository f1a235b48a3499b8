"""Products that expand a packed matrix a piece at a time. They need no compiler, and run wherever PyTorch does."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import ByExpert, Routing

PIECE = 2**23  # weights
_SMALLER_ON_A_CPU = 16  # times, for a piece to stay in its cache
_SMALLER_IN_BLOCKS = 2  # times, since decoding those takes more memory
_ROWS_TOGETHER = 64  # the largest tile
_MOST_OF_A_STACK = 1 / 8  # in one piece
_CODE_BYTES = 3  # that a weight takes beside its value while it is expanded: its code, copied and widened


def product(inputs: Tensor, matrix: Packed, expand: Callable[[Packed, torch.dtype], Tensor] = Packed.expand) -> Tensor:
    """`inputs @ matrix.T`, for inputs of (rows, columns)."""
    inputs, spans = matrix.in_column_order(inputs), list(_spans(matrix))
    if inputs.is_meta:
        return _traced(inputs, matrix, matrices=1)
    if len(spans) == 1:
        return inputs @ expand(matrix, inputs.dtype).T
    output = inputs.new_empty(len(inputs), matrix.rows)
    for start, stop in spans:
        output[:, start:stop] = inputs @ expand(matrix.narrow(start, stop), inputs.dtype).T
    return output


def experts_product(inputs: Tensor, stack: Packed | Tensor, routing: Routing) -> Tensor:
    """What `FastKernel.experts_product` gives, by one product for each chosen expert. It waits for a GPU."""
    return sorted_product(inputs, stack, routing.by_expert)


def sorted_product(
    inputs: Tensor, stack: Packed | Tensor, routed: ByExpert, product: Callable[[Tensor, Packed], Tensor] = product
) -> Tensor:
    pairs, starts = routed
    output = inputs.new_empty(len(pairs), stack.rows if isinstance(stack, Packed) else stack.shape[1])
    for expert, (start, stop) in enumerate(pairwise(starts.tolist())):
        if start < stop:
            own = pairs[start:stop]
            given = inputs[own // (len(pairs) // len(inputs))]
            output[own] = product(given, stack.select(expert)) if isinstance(stack, Packed) else given @ stack[expert].T
    return output


def gathered_product(inputs: Tensor, stack: Packed, routing: Routing) -> Tensor:
    """The same without waiting for a GPU, but it expands an expert once for each token that chose it."""
    inputs, experts = routing.for_each_pair(routing.in_column_order(inputs, stack.order)), routing.indices
    stack = stack._replace(order=None)
    at_once = max(min(PIECE // (stack.rows * stack.columns), int(len(stack.codes) * _MOST_OF_A_STACK)), 1)
    if inputs.is_meta:
        return _traced(inputs, stack, min(at_once, len(inputs)))
    output = inputs.new_empty(len(inputs), stack.rows)
    for start, stop in _spans(stack):
        piece = stack.narrow(start, stop)
        for rows, chosen, results in zip(*(each.split(at_once) for each in (inputs, experts, output)), strict=True):
            results[:, None, start:stop] = rows[:, None] @ piece.select(chosen).expand(inputs.dtype).mT
    return output


def input_gradient(gradient: Tensor, matrix: Packed) -> Tensor:
    """`gradient @ matrix`."""
    total = gradient.new_zeros(len(gradient), matrix.columns, dtype=torch.float32)
    for start, stop in _spans(matrix):
        total += gradient[:, start:stop] @ matrix.narrow(start, stop).expand(gradient.dtype)
    return _in_input_order(total.to(gradient.dtype), matrix)


def expand_whole(matrix: Packed, dtype: torch.dtype) -> Tensor:
    """The matrix or the stack as an unquantized model has it."""
    return _in_input_order(matrix.expand(dtype), matrix)


def piece_size(shape: tuple[int, ...], itemsize: int) -> int:
    """At most the bytes that expanding a piece of a matrix or a stack takes, with its scales."""
    weights = max(math.prod(shape[-2:]), int(math.prod(shape) * _MOST_OF_A_STACK))
    return min(weights, PIECE) * (itemsize + _CODE_BYTES + 1)


def _in_input_order(values: Tensor, matrix: Packed) -> Tensor:
    if matrix.order is None:
        return values
    return values.gather(-1, matrix.order.argsort()[..., None, :].expand_as(values))


def _spans(matrix: Packed) -> Iterator[tuple[int, int]]:
    together = math.lcm(_ROWS_TOGETHER, matrix.packing.block_rows)
    piece = PIECE // _SMALLER_ON_A_CPU if matrix.codes.is_cpu else PIECE
    piece //= _SMALLER_IN_BLOCKS if matrix.packing.block_type else 1
    step = max(piece // matrix.columns // together, 1) * together
    return ((start, min(start + step, matrix.rows)) for start in range(0, matrix.rows, step))


def _traced(inputs: Tensor, matrix: Packed, matrices: int) -> Tensor:
    """For the planner: allocate what a product does at its peak, without the ops of each piece."""
    rows, itemsize = next(_spans(matrix))[1], inputs.element_size()
    in_float32 = 4 * torch.float32.itemsize * matrix.scales.shape[-1]  # a row's scales, copied and converted
    piece = matrices * rows * (matrix.columns * (itemsize + _CODE_BYTES) + in_float32)
    output = inputs.new_empty(len(inputs), matrix.rows)
    inputs.new_empty(piece + (rows < matrix.rows) * len(inputs) * rows * itemsize, dtype=torch.uint8)
    return output

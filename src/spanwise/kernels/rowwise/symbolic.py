"""A stand-in for a tensor, which notes what is computed from it, as long as each row is treated alike and alone.

Its leading axes are the rows. Their sizes can't be read, nor can any value, so a trace holds for every batch.
Its trailing axes are the columns, whose sizes are known. Whatever isn't defined here raises.
"""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod, reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INPUT, ROWS, COLUMNS, SUM = "input", "rows", "columns", "sum"
_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "square_root({0})", -0.5: "1.0f / square_root({0})"}
_GELUS = {
    "none": "0.5f * {0} * (1.0f + erf_of({0} * 0.70710678f))",
    "tanh": "0.5f * {0} * (1.0f + tanh_of(0.79788456f * ({0} + 0.044715f * {0} * {0} * {0})))",
}


class Untraceable(Exception):
    """The code does something that no row-wise kernel can."""


def refuse(*_: Any) -> NoReturn:
    raise Untraceable


def require(condition: object) -> None:
    if not condition:
        raise Untraceable


class Node(NamedTuple):
    """A value of a trace. Its `op` is a formula in C, which is computed in float32 and rounded to `dtype`, or else:

    - INPUT: the tensor in the slot `detail`.
    - ROWS: its operand, with other leading axes. For each of the operand's, `detail` has the number of the axis that it
      has become, or as text the one index that is taken from it.
    - COLUMNS: a choice from its operands' columns, laid end to end. `detail` has the bytes of their indices.
    - SUM: of its operand's columns.
    """

    op: str
    operands: tuple[Any, ...]  # nodes, and in a formula numbers too
    dtype: torch.dtype
    rank: int  # how many leading axes it has
    width: int
    detail: Any = None


class Size:
    """That of a leading axis. It can only be passed back to `view`."""

    __eq__ = __bool__ = refuse


class Traced:
    # Without these, Python would compare identities, or turn a write into a new value.
    __eq__ = __bool__ = __iter__ = __getattr__ = refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refuse

    def __init__(self, node: Node, rows: Sequence[Any], columns: Sequence[int], device: torch.device) -> None:
        """Each of `rows` is a `Size`, or 1 for an axis that the code has added."""
        require(node.dtype in DTYPES and columns)
        self.node, self.rows, self.columns = node, tuple(rows), tuple(columns)
        self.shape, self.ndim, self.dtype, self.device = (*rows, *columns), len(rows) + len(columns), node.dtype, device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(function.__name__ in vars(cls) and isinstance(args[0], Traced | tuple | list))
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def _formula(self, formula: str, *others: Any, dtype: torch.dtype | None = None) -> "Traced":
        """Elementwise, with PyTorch's broadcasting and promotion."""
        require(f"{{{len(others)}}}" in formula)  # an op may have been given an argument that its formula lacks
        tensors = [each for each in (self, *others) if not isinstance(each, int | float)]
        require(all(isinstance(each, Traced) and len(each.columns) == len(self.columns) for each in tensors))
        rows = reduce(_broadcast, (each.rows for each in tensors))
        columns = np.broadcast_shapes(*(each.columns for each in tensors))
        dtype = dtype or reduce(torch.promote_types, (each.dtype for each in tensors))
        operands = tuple(each._spread(columns) if isinstance(each, Traced) else each for each in (self, *others))
        return Traced(Node(formula, operands, dtype, len(rows), math.prod(columns)), rows, columns, self.device)

    def _spread(self, columns: tuple[int, ...]) -> Node:
        """A node with one column stands for any number of them."""
        if self.columns == columns or self.node.width == 1:
            return self.node
        return self._rearranged(lambda own: np.broadcast_to(own, columns)).node

    def _binary(self, formula: str, other: Any) -> "Traced":
        return self._formula(formula, other)

    add = __add__ = __radd__ = partialmethod(_binary, "{0} + {1}")
    mul = __mul__ = __rmul__ = partialmethod(_binary, "{0} * {1}")
    sub = __sub__ = partialmethod(_binary, "{0} - {1}")
    div = __truediv__ = partialmethod(_binary, "{0} / {1}")
    __rsub__ = partialmethod(_binary, "{1} - {0}")
    __rtruediv__ = partialmethod(_binary, "{1} / {0}")
    neg = __neg__ = partialmethod(_formula, "-{0}")
    square = partialmethod(_formula, _POWERS[2])
    sqrt = partialmethod(_formula, _POWERS[0.5])
    rsqrt = partialmethod(_formula, _POWERS[-0.5])
    exp = partialmethod(_formula, "exponential({0})")
    tanh = partialmethod(_formula, "tanh_of({0})")
    erf = partialmethod(_formula, "erf_of({0})")
    sigmoid = partialmethod(_formula, "sigmoid_of({0})")
    softplus = partialmethod(_formula, "softplus({0})")

    def pow(self, exponent: Any) -> "Traced":
        return self._formula(_POWERS[exponent])

    __pow__ = pow

    def clamp(self, min: Any = None, max: Any = None) -> "Traced":
        """NaN stays NaN."""
        require(not isinstance(min, Traced) and not isinstance(max, Traced))
        raised = self if min is None else self._formula("where({0} < {1}, {1}, {0})", min)
        return raised if max is None else raised._formula("where({0} > {1}, {1}, {0})", max)

    def relu(self, inplace: bool = False) -> "Traced":
        require(not inplace)
        return self.clamp(0)

    def silu(self, inplace: bool = False) -> "Traced":
        require(not inplace)
        return self._formula("{0} * sigmoid_of({0})")

    def gelu(self, approximate: str = "none") -> "Traced":
        return self._formula(_GELUS[approximate])

    def dropout(self, p: Any = 0.5, training: bool = True, inplace: bool = False) -> "Traced":
        require(not (p and training))
        return self

    def sum(self, dim: int, keepdim: bool = False) -> "Traced":
        return self._total(dim, keepdim).to(self.dtype)

    def mean(self, dim: int, keepdim: bool = False) -> "Traced":
        return self._total(dim, keepdim)._formula("{0} / {1}", self.columns[-1], dtype=self.dtype)

    def _total(self, dim: int, keepdim: bool) -> "Traced":
        require(keepdim and dim in (-1, self.ndim - 1))
        if len(self.columns) == 2:  # a norm in groups
            return self.stack([self[..., group, :]._total(-1, True) for group in range(self.columns[0])], -2)
        require(len(self.columns) == 1)
        return Traced(Node(SUM, (self.node,), torch.float32, len(self.rows), 1), self.rows, (1,), self.device)

    def to(self, *targets: Any, dtype: Any = None, device: Any = None) -> "Traced":
        result = self
        for target in (*targets, dtype, device):
            if isinstance(target, Traced | torch.dtype):
                wanted = target.dtype if isinstance(target, Traced) else target
                result = result if wanted == result.dtype else result._formula("{0}", dtype=wanted)
            else:
                require(target in (None, self.device))
        return result

    type_as = to
    float = partialmethod(to, torch.float32)

    def contiguous(self) -> "Traced":
        """It computes nothing, but makes the trace another one, since its result is laid out otherwise."""
        return self if self.node.op == INPUT else self._with_rows(self.rows, range(len(self.rows)))

    def _with_rows(self, rows: Sequence[Any], sources: Sequence[int | str]) -> "Traced":
        node = Node(ROWS, (self.node,), self.dtype, len(rows), self.node.width, tuple(sources))
        return Traced(node, rows, self.columns, self.device)

    def _rearranged(self, rearrange: Callable[..., Any], *others: "Traced") -> "Traced":
        """`rearrange` does to arrays of the columns' indices what the op does to the tensors."""
        parts, arrays, rows, start = (self, *others), [], self.rows, 0
        for part in parts:
            require(len(part.rows) == len(rows) and part.dtype == self.dtype)
            arrays.append(np.arange(start, start := start + part.node.width, dtype=np.int32).reshape(part.columns))
            rows = _broadcast(rows, part.rows)
        chosen = rearrange(*arrays)
        node = Node(COLUMNS, tuple(part.node for part in parts), self.dtype, len(rows), chosen.size, chosen.tobytes())
        return Traced(node, rows, chosen.shape, self.device)

    def _column_axis(self, dim: int, added: int = 0) -> int:
        """Its number among the trailing axes, when the op has `added` one."""
        axis = range(self.ndim + added)[dim] - len(self.rows)
        require(axis >= 0)
        return axis

    def unsqueeze(self, dim: int) -> "Traced":
        rank = len(self.rows)
        if (axis := range(self.ndim + 1)[dim]) > rank:
            return self._rearranged(lambda columns: np.expand_dims(columns, axis - rank))
        return self._with_rows((*self.rows[:axis], 1, *self.rows[axis:]), [n + (n >= axis) for n in range(rank)])

    def transpose(self, dim0: int, dim1: int) -> "Traced":
        order, (first, second) = list(range(len(self.rows))), (range(self.ndim)[dim] for dim in (dim0, dim1))
        if max(first, second) >= len(order):
            return self._rearranged(lambda columns: columns.swapaxes(*map(self._column_axis, (first, second))))
        order[first], order[second] = second, first
        return self._with_rows([self.rows[axis] for axis in order], order)

    def __getitem__(self, index: Any) -> "Traced":
        items = list(index) if isinstance(index, tuple) else [index]
        require(all(item is None or item is ... or type(item) in (int, slice) for item in items))
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - sum(item not in (None, ...) for item in items))
        rows: list[Any] = []
        sources: list[int | str] = []
        while len(sources) < len(self.rows) or items[0] is None:
            item = items.pop(0)
            if item is None:
                rows.append(1)
            elif item == slice(None):
                rows.append(self.rows[len(sources)])
                sources.append(len(rows) - 1)
            else:
                require(isinstance(item, int) and item >= 0)
                sources.append(str(item))
        return self._with_rows(rows, sources)._rearranged(lambda columns: columns[(*items,)])

    def view(self, *shape: Any) -> "Traced":
        shape, rank = tuple(shape[0]) if isinstance(shape[0], tuple | list) else shape, len(self.rows)
        require(shape[:rank] == self.rows)
        return self._rearranged(lambda columns: columns.reshape(shape[rank:]))

    reshape = view

    def flatten(self, start_dim: int) -> "Traced":
        return self.view(*self.rows, *self.columns[: self._column_axis(start_dim)], -1)

    def repeat_interleave(self, repeats: int, dim: int) -> "Traced":
        return self._rearranged(lambda columns: columns.repeat(repeats, self._column_axis(dim)))

    def split(self, sizes: Any, dim: int = 0) -> tuple["Traced", ...]:
        length = self.columns[axis := self._column_axis(dim)]
        cuts = range(sizes, length, sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
        pieces = np.split(np.arange(length), cuts)
        return tuple(self._rearranged(lambda columns, at=piece: columns.take(at, axis)) for piece in pieces)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Traced", ...]:
        return self.split(-(-self.columns[self._column_axis(dim)] // chunks), dim)

    @staticmethod
    def cat(tensors: Sequence["Traced"], dim: int = 0) -> "Traced":
        first, *others = tensors
        return first._rearranged(lambda *arrays: np.concatenate(arrays, first._column_axis(dim)), *others)

    @staticmethod
    def stack(tensors: Sequence["Traced"], dim: int = 0) -> "Traced":
        first, *others = tensors
        return first._rearranged(lambda *arrays: np.stack(arrays, first._column_axis(dim, added=1)), *others)


def _broadcast(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    padded = [(1,) * (max(len(first), len(second)) - len(rows)) + tuple(rows) for rows in (first, second)]
    pairs = zip(*padded, strict=True)
    return tuple(a if a is b or isinstance(b, int) else b if isinstance(a, int) else Size() for a, b in pairs)

"""Writes the kernel for a trace's nodes, in C that compiles for the CPU with rows.h and for a GPU with rows.cuh.

Sizes, strides and the code's numbers are arguments, so that models with the same formula share a kernel.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from spanwise.kernels.rowwise.symbolic import COLUMNS, INPUT, ROWS, SUM, Node, require

_DTYPE_NAMES = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
_MOST_LOOPS = 32
Axes = tuple[int | str, ...]  # for each of a node's leading axes, the output's axis that it follows, or a fixed index


@dataclass(frozen=True)
class Output:
    node: Node
    reads: frozenset[tuple[int, Axes]]  # slots, and how their rows follow this output's


@dataclass(frozen=True, eq=False)
class Kernel:
    """It takes its tensors, the strides of their leading axes, the outputs' leading sizes, `integers` and `numbers`."""

    code: str  # from the opening bracket of its parameters
    inputs: tuple[int, ...]  # slots
    outputs: tuple[Output, ...]
    integers: tuple[int, ...]
    numbers: tuple[float, ...]
    longest_loop: int
    computed: frozenset[Node]  # the ops that it replaces


@cache
def kernel_for(outputs: tuple[Node, ...]) -> Kernel:
    return _Writer().kernel(outputs)


class _Uneven(Exception):
    """A loop's columns don't all come from one place at one step. Its arguments are two slices to try instead."""

    @classmethod
    def of(cls, values: np.ndarray, differences: int) -> "_Uneven":
        def even_length(some: np.ndarray) -> int:
            breaks = np.flatnonzero(np.diff(some, differences))
            return int(breaks[0]) + differences if len(breaks) else len(some)

        if (length := even_length(values)) <= 2 and even_length(values[::2]) > 2:
            return cls(slice(0, None, 2), slice(1, None, 2))
        return cls(slice(length), slice(length, None))


class _Scope:
    """The code for a row, or for one pass of a loop over its columns."""

    def __init__(self, length: str = "") -> None:
        self.length = length
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}


class _Writer:
    def __init__(self) -> None:
        self._inputs: dict[Node, int] = {}
        self._integers: dict[int, int] = {}
        self._numbers: dict[float, int] = {}
        self._computed: set[Node] = set()
        self._loops: list[int] = []
        self._unrounded: dict[str, str] = {}  # for a store, which rounds by itself
        self._names = (f"v{number}" for number in itertools.count())
        self._row, self._reads = _Scope(), set[tuple[int, Axes]]()

    def kernel(self, nodes: Sequence[Node]) -> Kernel:
        outputs, branches, rows = [], [], "0"
        for number, node in enumerate(nodes):
            sizes = [f"size{number}_{axis}" for axis in range(node.rank)]
            self._row, self._reads = _Scope(), set()
            self._row.lines.append(f"unsigned rest = row - ({rows});")
            for axis, size in reversed(list(enumerate(sizes))):
                self._row.lines.append(f"const unsigned i{axis} = rest % (unsigned){size}; rest /= (unsigned){size};")
            self._write(f"out{number}", node)
            rows += " + " + (" * ".join(sizes) or "1")
            branches.append(_block(f"if (row < {rows})", self._row.lines))
            outputs.append(Output(node, frozenset(self._reads)))
        tensors = {f"in{n}": node for node, n in self._inputs.items()} | {f"out{n}": e for n, e in enumerate(nodes)}
        parameters = [
            *(f"{'const ' * (node.op == INPUT)}void* __restrict__ {name}" for name, node in tensors.items()),
            *(f"i64 {name}_{axis}" for name, node in tensors.items() for axis in range(node.rank)),
            *(f"int size{number}_{axis}" for number, node in enumerate(nodes) for axis in range(node.rank)),
            *(f"int n{number}" for number in self._integers.values()),
            *(f"float c{number}" for number in self._numbers.values()),
        ]
        body = _block(f"FOR_ROWS({rows}, {self._integer(max(self._loops))})", [" else ".join(branches)])
        return Kernel(
            _block(f"({', '.join(parameters)})", [body]),
            tuple(node.detail for node in self._inputs),
            tuple(outputs),
            tuple(self._integers),
            tuple(self._numbers),
            max(self._loops),
            frozenset(self._computed),
        )

    def _write(self, name: str, node: Node) -> None:
        axes = tuple(range(node.rank))

        def statement(value: str, columns: np.ndarray, loop: _Scope) -> str:
            return (
                f"write_columns({self._place(name, node, axes, columns, loop)}, {self._unrounded.get(value, value)});"
            )

        self._for_columns(node, axes, np.arange(node.width), statement)

    def _for_columns(self, node: Node, axes: Axes, columns: np.ndarray, statement: Callable[..., str]) -> None:
        """A loop for each run of columns that are computed alike, such as RoPE's two halves."""
        try:
            with self._loop(len(columns)) as loop:
                loop.lines.append(statement(self._value(node, axes, columns, loop), columns, loop))
        except _Uneven as uneven:
            for part in uneven.args:
                self._for_columns(node, axes, columns[part], statement)

    @contextmanager
    def _loop(self, length: int) -> Iterator[_Scope]:
        yield (loop := _Scope(self._integer(length)))
        self._row.lines.append(_block(f"FOR_COLUMNS({loop.length})", loop.lines))
        self._loops.append(length)
        require(len(self._loops) <= _MOST_LOOPS)

    def _value(self, node: Node | float, axes: Axes, columns: np.ndarray, scope: _Scope) -> str:
        """The name of a variable that has these columns of a node."""
        if not isinstance(node, Node):
            return f"splat(c{self._numbers.setdefault(float(node), len(self._numbers))})"
        axes = axes[len(axes) - node.rank :]
        if node.width == 1:  # it is computed once for the row
            columns, scope = np.zeros(1, int), self._row
        if node.op == ROWS:
            inner = tuple(each if isinstance(each, str) else axes[each] for each in node.detail)
            return self._value(node.operands[0], inner, columns, scope)
        if node.op == COLUMNS:
            chosen, starts = np.frombuffer(node.detail, np.int32)[columns], np.cumsum([0, *_widths(node)])
            sources = starts.searchsorted(chosen, "right") - 1
            if np.diff(sources).any():
                raise _Uneven.of(sources, 1)
            return self._value(node.operands[sources[0]], axes, chosen - starts[sources[0]], scope)
        if (key := (node, axes, columns.tobytes())) not in scope.names:
            expression = self._expression(node, axes, columns, scope)
            name = scope.names[key] = next(self._names)
            if node.op != INPUT and node.dtype != torch.float32:
                scope.lines.append(f"const floats {name}_exact = {expression};")
                self._unrounded[name], expression = (
                    f"{name}_exact",
                    f"round_to({name}_exact, {_DTYPE_NAMES[node.dtype]})",
                )
            scope.lines.append(f"const floats {name} = {expression};")
        return scope.names[key]

    def _expression(self, node: Node, axes: Axes, columns: np.ndarray, scope: _Scope) -> str:
        if node.op == INPUT:
            self._reads.add((node.detail, axes))
            name = f"in{self._inputs.setdefault(node, len(self._inputs))}"
            return f"read_columns({self._place(name, node, axes, columns, scope)})"
        self._computed.add(node)
        if node.op == SUM:
            total, [terms] = next(self._names), node.operands
            self._row.lines.append(f"floats {total} = splat(0);")
            add = f"{total} += within({{}}, column, {{}});".format
            self._for_columns(terms, axes, np.arange(terms.width), lambda value, _, loop: add(value, loop.length))
            return f"sum_of_row({total})"
        return node.op.format(*(self._value(each, axes, columns, scope) for each in node.operands))

    def _place(self, name: str, node: Node, axes: Axes, columns: np.ndarray, scope: _Scope) -> str:
        """The arguments that find these columns in a tensor."""
        if np.diff(columns, 2).any():
            raise _Uneven.of(columns, 2)
        terms = [f"{each if isinstance(each, str) else f'i{each}'} * {name}_{axis}" for axis, each in enumerate(axes)]
        first, step = (
            " + ".join([*terms, self._integer(columns[0])]),
            columns[1] - columns[0] if len(columns) > 1 else 0,
        )
        progress = f"column, {scope.length}" if scope.length else "0, 1"
        return f"{name}, {_DTYPE_NAMES[node.dtype]}, {first}, {step}, {progress}"

    def _integer(self, value: int) -> str:
        return f"n{self._integers.setdefault(int(value), len(self._integers))}" if value else "0"


def _widths(node: Node) -> list[int]:
    return [each.width for each in node.operands]


def _block(head: str, lines: Sequence[str]) -> str:
    return head + " {" + "".join(f"\n{line}" for line in lines).replace("\n", "\n    ") + "\n}"

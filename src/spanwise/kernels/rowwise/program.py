"""Traces a call of a model's code into a program of linear layers and row-wise kernels, and runs that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spanwise.kernels.rowwise.launch import Layout, Order, order_of, prepare
from spanwise.kernels.rowwise.source import Kernel, kernel_for
from spanwise.kernels.rowwise.symbolic import COLUMNS, INPUT, ROWS, Node, Size, Traced, Untraceable, require
from spanwise.kernels.rowwise.watcher import Watcher, is_constant

_PLAIN_TENSORS = (Tensor, nn.Parameter)
_EXAMPLE_ROWS = 3
_EXAMPLE_SCALE = 3  # so that some values reach the usual clamps

Code = Callable[[Watcher], Callable[..., Any]]  # gives the model's function, as the watcher shows it


def layout_of(value: Any) -> Any:
    """All that a program depends on in an argument. For a tensor, the fields of its `Layout`. Raises `Untraceable`."""
    if type(value) in _PLAIN_TENSORS:
        return value.shape, value.stride(), value.dtype, value.device
    require(is_constant(value := tuple(value) if type(value) is list else value))
    return (value,)


def _is_tensor(layout: Any) -> bool:
    return len(layout) > 1


def kind_of(layout: Any) -> Any:
    """The part of an argument's layout that a trace depends on."""
    return (len(layout[0]), layout[0][-1:], *layout[2:]) if _is_tensor(layout) else layout


def example_layout(layout: Any) -> Any:
    """A small one with the same axes of size 1, and the others in the same order."""
    if not _is_tensor(layout):
        return layout
    shape, strides, dtype, device = layout
    order = order_of([stride * (size > 1) for size, stride in zip(shape, strides, strict=True)])
    return Layout.dense([*(_EXAMPLE_ROWS if size > 1 else 1 for size in shape[:-1]), shape[-1]], order, dtype, device)


class Step(NamedTuple):
    """It reads and writes numbered slots. The first of those hold the call's arguments."""

    action: Kernel | int  # or the number of a linear layer
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    width: int = 0  # of a layer's output


@dataclass(frozen=True)
class Program:
    """It has no weights, so modules that compute the same have equal programs."""

    steps: tuple[Step, ...]
    given: tuple[int, ...]  # the slots of the arguments, and then of the weights
    results: tuple[int, ...]
    returns_tuple: bool


class Mispredicted(Exception):
    """A layer gave another result than a linear layer does."""


class Launches:
    """A program, ready for arguments and weights of these layouts. Raises `Untraceable` if it can't take them."""

    def __init__(self, program: Program, layouts: tuple[Any, ...], orders: tuple[tuple[int, Order], ...] = ()) -> None:
        """`orders` has the axes' order for those slots that aren't to be contiguous."""
        known = {slot: Layout(*each) for slot, each in zip(program.given, layouts, strict=True) if _is_tensor(each)}
        self._program, self._steps = program, list[tuple[Any, ...]]()
        self.device = next(iter(known.values())).device
        for number, (action, inputs, outputs, width) in enumerate(program.steps):
            run: Any
            if isinstance(action, Kernel):
                ranks = (each.node.rank for each in action.outputs)
                wanted = [dict(orders).get(slot, range(rank)) for slot, rank in zip(outputs, ranks, strict=True)]
                run, made = prepare(action, known, wanted)
            else:
                *rows, _ = (source := known[inputs[0]]).shape
                run, made = action, [Layout.dense([*rows, width], range(len(rows)), source.dtype, source.device)]
            known.update(zip(outputs, made, strict=True))
            needed = {*program.results, *(slot for step in program.steps[number + 1 :] for slot in step.inputs)}
            self._steps.append((run, inputs, outputs, made[0], {*inputs} - needed))

    def __call__(self, given: Sequence[Any], layers: Sequence[Callable[[Tensor], Any]]) -> Any:
        program = self._program
        values = dict(zip(program.given, given, strict=True))
        for run, inputs, outputs, layout, spent in self._steps:
            if type(run) is int:
                values[outputs[0]] = _checked(layers[run](values[inputs[0]]), layout)
            else:
                values.update(zip(outputs, run(*map(values.get, inputs)), strict=True))
            for slot in spent:
                del values[slot]
        return tuple(map(values.get, program.results)) if program.returns_tuple else values[program.results[0]]


launches_for = lru_cache(1024)(Launches)


def _checked(result: Any, layout: Layout) -> Tensor:
    shape, _, dtype, device = layout
    if type(result) is not Tensor or (result.shape, result.dtype, result.device) != (shape, dtype, device):
        raise Mispredicted
    return result.contiguous()


class Trace:
    """Of one module's or function's code, for arguments of one kind. Raises whatever stops the code."""

    def __init__(self, code: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._code, self._names = code, (len(args), tuple(kwargs))
        self.weights: list[Tensor] = []
        self.layers: list[nn.Module] = []
        self._steps: list[Step] = []
        self._given: list[int] = []
        self._traced_weights: dict[int, Traced] = {}
        self._slots = 0
        self._watcher = Watcher(self._weight, self._layer)
        result = self._call(self._watcher, [self._argument(each) for each in (*args, *kwargs.values())])
        results: Sequence[Traced] = result if type(result) is tuple else (result,)
        if len(results) > 1 or results[0].node.op != INPUT:
            results = self._compute(results)
        slots = tuple(each.node.detail for each in results)
        self.program = Program(tuple(self._steps), tuple(self._given), slots, type(result) is tuple)
        kernels = [step.action for step in self._steps if isinstance(step.action, Kernel)]
        dtypes = [node.dtype for kernel in kernels for node in kernel.computed]
        require(len(dtypes) > len(kernels))  # or nothing is saved
        self.coarsest_dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        self.weight_layouts = [*map(layout_of, self.weights)]

    def holds(self) -> bool:
        """Whether the code would still compute the same. A weight's values may have changed."""
        return self._watcher.is_unchanged() and [*map(layout_of, self.weights)] == self.weight_layouts

    def try_out(self, layouts: tuple[Any, ...]) -> tuple[list[tuple[Any, Any]], tuple[tuple[int, Order], ...]]:
        """Run the program and the code on random arguments and weights, with random results from the linear layers.

        Returns pairs of what the two have returned or given to a layer, and the order of axes in the code's results.
        """
        chance = torch.Generator()

        def random(seed: int, shape: Sequence[int], like: Any) -> Tensor:
            values = torch.randn(shape, generator=chance.manual_seed(seed), device="cpu") * _EXAMPLE_SCALE
            return values.to(like.dtype).to(like.device)

        def example(seed: int, layout: Any) -> Any:
            if not _is_tensor(layout):
                return layout[0]
            return random(seed, layout.shape, layout).as_strided(layout.shape, layout.strides)

        def answer(seen: list[Tensor], layer: Any, inputs: Tensor) -> Tensor:
            seen.append(inputs)
            return random(len(layouts) + len(seen), (*inputs.shape[:-1], layer.out_features), inputs)

        given, ours, theirs = [example(*each) for each in enumerate(layouts)], list[Tensor](), list[Tensor]()
        count = len(given) - len(self.weights)
        weights = dict(zip(map(id, self.weights), given[count:], strict=True))
        expected = self._call(Watcher(lambda weight: weights[id(weight)], partial(answer, theirs)), given[:count])
        results = expected if self.program.returns_tuple else (expected,)
        orders = tuple(zip(self.program.results, (order_of(each.stride()) for each in results), strict=True))
        actual = Launches(self.program, layouts, orders)(given, [partial(answer, ours, each) for each in self.layers])
        ours += actual if self.program.returns_tuple else (actual,)
        return list(zip(ours, [*theirs, *results], strict=True)), orders

    def _call(self, watcher: Watcher, values: Sequence[Any]) -> Any:
        count, names = self._names
        return self._code(watcher)(*values[:count], **dict(zip(names, values[count:], strict=True)))

    def _in_new_slot(self, rows: Sequence[Any], width: int, like: Any) -> Traced:
        self._slots += 1
        return Traced(Node(INPUT, (), like.dtype, len(rows), width, self._slots - 1), rows, (width,), like.device)

    def _argument(self, value: Any) -> Any:
        self._given.append(self._slots)
        if isinstance(value, Tensor):
            return self._in_new_slot([Size() for _ in value.shape[1:]], value.shape[-1], value)
        self._slots += 1
        return layout_of(value)[0]

    def _weight(self, tensor: Tensor) -> Traced:
        if id(tensor) not in self._traced_weights:
            self.weights.append(tensor)
            self._traced_weights[id(tensor)] = self._argument(tensor)
        return self._traced_weights[id(tensor)]

    def _layer(self, layer: Any, inputs: Traced) -> Traced:
        [source] = [inputs] if inputs.node.op == INPUT else self._compute([inputs])
        result = self._in_new_slot(source.rows, layer.out_features, source)
        self._steps.append(Step(len(self.layers), (source.node.detail,), (result.node.detail,), layer.out_features))
        self.layers.append(layer)
        return result

    def _compute(self, values: Sequence[Traced]) -> list[Traced]:
        """Add the kernel that makes these."""
        if any(len(each.columns) > 1 or _is_view(each.node) for each in values):
            raise Untraceable
        kernel = kernel_for(tuple(each.node for each in values))
        results = [self._in_new_slot(each.rows, each.node.width, each) for each in values]
        self._steps.append(Step(kernel, kernel.inputs, tuple(each.node.detail for each in results)))
        return results


def _is_view(node: Node) -> bool:
    """Of a given tensor, which the caller may yet write to."""
    return node.op == INPUT or (node.op in (ROWS, COLUMNS) and len(node.operands) == 1 and _is_view(node.operands[0]))

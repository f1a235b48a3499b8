"""Graphs on the CPU: a step's kernels are recorded once, and replayed without the model's Python.

As in a CUDA graph, every tensor has a fixed address. So a view costs nothing at a replay, and a kernel in C is called
with the pointers that it had. PyTorch's own ops run again, and write to where their results were.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from spanwise.kernels import cc
from spanwise.runtime.transfer_cache import storage_id
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.scoped import scoped_value
from spanwise.utils.torch_internals import (
    TorchDispatchMode,
    describe_op,
    fastest_call,
    out_variant,
    without_dispatch_modes,
    writes_operands,
)
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.recorder import Action, EagerCall, Program, Uncapturable

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_EXPORTS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})  # they read a tensor without an op
_recorder: ContextVar["_Recorder | None"] = ContextVar("cpu_recorder", default=None)


def exchanging(collective: Callable[..., None], *tensors: Tensor) -> None:
    """Call `collective(*tensors)`, which other ranks take part in. A program that is being recorded takes it whole."""
    if recorder := _recorder.get():
        recorder.add_exchange(collective, tensors)
    else:
        collective(*tensors)


class CpuGraphPool(GraphPool):
    """Each of its programs has memory of its own, for the tensors that are alive at one time."""

    def __init__(self) -> None:
        super().__init__({}, {})
        self.devices = [_CPU]

    def record(self, function: Callable[..., Any], inputs: Sequence[Tensor], *_: Any, **__: Any) -> Program:
        """The first of two runs is a warm-up, in which kernels prove themselves and the model fills its caches."""
        fixed, recorder = tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs), _Recorder()
        function(*fixed)
        with (
            _Exports(recorder),
            recorder,
            scoped_value(cc.recording, recorder.add_launch),
            scoped_value(_recorder, recorder),
        ):
            result = function(*fixed)
        if recorder.branches:  # only now, since other ranks may be waiting in a collective of this run
            raise Uncapturable("the model's code depends on the values in a tensor")
        replay = partial(_replay, recorder.actions, result)
        return Program(fixed, [replay], result, frozenset(), frozenset(self.devices), recorder.held)


class _Surprise(Exception):
    """A number that the code read from a tensor isn't the one that was recorded."""


@dataclass(frozen=True)
class _Exchange:
    collective: Callable[..., None]
    tensors: Sequence[Tensor]

    def __call__(self) -> None:
        self.collective(*self.tensors)

    def spoil(self) -> None:
        """Take part, so that the other ranks stay in step, but with NaN, so that their results are NaN too."""
        for tensor in self.tensors:
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
        self()


def _replay(actions: list[Action], result: Tensor) -> None:
    """After a surprise the result is NaN, as on a GPU, so that the step is repeated eagerly."""
    remaining = iter(actions)
    try:
        for action in remaining:
            action()
    except _Surprise:
        for action in remaining:
            if isinstance(action, _Exchange):
                action.spoil()
        result.fill_(math.nan)


class _Buffers:
    """Memory for a program's results. It is lent to the recorded code, and used again once that has dropped it."""

    def __init__(self) -> None:
        self._by_address: dict[int, UntypedStorage] = {}
        self._loans: defaultdict[int, dict[int, StorageWeakRef]] = defaultdict(dict)  # by size, then by address

    def lend(self, like: Tensor) -> Tensor:
        if not (size := like.untyped_storage().nbytes()):
            return like
        loans = self._loans[size]
        free = (self._by_address[address] for address, loan in loans.items() if loan.expired())
        if (buffer := next(free, None)) is None:
            buffer = UntypedStorage(size, device=_CPU)
        lent = buffer[:]  # the same memory, with a lifetime of its own
        self._by_address[buffer.data_ptr()], loans[buffer.data_ptr()] = buffer, StorageWeakRef(lent)
        return _laid_out(like, lent)

    def kept(self, tensors: Any) -> Any:
        """The same tensors, for an action to keep without prolonging their loans."""

        def keep(tensor: Tensor) -> Tensor:
            buffer = self._by_address.get(tensor.untyped_storage().data_ptr())
            return tensor if buffer is None else _laid_out(tensor, buffer)

        return map_leaves(tensors, keep)


def _laid_out(like: Tensor, storage: UntypedStorage) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


class _Recorder(TorchDispatchMode):
    """Sees the ops that PyTorch's functions come down to. One that only makes a view leaves no action."""

    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Action] = []
        self.held: list[Tensor] = []  # of which the launches have only the addresses
        self.branches = False  # the code has read values in a way that a replay can't check
        self._buffers = _Buffers()

    def add_launch(self, launch: Action, tensors: Sequence[Tensor]) -> None:
        self.actions.append(launch)
        with without_dispatch_modes():
            self.held += self._buffers.kept(tensors)

    def add_exchange(self, collective: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        with without_dispatch_modes():
            self.actions.append(exchange := _Exchange(collective, self._buffers.kept(tensors)))
            exchange()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        with scoped_value(cc.recording, None):  # an op is replayed whole, with any launches inside it
            return self._record(_aten.clone.default if op is _aten.lift_fresh.default else op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.branches |= _has_varying_shape(op, args)
        if self.branches:
            return op(*args, **kwargs)
        result, operands = op(*args, **kwargs), set(map(storage_id, leaves((args, kwargs))))
        tensors = list(leaves(result))
        kept_args, kept_kwargs = self._buffers.kept((args, kwargs))
        run = partial(fastest_call(op), *kept_args, **kept_kwargs)
        if any(storage_id(each) not in operands for each in tensors):
            result = map_leaves(result, lambda each: each if storage_id(each) in operands else self._buffers.lend(each))
            if describe_op(op)[0] not in _ALLOCATIONS:
                targets = self._buffers.kept(list(leaves(result)))
                for target, tensor in zip(targets, tensors, strict=True):
                    target.copy_(tensor)
                self.actions.append(_writing_to(targets, op, run))
        elif writes_operands(op):
            self.actions.append(run)
        elif not tensors:
            self.actions.append(partial(_expect, run, result))
        return result


def _writing_to(targets: list[Tensor], op: Any, run: partial[Any]) -> Action:
    """An action that leaves the results of `run` in `targets`. Without an `out=` form of the op, it copies them."""
    if direct := out_variant(op):
        return partial(fastest_call(direct), *run.args, **run.keywords, out=targets[0])
    return EagerCall(run, targets)


def _expect(read: Action, recorded: object) -> None:
    if read() != recorded:
        raise _Surprise


def _has_varying_shape(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


class _Exports(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.branches |= describe_op(func)[0] in _EXPORTS
        return func(*args, **kwargs or {})

"""Sorts the ops of unmodified code: into a graph, into a copy between two, or into a module that has to run eagerly."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spanwise.hardware.transfers import move
from spanwise.utils.lazy_tensor import LazyTensor
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.override import Override
from spanwise.utils.torch_internals import READS_NO_VALUES, describe_op, parse_to
from spanwise.worker.graphs.recorder import Recorder, Uncapturable

_NO_KERNEL = READS_NO_VALUES | {"__get__", "detach", "stride", "untyped_storage"}
_WAIT = "called a synchronizing CUDA operation"
_MOVES = frozenset({"to", "cpu", "cuda", "type_as"})
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_READS = frozenset({"__bool__", "__int__", "__index__", "__float__", "item"})


class CaptureMode(TorchFunctionMode):
    """A warm-up adds to `eager` each module that waits for a GPU. A capture then leaves those out of its graphs.

    Outside those modules, a number that the code reads from a GPU is assumed to be the same at each replay. The graph
    checks that, and if it isn't so, its result is NaN. That is how a guard stays in force without a wait.
    """

    def __init__(self, recorder: Recorder, eager: set[nn.Module]) -> None:
        super().__init__()
        self._recorder, self._eager = recorder, eager
        self._inside: list[nn.Module] = []
        self._surprises: list[Tensor] = []  # for each assumption, whether it has failed
        self._warnings: list[warnings.WarningMessage] = []

    @contextmanager
    def watching(
        self, modules: Sequence[nn.Module], afresh: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[None]:
        """`afresh` is around each eager call of one of `modules`."""
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(Override(module, "forward", partial(self._call, module, module.forward, afresh)))
            self._warnings = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always")
            try:
                with self:
                    yield
            except RuntimeError as error:
                if _WAIT in str(error):
                    raise Uncapturable("the model's code waits for the GPU outside its blocks") from error
                raise

    def checked(self, result: Any) -> Any:
        if not self._surprises:
            return result
        return result.masked_fill(torch.stack([move(each, result.device) for each in self._surprises]).any(), math.nan)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name, kwargs = self._recorder, describe_op(func)[0], kwargs or {}
        if recorder.is_paused or name in _NO_KERNEL:
            return func(*args, **kwargs)
        if any(issubclass(kind, LazyTensor) for kind in types):
            return NotImplemented  # it calls again, with the real tensor
        run, tensors = partial(func, *args, **kwargs), list(leaves((args, kwargs)))
        if name == "__getitem__" and len(tensors) == 1 and not any(True for _ in leaves(args[1], list)):
            return run()
        device, dtype = _destination(name, args, kwargs, tensors)
        if name in _MOVES and device != args[0].device and (args[0].is_cuda or recorder.varies(args[0])):
            return self._move(args[0], device, dtype)
        if any(map(recorder.varies, tensors)):
            return self._on_host(run)
        if device.type != "cuda":
            return run()
        if name in _MOVES | _CONSTRUCTORS and not any(
            each.is_cuda for each in leaves(args[name == "new_tensor" :][:1])
        ):
            return self._constant(run, device)
        if name in _READS and not self._inside:
            return self._assume(run, args[0])
        return recorder.capture(device, partial(_lookup, func, args, kwargs) if name == "embedding" else run, tensors)

    def _move(self, tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        moved = self._recorder.copy(tensor, device)
        if dtype in (None, moved.dtype):
            return moved
        if moved.is_cpu:
            return self._on_host(partial(moved.to, dtype))
        return self._recorder.capture(device, partial(moved.to, dtype), [moved])

    def _on_host(self, run: Callable[[], Any]) -> Any:
        if not (self._recorder.is_warmup and self._inside):
            raise Uncapturable("the model computes on the CPU outside its blocks")
        self._eager.add(self._inside[-1])
        self._recorder.catch_up()
        self._recorder.note_varying(result := run())
        return result

    def _constant(self, run: Callable[[], Tensor], device: torch.device) -> Tensor:
        """It is uploaded once. The code gets a copy, which it may write to."""
        self._recorder.catch_up()
        constant = run()
        return self._recorder.capture(device, constant.clone, [constant])

    def _assume(self, read: Callable[[], Any], tensor: Tensor) -> Any:
        self._recorder.catch_up()
        value = read()

        def differs() -> Tensor:
            return ((tensor.bool() if isinstance(value, bool) else tensor) != value).reshape(())

        self._surprises.append(self._recorder.capture(tensor.device, differs, [tensor]))
        return value

    def _call(self, module: nn.Module, forward: Any, afresh: Any, /, *args: Any, **kwargs: Any) -> Any:
        def eagerly() -> Any:
            with afresh():
                return forward(*args, **kwargs)

        if module in self._eager and not self._recorder.is_warmup:
            return self._recorder.call(eagerly)
        self._blame_waits()
        self._inside.append(module)
        try:
            return forward(*args, **kwargs)
        finally:
            self._blame_waits()
            self._inside.pop()

    def _blame_waits(self) -> None:
        """Outside the modules it may be harmless: transformers leaves some checks out of a real capture."""
        if self._inside and any(_WAIT in str(each.message) for each in self._warnings):
            self._eager.add(self._inside[-1])
        self._warnings.clear()


def _lookup(embedding: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Its guard is only assumed to pass, so an id beyond the table mustn't reach the GPU."""
    last = len(next(each for each in leaves((args, kwargs)) if each.is_floating_point())) - 1
    args, kwargs = map_leaves((args, kwargs), lambda each: each if each.is_floating_point() else each.clamp(0, last))
    return embedding(*args, **kwargs)


def _destination(
    name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[torch.device, torch.dtype | None]:
    """Where an op's result will be, and the dtype that a move asks for."""
    named, dtype = kwargs.get("device"), None
    if name == "to":
        given = {key: value for key, value in kwargs.items() if key != "copy"}
        named, dtype = parse_to(*args[1:], **given)[:2]
    elif name == "type_as":
        named, dtype = tensors[1].device, tensors[1].dtype
    elif name in ("cpu", "cuda"):
        named = next((each for each in (*args[1:2], named) if each is not None), name)
    if named is None:
        return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu")), dtype
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device, dtype

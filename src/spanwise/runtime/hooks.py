"""The hooks that run a placed model: one around each of its entry points, and one around each block."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from spanwise.hardware.attention import requested_attention
from spanwise.hardware.operands import is_device_mismatch
from spanwise.hardware.transfers import direct_links, move
from spanwise.patches import no_cudnn_attention, safe_copies, same_recomputation
from spanwise.patches.recomputation import Recomputation, recomputation
from spanwise.planning.blocks import named_tensors
from spanwise.runtime.cache_rollback import Rollback, layer_index, rollback_for
from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.device_guard import DeviceGuard
from spanwise.runtime.transfer_cache import map_tensors, storage_id, tensors_in
from spanwise.utils.override import Override, overrides_of
from spanwise.utils.scoped import scoped_value
from spanwise.utils.torch_internals import innermost_mode, pop_mode, push_mode

_IMMUTABLE = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _ThreadState(threading.local):
    guard: DeviceGuard | None = None


_thread = _ThreadState()


class MethodHook(Override):
    """An override that belongs to a model's placement, and ends with it. `torch.compile` doesn't trace into it."""

    config = RuntimeConfig()

    def __init__(self, module: nn.Module, name: str, device: torch.device) -> None:
        super().__init__(module, name)
        self.device = device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self.call(args, kwargs)
        if self.config.single_device:  # nothing has to move, so compile the method itself
            if self.replaced:
                return self.replaced(*args, **kwargs)
            # After a graph break, the compiler would look a bound method up on the module, and find this hook again.
            return getattr(type(self.module), self.__name__)(self.module, *args, **kwargs)
        return torch.compiler.disable(self.call)(args, kwargs)  # a graph can't hold a copy through the host

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def hooks_of(module: nn.Module) -> list[MethodHook]:
    return [each for each in overrides_of(module) if isinstance(each, MethodHook)]


class ModelHook(MethodHook):
    """Around an entry point such as `forward` or `generate`.

    It moves the inputs to the main device, runs the method under a `DeviceGuard`, checks the logits for NaN, and moves
    the results to the device that the caller's inputs were on.
    """

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = _thread.guard
        if guard is not None and guard.device == self.device:  # a nested call, such as generate()'s of forward()
            try:
                return _checked(guard, self.__wrapped__(*args, **kwargs))
            finally:
                guard.transfers.clear()
        caller = next((tensor.device for tensor in tensors_in((args, kwargs))), self.device)
        with guarded(self) as guard:
            moved = guard.transfers.move_all((args, kwargs), self.device)
            moved_args, moved_kwargs = map_tensors(moved, self._cast) if self.config.input_dtype else moved
            result = _checked(guard, self.__wrapped__(*moved_args, **moved_kwargs))
        return map_tensors(result, lambda tensor: move(tensor, caller))

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.config.input_dtype) if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


class BlockHook(MethodHook):
    """Around a block's `forward`. It moves the inputs to the block's device, and makes that the current CUDA device.

    The `DeviceGuard` costs time on every op. So once a block has run without needing it, later calls with the same
    signature run unguarded. If one of those hits a device mismatch after all, the block's KV cache is rolled back and
    the call is repeated under the guard. A call whose arguments can't be rolled back is always guarded. So is one under
    gradient checkpointing, where a failed attempt would save tensors and draw numbers that the rerun doesn't.
    """

    def __init__(self, module: nn.Module, device: torch.device, output_device: torch.device | None) -> None:
        super().__init__(module, "forward", device)
        self.output_device = output_device  # the main device, for the last block of a stack
        self.layer = layer_index(module)
        self.runs_unguarded: dict[tuple[Any, ...], bool] = {}  # by `_signature`

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = _thread.guard
        if guard is None:  # the block is being called by itself
            with guarded(self):
                return self.call(args, kwargs)
        if innermost_mode() is not guard:  # the model has entered a mode of its own, so the guard can't be suspended
            return self._run(guard, args, kwargs, suspended=False)
        pop_mode()
        try:
            return self._run(guard, args, kwargs, suspended=True)
        finally:
            push_mode(guard)

    def _run(self, guard: DeviceGuard, args: Any, kwargs: Any, suspended: bool) -> Any:
        args = [guard.transfers.move(value, self.device) for value in args]
        kwargs = {name: guard.transfers.move(value, self.device) for name, value in kwargs.items()}
        values = [*args, *kwargs.values()]
        signature = _signature(values)
        with _as_current(self.device):
            may_skip_guard = suspended and self.runs_unguarded.get(signature) and not _is_checkpointing()
            if may_skip_guard and (rollbacks := self._rollbacks(values)) is not None:
                try:
                    result = self.__wrapped__(*args, **kwargs)
                    guard.nan_tracker.record(self.module, result)
                    return self._move_output(result)
                except RuntimeError as error:
                    if not is_device_mismatch(error):
                        raise
                self.runs_unguarded[signature] = False
                for roll_back in rollbacks:
                    roll_back()
            result, needed_guard = self._run_guarded(guard, args, kwargs, values, suspended)
            guard.nan_tracker.record(self.module, result)
        self.runs_unguarded[signature] = not needed_guard and self.runs_unguarded.get(signature, True)
        return self._move_output(result)

    def _run_guarded(
        self, guard: DeviceGuard, args: Any, kwargs: Any, values: list[Any], suspended: bool
    ) -> tuple[Any, bool]:
        """Returns the result, and whether the guard had to move an operand or saw a write to an input or a weight."""
        outer, repairs = (guard.device, guard.in_block, guard.writes), guard.repairs
        guard.device, guard.in_block, guard.writes = self.device, True, set()
        try:
            with ExitStack() as stack:
                for value in values:
                    if isinstance(value, list | MutableMapping):
                        stack.enter_context(guard.transfers.moved_in_place(value, self.device))
                with guard if suspended else nullcontext():
                    result = self.__wrapped__(*args, **kwargs)
            shared = (
                [*tensors_in(values), *(tensor for _, tensor in named_tensors(self.module))] if guard.writes else []
            )
            return result, guard.repairs != repairs or not guard.writes.isdisjoint(map(storage_id, shared))
        finally:
            guard.device, guard.in_block, guard.writes = outer

    def _rollbacks(self, values: Any) -> list[Rollback] | None:
        """The functions that undo a call with these arguments. None if one of them can't be restored."""
        rollbacks: list[Rollback] = []
        for value in values:
            if isinstance(value, (torch.Tensor, *_IMMUTABLE)):
                continue
            if isinstance(value, tuple):
                more = self._rollbacks(value)
            else:
                more = [rollback] if (rollback := rollback_for(value, self.layer)) else None
            if more is None:
                return None
            rollbacks += more
        return rollbacks

    def _move_output(self, result: Any) -> Any:
        """Move the hidden state, which is a block's first result, to `output_device`. A KV cache beside it stays."""
        device = self.output_device
        if device is None:
            return result
        if type(result) in (tuple, list) and result:
            return type(result)([self._move_output(result[0]), *result[1:]])
        return map_tensors(result, lambda tensor: move(tensor, device))


class ExpertsHook(MethodHook):
    """Around experts that are on the CPU without their block. The tokens go to them, and the results come back."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller = next((tensor.device for tensor in tensors_in((args, kwargs))), self.device)
        args, kwargs = map_tensors((args, kwargs), lambda tensor: move(tensor, self.device))
        return map_tensors(self.__wrapped__(*args, **kwargs), lambda tensor: move(tensor, caller))


def run_compiled(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a model's compiled forward pass, which has no hooks inside it, and then check its logits."""
    guard = _thread.guard
    if guard is None or innermost_mode() is not guard:
        return compiled(*args, **kwargs)
    pop_mode()
    try:
        result = compiled(*args, **kwargs)
    finally:
        push_mode(guard)
    return _checked(guard, result)


def _checked(guard: DeviceGuard, result: Any) -> Any:
    logits = getattr(result, "logits", None)
    if isinstance(logits, torch.Tensor) and not guard.model.training:
        guard.nan_tracker.check(guard.model, logits)
    return result


def _is_checkpointing() -> bool:
    current = recomputation.get()
    return current is not None and current.has_checkpoints


def _signature(values: list[Any]) -> tuple[Any, ...]:
    """What a block's code is likely to branch on: whether this is decode or prefill, and its arguments' types."""
    first = values[0] if values else None
    return isinstance(first, torch.Tensor) and first.shape[1:2] == (1,), *map(type, values)


def _as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU the current one, because Triton kernels launch there whatever their arguments."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


@contextmanager
def guarded(hook: MethodHook) -> Iterator[DeviceGuard]:
    """Put a new `DeviceGuard` and the model's `RuntimeConfig` in force in this thread, for one outermost call."""
    outer, guard, config = _thread.guard, DeviceGuard(hook.module, hook.device), hook.config
    _thread.guard = guard
    try:
        with (
            _as_current(hook.device),
            scoped_value(requested_attention, config.attention),
            scoped_value(direct_links, config.direct_links),
            # The model holds this patch too, but a deep copy of it may outlive it.
            nullcontext() if config.single_device else safe_copies.held(),
            no_cudnn_attention.held() if hook.device.type == "cuda" else nullcontext(),
            _repeatable(hook, guard) if torch.is_grad_enabled() else nullcontext(),
            guard,
        ):
            yield guard
    finally:
        _thread.guard = outer
        guard.transfers.clear()


@contextmanager
def _repeatable(hook: MethodHook, guard: DeviceGuard) -> Iterator[None]:
    """Have gradient checkpointing put the guard and the settings of this call back when it runs a part again."""

    @cache
    def gpus() -> set[torch.device]:
        return {weight.device for weight in hook.module.parameters() if weight.is_cuda}

    def snapshot() -> Callable[[], AbstractContextManager[None]]:
        return partial(_resumed, hook, guard.device, guard.in_block)

    with same_recomputation.held(), scoped_value(recomputation, Recomputation(snapshot, gpus)):
        yield


@contextmanager
def _resumed(hook: MethodHook, device: torch.device, in_block: bool) -> Iterator[None]:
    with guarded(hook) as guard, _as_current(device):
        guard.device, guard.in_block = device, in_block
        yield

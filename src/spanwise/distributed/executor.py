"""Rank 0's end of the pipeline: records the calls of other ranks' blocks, and sends them on as microbatches.

Every microbatch visits every rank in order, so each rank sees steps in the order in which rank 0 started them. That is
what lets a prompt's next chunk start before the last one is back.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from spanwise.distributed.deferred_tensor import DeferredTensor
from spanwise.distributed.microbatch import BlockCall, CallList, Microbatch, ResultRef, TensorSpec, map_arguments
from spanwise.distributed.remote_cache import StageCaches, keep_dynamic_caches
from spanwise.distributed.serialization import pack, unpack
from spanwise.findings import SpanwiseError, refusal
from spanwise.planning.blocks import place_of
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import Plan
from spanwise.runtime.hooks import MethodHook
from spanwise.utils.scoped import scoped_value
from spanwise.worker.cache.views import current_view
from spanwise.worker.graphs.recorder import Uncapturable, between_graphs, current_recorder
from spanwise.worker.rank_group import RankGroup, Result

_yield_turn: ContextVar[Callable[[], None]] = ContextVar("yield_turn", default=lambda: None)


class PipelineGroup(RankGroup):
    """Runs each step in a thread of its own, which pauses while its microbatch is away. One thread runs at a time."""

    def __init__(self, plan: Plan, depth: int, send: Callable[[Microbatch], None]) -> None:
        super().__init__(plan)
        self.depth, self._send = depth, send
        self._threads = ThreadPoolExecutor(depth)
        self._in_flight: deque[Future[Microbatch]] = deque()
        self._numbers = itertools.count()
        self._deferred: weakref.WeakValueDictionary[int, DeferredTensor] = weakref.WeakValueDictionary()
        self._released: deque[int] = deque()  # the garbage collector adds to it, from any thread
        self._calls: list[tuple[BlockCall, set[int]]] = []  # not sent yet, each with the results that it uses
        self._last_local_call: Any = None  # the shape of its hidden state, and the `TensorSpec`s of its result

    def attach(self, model: Any, stack: Sequence[str]) -> None:
        """Hook the model's blocks. `stack` names those that are divided among the ranks."""
        keep_dynamic_caches(model)
        local_blocks = sum(place_of(name, self.plan.device_map) != OTHER_RANK for name in stack)
        self._device = model.forward.device
        self._layers_per_block = _layers_per_block([model.get_submodule(name) for name in stack])
        self._remote_caches = StageCaches(local_blocks * self._layers_per_block, self._numbers, self._released.append)
        for layer, name in enumerate(stack):
            block = model.get_submodule(name)
            if layer < local_blocks:
                block.register_forward_hook(self._record_local_call, with_kwargs=True)
            else:
                _RemoteBlockHook(block, self, name, layer, is_last=layer == len(stack) - 1)

    def start(self, work: Callable[[], Result]) -> Callable[[], Result]:
        paused, resumed = threading.Event(), threading.Event()

        def yield_turn() -> None:
            paused.set()
            resumed.wait()

        def run() -> Result:
            try:
                with scoped_value(_yield_turn, yield_turn), torch.inference_mode():
                    return work()
            finally:
                paused.set()

        def finish() -> Result:
            resumed.set()
            return outcome.result()

        outcome = self._threads.submit(run)
        paused.wait()
        return finish

    def collective_rpc(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        returned = self._send_microbatch(self._take_calls(set(), (function, *args))).result()
        if returned.failure:
            raise SpanwiseError(*returned.failure)
        return [function(self.plan, *args), *returned.rpc_results]

    def on_returned(self, microbatch: Microbatch) -> None:
        self._in_flight.popleft().set_result(microbatch)

    def call(self, block: str, layer: int, args: Any, kwargs: dict[str, Any], is_last: bool) -> Any:
        """Record a remote block's call, and return `DeferredTensor`s. The last block's call sends the microbatch."""
        used, made = set(), []

        def refer(deferred: DeferredTensor) -> ResultRef | Tensor:
            used.add(deferred.number)
            return ResultRef(deferred.number) if deferred.value is None else deferred.value

        def defer(spec: TensorSpec) -> DeferredTensor:
            made.append(DeferredTensor.of(spec, self._device, next(self._numbers), self._fetch))
            self._deferred[made[-1].number] = made[-1]
            return made[-1]

        for value in (*args, *kwargs.values()):
            if isinstance(value, Cache) and value is not current_view.get():
                for within in range(self._layers_per_block):
                    self._remote_caches.note_use(value, layer * self._layers_per_block + within)
        (before, spec), now = self._last_local_call, _hidden_shape(args, kwargs)
        spec = map_arguments(
            spec, TensorSpec, lambda each: TensorSpec(now, each.dtype) if each.shape == before else each
        )
        result = map_arguments(spec, TensorSpec, defer)
        args, kwargs = map_arguments((args, kwargs), DeferredTensor, refer)
        self._calls.append((BlockCall(block, args, kwargs, current_view.get(), spec, [p.number for p in made]), used))
        if not is_last:
            return result
        self._last_local_call = None
        self._fetch(made[0], is_last=True)
        return map_arguments(result, DeferredTensor, lambda each: each if each.value is None else each.value)

    def _record_local_call(self, block: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._last_local_call = _hidden_shape(args, kwargs), map_arguments(result, Tensor, TensorSpec.of)

    def _fetch(self, deferred: DeferredTensor, is_last: bool = False) -> None:
        if (recorder := current_recorder.get()) and not is_last:
            raise Uncapturable("its code uses the result of a block in another stage")
        call_list, number = self._take_calls({deferred.number}), deferred.number
        if recorder:  # the tensors go to the host together, and no result has to outlast a replay
            on_host = cache(Tensor.cpu)
            calls = [call.with_each(Tensor, on_host) for call in call_list.calls]
            call_list = replace(call_list, calls=calls, kept=set())

        def round_trip() -> Tensor:
            microbatch = self._send_microbatch(call_list)
            if is_last:
                _yield_turn.get()()
            if failure := microbatch.result().failure:
                raise SpanwiseError(*failure)
            return unpack(microbatch.result().values)[number]

        deferred.value = between_graphs(round_trip).to(self._device)

    def _take_calls(self, wanted: set[int], rpc: tuple[Any, ...] = ()) -> CallList:
        """The calls that haven't been sent. The results numbered in `wanted` come back with them."""
        calls, self._calls = self._calls, []
        needed, kept = frozenset(wanted), set()
        for call, used in reversed(calls):
            call.needed_later, needed = needed, needed.difference(call.results) | used
            for number in set(call.results) - wanted:
                if (deferred := self._deferred.get(number)) is not None:
                    kept.add(number)
                    weakref.finalize(deferred, self._released.append, number)
        return CallList([call for call, _ in calls], kept, wanted, rpc)

    def _send_microbatch(self, call_list: CallList) -> Future[Microbatch]:
        packed = pack(call_list, self._remote_caches.placeholder_for)
        self._in_flight.append(arrival := Future[Microbatch]())
        self._send(Microbatch(packed, [self._released.popleft() for _ in range(len(self._released))]))
        return arrival


def _layers_per_block(blocks: list[nn.Module]) -> int:
    """How many of the cache's layers each block has. LongCat's have a list of two attention modules."""
    used = [
        {getattr(part, "layer_idx", None) for part in block.modules() if part is not block} - {None} for block in blocks
    ]
    count = len(used[0])
    return count if count and used == [set(range(at * count, (at + 1) * count)) for at in range(len(used))] else 1


def _hidden_shape(args: Any, kwargs: dict[str, Any]) -> tuple[int, ...]:
    return next((tuple(value.shape) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), ())


class _RemoteBlockHook(MethodHook):
    """Replaces the `forward` of a block that another rank holds."""

    def __init__(self, module: nn.Module, executor: PipelineGroup, name: str, layer: int, is_last: bool) -> None:
        super().__init__(module, "forward", torch.device("meta"))
        self._group, self._name, self._layer, self._is_last = executor, name, layer, is_last
        self._settings = _settings_of(module)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Refuse model code that sets attributes on a remote block: only the local placeholder would change.

        A batched step checks only the last block, to save time.
        """
        if (self._is_last or current_view.get() is None) and _settings_of(self.module) != self._settings:
            raise refusal("split-block", f"its code changes the settings of {self._name} as it runs")
        return self._group.call(self._name, self._layer, args, kwargs, self._is_last)


def _settings_of(block: nn.Module) -> list[Any]:
    values = (value for module in block.modules() for value in vars(module).values())
    flat = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
    return [value for value in flat if value is None or isinstance(value, int | float | str)]

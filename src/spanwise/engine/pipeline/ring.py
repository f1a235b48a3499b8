"""Home's end of the pipeline: gathers the calls of the blocks that are elsewhere, and sends them round in trips.

Every trip visits every rank in order, so each rank sees steps in the order in which home started them. That is what
lets a prompt's next chunk set out before the last is back.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from spanwise.engine.batching.attention import current_step
from spanwise.engine.batching.lanes import Around, Lanes, Result
from spanwise.engine.pipeline.promise import Promise
from spanwise.engine.pipeline.trip import Call, Form, Orders, Ref, Trip, pack, swap, unpack
from spanwise.engine.pipeline.twins import Twins
from spanwise.findings import SpanwiseError, refusal
from spanwise.patching import setting
from spanwise.planning.blocks import DeviceMap, place_of
from spanwise.planning.stages import ELSEWHERE
from spanwise.runtime.calls import Wrapper

_give_way: ContextVar[Callable[[], None]] = ContextVar("give_way", default=lambda: None)


class Ring(Lanes):
    """A step runs in a thread of its own, which stands still while its trip is away. Only one thread runs at a time."""

    def __init__(self, depth: int, send: Callable[[Trip], None]) -> None:
        self.depth, self._send = depth, send
        self._threads = ThreadPoolExecutor(depth)
        self._away: deque[Future[Trip]] = deque()
        self._numbers = itertools.count()
        self._promises: weakref.WeakValueDictionary[int, Promise] = weakref.WeakValueDictionary()
        self._released: deque[int] = deque()  # the garbage collector adds to it, from any thread
        self._calls: list[tuple[Call, set[int]]] = []  # that haven't set out, each with the results that it uses
        self._example: Any = None  # the latest call at home: the shape of its hidden state, and the form of its result

    def adopt(self, model: Any, stack: Sequence[str], device_map: DeviceMap) -> None:
        """`stack` names the blocks among which the cuts are."""
        for module in model.modules():
            if getattr(module, "generation_config", None):
                module.generation_config.cache_implementation = None  # only a cache that grows can have twins
        at_home = sum(place_of(name, device_map) != ELSEWHERE for name in stack)
        self._device, self._twins = model.forward.device, Twins(at_home, self._numbers, self._released.append)
        for layer, name in enumerate(stack):
            block = model.get_submodule(name)
            if layer < at_home:
                block.register_forward_hook(self._note_example, with_kwargs=True)
            else:
                _Elsewhere(block, self, name, layer, is_last=layer == len(stack) - 1)

    def start(self, work: Callable[[], Result], around: Around) -> Callable[[], Result]:
        paused, resumed = threading.Event(), threading.Event()

        def give_way() -> None:
            paused.set()
            resumed.wait()

        def run() -> Result:
            try:
                with setting(_give_way, give_way), torch.inference_mode():
                    return work()
            finally:
                paused.set()

        def finish() -> Result:
            with around():
                resumed.set()
                return outcome.result()

        with around():
            outcome = self._threads.submit(run)
            paused.wait()
        return finish

    def ask_others(self, question: Callable[..., Result], *args: Any) -> list[Result]:
        return self._set_out(set(), (question, *args)).result().answers

    def arrived(self, trip: Trip) -> None:
        self._away.popleft().set_result(trip)

    def call(self, block: str, layer: int, args: Any, kwargs: dict[str, Any], is_last: bool) -> Any:
        used, made = set(), []

        def refer(promise: Promise) -> Ref | Tensor:
            used.add(promise.number)
            return Ref(promise.number) if promise.value is None else promise.value

        def promise(form: Form) -> Promise:
            made.append(Promise.of(form, self._device, next(self._numbers), self._fetch))
            self._promises[made[-1].number] = made[-1]
            return made[-1]

        for value in (*args, *kwargs.values()):
            if isinstance(value, Cache):
                self._twins.note_use(value, layer)
        (before, form), now = self._example, _hidden_shape(args, kwargs)
        form = swap(form, Form, lambda each: Form(now, each.dtype) if each.shape == before else each)
        result, (args, kwargs) = swap(form, Form, promise), swap((args, kwargs), Promise, refer)
        self._calls.append((Call(block, args, kwargs, current_step.get(None), form, [p.number for p in made]), used))
        if not is_last:
            return result
        self._example = None
        self._fetch(made[0], _give_way.get())
        return swap(result, Promise, lambda each: each if each.value is None else each.value)

    def _note_example(self, block: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._example = _hidden_shape(args, kwargs), swap(result, Tensor, Form.of)

    def _fetch(self, promise: Promise, meanwhile: Callable[[], None] = lambda: None) -> None:
        trip = self._set_out({promise.number})
        meanwhile()
        if failure := trip.result().failure:
            raise SpanwiseError(*failure)
        promise.value = unpack(trip.result().values)[promise.number].to(self._device)

    def _set_out(self, wanted: set[int], question: tuple[Any, ...] = ()) -> Future[Trip]:
        calls, self._calls = self._calls, []
        needed, kept = frozenset(wanted), set()
        for call, used in reversed(calls):
            call.needed_later, needed = needed, needed.difference(call.results) | used
            for number in set(call.results) - wanted:
                if (promise := self._promises.get(number)) is not None:
                    kept.add(number)
                    weakref.finalize(promise, self._released.append, number)
        orders = pack(Orders([call for call, _ in calls], kept, wanted, question), self._twins.twin_of)
        self._away.append(arrival := Future[Trip]())
        self._send(Trip(orders, [self._released.popleft() for _ in range(len(self._released))]))
        return arrival


def _hidden_shape(args: Any, kwargs: dict[str, Any]) -> tuple[int, ...]:
    return next((tuple(value.shape) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), ())


class _Elsewhere(Wrapper):
    def __init__(self, module: nn.Module, ring: Ring, name: str, layer: int, is_last: bool) -> None:
        super().__init__(module, "forward", torch.device("meta"))
        self._ring, self._name, self._layer, self._is_last = ring, name, layer, is_last
        self._settings = _settings_of(module)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A change to this copy of the block wouldn't reach the real one. A packed step has time to check only one."""
        if (self._is_last or current_step.get(None) is None) and _settings_of(self.module) != self._settings:
            raise refusal("split-block", f"its code changes the settings of {self._name} as it runs")
        return self._ring.call(self._name, self._layer, args, kwargs, self._is_last)


def _settings_of(block: nn.Module) -> list[Any]:
    values = (value for module in block.modules() for value in vars(module).values())
    flat = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
    return [value for value in flat if value is None or isinstance(value, int | float | str)]

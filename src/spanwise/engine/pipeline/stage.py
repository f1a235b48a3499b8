"""A later rank's part in a trip: it makes the calls of its own blocks."""

from collections import ChainMap
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from spanwise.engine.batching.attention import current_step
from spanwise.engine.batching.packed import attending_packed
from spanwise.engine.pipeline.trip import Call, Form, Orders, Ref, Trip, pack, swap, unpack
from spanwise.findings import refusal
from spanwise.patching import setting
from spanwise.planning.ghosts import deep_list
from spanwise.planning.plan import Plan
from spanwise.runtime.calls import netted


class Stage:
    def __init__(self, model: Any, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._blocks = {name: model.get_submodule(name) for share in plan.gpus for name in share.blocks}
        self._kept: dict[int, Any] = {}  # results and twins, until home releases them

    def serve(self, trip: Trip) -> None:
        for number in trip.released:
            self._kept.pop(number, None)
        if trip.failure:
            return
        orders: Orders = unpack(trip.orders, self._twin)
        values: dict[int, Tensor] = unpack(trip.values)
        if calls := [call for call in orders.calls if call.block in self._blocks]:
            values = self._run(calls, values, orders.kept)
        trip.values = pack(values | {number: self._kept[number] for number in orders.wanted & self._kept.keys()})
        if orders.question:
            question, *args = orders.question
            trip.answers.append(question(self._plan, *args))

    def _run(self, calls: list[Call], values: dict[int, Tensor], kept: set[int]) -> dict[int, Tensor]:
        given = [*values.values(), *deep_list(calls[0].args)]
        with netted(self._model.forward) as net:
            for call in calls:
                results = self._make(call, ChainMap(values, self._kept))
                self._kept |= {number: results[number] for number in kept.intersection(results)}
                values = {number: value for number, value in (values | results).items() if number in call.needed_later}
            if not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in given[:1]):
                net.trail.check(self._model, next(iter(results.values())))  # only this rank knows which block it was
        return values

    def _make(self, call: Call, known: ChainMap[int, Tensor]) -> dict[int, Tensor]:
        args, kwargs = swap((call.args, call.kwargs), Ref, lambda ref: known[ref.number])
        with ExitStack() as stack:
            if call.step:
                stack.enter_context(setting(current_step, call.step))
                stack.enter_context(attending_packed(self._model))
            result = self._blocks[call.block].forward(*args, **kwargs)  # its hooks have run at home
        if swap(result, Tensor, Form.of) != call.form:
            raise refusal("split-block", f"the result of {call.block} isn't like those of the blocks before it")
        return dict(zip(call.results, deep_list(result), strict=True))

    def _twin(self, number: int, blank: bytes) -> Any:
        if number not in self._kept:
            self._kept[number] = unpack(blank)
        return self._kept[number]

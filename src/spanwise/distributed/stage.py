"""A follower's part in a microbatch: it makes the calls of its own blocks."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from spanwise.distributed.microbatch import BlockCall, CallList, Microbatch, ResultRef, TensorSpec, map_arguments
from spanwise.distributed.remote_cache import OWN_REPLACEMENTS, KeptByNumber
from spanwise.distributed.serialization import pack, unpack
from spanwise.findings import refusal
from spanwise.planning.plan import Plan
from spanwise.runtime.hooks import guarded
from spanwise.utils.nested import leaves
from spanwise.utils.scoped import scoped_value
from spanwise.worker.cache.views import CacheView, StepView, current_view, view_of
from spanwise.worker.graphs.pool import NAME, GraphPool
from spanwise.worker.long_context import restoring_rope
from spanwise.worker.model_runner import prepare_blocks
from spanwise.worker.replacements import Replacements
from spanwise.worker.step_graphs import record_step

Values = dict[int, Tensor]  # blocks' results, by their numbers


class Stage:
    def __init__(self, model: Any, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._blocks = {name: model.get_submodule(name) for allocation in plan.gpus for name in allocation.blocks}
        self.replacements = Replacements(is_on=not model.forward.config.enforce_eager)
        self._kept = KeptByNumber({OWN_REPLACEMENTS: self.replacements})
        prepare_blocks(model, self.replacements)

    def serve(self, microbatch: Microbatch) -> None:
        self._kept.release(microbatch.released)
        if microbatch.failure:
            return
        call_list: CallList = unpack(microbatch.call_list, self._kept.find)
        values: dict[int, Tensor] = unpack(microbatch.values)
        if calls := [call for call in call_list.calls if call.block in self._blocks]:
            replayed = self._replay(calls, values)
            values = self._run_checked(calls, values, call_list.kept) if replayed is None else replayed
        microbatch.values = pack(
            values | {number: self._kept[number] for number in call_list.wanted & self._kept.keys()}
        )
        if call_list.rpc:
            rpc, *args = call_list.rpc
            microbatch.rpc_results.append(rpc(self._plan, *args))

    def _run_checked(self, calls: list[BlockCall], values: Values, kept: set[int]) -> Values:
        given = [*values.values(), *leaves(calls[0].args)]
        # Only a sequence that is answered alone is long enough to change a block's RoPE, and it only grows.
        restoring = restoring_rope(self._model) if calls[0].view is None else nullcontext()
        with guarded(self._model.forward) as guard, restoring:
            values, last = self._run(calls, values, kept)
            is_captured = calls[0].view and calls[0].view.access.metadata.is_captured  # rank 0 would repeat it
            if not is_captured and not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in given[:1]):
                # The input was finite, so only this rank can name a block that made NaN.
                guard.nan_tracker.check(self._model, last)
        return values

    def _run(self, calls: list[BlockCall], values: Values, kept: set[int]) -> tuple[Values, Tensor]:
        """The values that are needed later, and the last block's hidden state."""
        for call in calls:
            results = self._call_block(call, ChainMap(values, self._kept))
            self._kept |= {number: results[number] for number in kept.intersection(results)}
            values = {number: value for number, value in (values | results).items() if number in call.needed_later}
        return values, next(iter(results.values()))

    def _replay(self, calls: list[BlockCall], values: Values) -> Values | None:
        """None if the step has no graph here. Each shape is captured when it first comes, during rank 0's start."""
        if (view := calls[0].view) is None or not (metadata := view.access.metadata).is_captured:
            return None
        if (pool := view.access.kv_cache.graphs) is None:
            return None
        given = leaves([(call.args, call.kwargs) for call in calls], within=(tuple, list, dict))
        inputs = [view.access.locations, *(values[number] for number in sorted(values)), *dict.fromkeys(given)]
        if (shape := (len(metadata.rows), metadata.count, metadata.past)) not in pool.steps:
            pool.steps[shape] = None
            pool.attempt(NAME, len(metadata.rows), partial(self._record, pool, shape, view, calls, values, inputs))
        if pool.steps[shape] is None:
            return None
        numbers = calls[-1].needed_later & {*values, *(number for call in calls for number in call.results)}
        return dict(zip(sorted(numbers), pool.steps[shape](*inputs), strict=True))

    def _record(
        self,
        pool: GraphPool,
        shape: Hashable,
        view: StepView,
        calls: list[BlockCall],
        values: Values,
        inputs: list[Tensor],
    ) -> None:
        kv_cache, metadata = view.access.kv_cache, view.access.metadata

        def prepare(*fixed: Tensor) -> tuple[CacheView, Callable[[], list[Tensor]]]:
            own, swap = view_of(kv_cache, metadata, fixed[0]), dict(zip(inputs, fixed, strict=True)).__getitem__
            swapped = [
                replace(call.with_each(Tensor, swap).with_each(type(view), lambda _: own), view=own) for call in calls
            ]

            def work() -> list[Tensor]:
                with guarded(self._model.forward):
                    results, _ = self._run(swapped, map_arguments(values, Tensor, swap), set())
                return [results[number].cpu() for number in sorted(results)]

            return own, work

        pool.steps[shape] = record_step(pool, 0, self._model, inputs, prepare, (len(metadata.rows), metadata.count))

    def _call_block(self, call: BlockCall, known: ChainMap[int, Tensor]) -> dict[int, Tensor]:
        args, kwargs = map_arguments((call.args, call.kwargs), ResultRef, lambda ref: known[ref.number])
        with scoped_value(current_view, call.view):
            result = self._blocks[call.block].forward(*args, **kwargs)  # its PyTorch hooks have run on rank 0
        if map_arguments(result, Tensor, TensorSpec.of) != call.spec:
            raise refusal("split-block", f"the result of {call.block} isn't like those of the blocks before it")
        return dict(zip(call.results, leaves(result), strict=True))

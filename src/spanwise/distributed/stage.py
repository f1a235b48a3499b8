"""A follower's part in a microbatch: it makes the calls of its own blocks."""

from collections import ChainMap
from typing import Any

from torch import Tensor

from spanwise.distributed.microbatch import (
    BlockCall,
    CallList,
    Microbatch,
    ResultRef,
    TensorSpec,
    map_arguments,
    pack,
    unpack,
)
from spanwise.engine.cache.views import current_view, hook_blocks
from spanwise.engine.runners.cpu_linear import multiply_weight_first
from spanwise.findings import refusal
from spanwise.planning.plan import Plan
from spanwise.runtime.hooks import guarded
from spanwise.utils.nested import leaves
from spanwise.utils.scoped import scoped_value


class Stage:
    def __init__(self, model: Any, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._blocks = {name: model.get_submodule(name) for allocation in plan.gpus for name in allocation.blocks}
        self._kept: dict[int, Any] = {}  # results and KV caches, until rank 0 releases them
        hook_blocks(model)
        multiply_weight_first(model)

    def serve(self, microbatch: Microbatch) -> None:
        for number in microbatch.released:
            self._kept.pop(number, None)
        if microbatch.failure:
            return
        call_list: CallList = unpack(microbatch.call_list, self._remote_cache)
        values: dict[int, Tensor] = unpack(microbatch.values)
        if calls := [call for call in call_list.calls if call.block in self._blocks]:
            values = self._run(calls, values, call_list.kept)
        microbatch.values = pack(
            values | {number: self._kept[number] for number in call_list.wanted & self._kept.keys()}
        )
        if call_list.rpc:
            rpc, *args = call_list.rpc
            microbatch.rpc_results.append(rpc(self._plan, *args))

    def _run(self, calls: list[BlockCall], values: dict[int, Tensor], kept: set[int]) -> dict[int, Tensor]:
        given = [*values.values(), *leaves(calls[0].args)]
        with guarded(self._model.forward) as guard:
            for call in calls:
                results = self._call_block(call, ChainMap(values, self._kept))
                self._kept |= {number: results[number] for number in kept.intersection(results)}
                values = {number: value for number, value in (values | results).items() if number in call.needed_later}
            if not any(tensor.isnan().any() or tensor.isposinf().any() for tensor in given[:1]):
                # The input was finite, so only this rank can name a block that made NaN.
                guard.nan_tracker.check(self._model, next(iter(results.values())))
        return values

    def _call_block(self, call: BlockCall, known: ChainMap[int, Tensor]) -> dict[int, Tensor]:
        args, kwargs = map_arguments((call.args, call.kwargs), ResultRef, lambda ref: known[ref.number])
        with scoped_value(current_view, call.view):
            result = self._blocks[call.block].forward(*args, **kwargs)  # its PyTorch hooks have run on rank 0
        if map_arguments(result, Tensor, TensorSpec.of) != call.spec:
            raise refusal("split-block", f"the result of {call.block} isn't like those of the blocks before it")
        return dict(zip(call.results, leaves(result), strict=True))

    def _remote_cache(self, number: int, empty: bytes) -> Any:
        if number not in self._kept:
            self._kept[number] = unpack(empty)
        return self._kept[number]

"""The engine core of rank 0. It plans for all the ranks and waits for them to load, then serves as any other."""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from spanwise.distributed.cache_check import check_cache_across_stages
from spanwise.distributed.executor import PipelineGroup
from spanwise.distributed.joining import Assignment, join
from spanwise.distributed.microbatch import Microbatch
from spanwise.distributed.rank_info import name_of
from spanwise.distributed.shard_calls import connect_peers
from spanwise.distributed.shard_group import ShardGroup
from spanwise.distributed.transport import Transport
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Failed, ModelInfo, Progress
from spanwise.findings import Finding, findings_of
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.llm_engine import LLMEngine, plan_stages
from spanwise.planning.pipeline import GpusByRank, describe, merge_ranks, plan_for_rank
from spanwise.planning.plan import Plan
from spanwise.planning.tensor_parallel import describe_ranks, plan_of_rank, unshardable
from spanwise.runtime.loader import Loader
from spanwise.worker.step_tracer import StepTracer

_REFUSAL_GRACE = 1.0  # seconds for a refusal to reach the other ranks before this process ends

Division = tuple[Loader, Sequence[Plan], Sequence[Gpu]]  # the whole model's loader, each rank's plan, and all the GPUs


class Leader(LLMEngine):
    """A subclass says how the model is divided, and starts its `RankGroup`."""

    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        super().__init__(config, notify)
        self._checkpoint, self._meeting = join(config, self._notify)
        self._ranks = self._meeting.ranks
        self._followers = {number: name_of(number, self._ranks) for number in range(1, len(self._ranks))}
        self._loaded: queue.SimpleQueue[int] = queue.SimpleQueue()  # the numbers of the ranks that have
        self._transport = Transport(
            self._followers,
            self._meeting.key,
            self._deliver,
            lambda finding: self._deliver(Failed((finding,), lost=True)),
        )

    def _divide(self) -> Division:
        raise NotImplementedError

    def _plan(self) -> Loader:
        """Send each rank its part of the plan, or the refusal. Returns the loader of rank 0's part."""
        self._notify(Progress("planning"))
        try:
            whole, self._plans, machine = self._divide()
            whole.check()
        except Exception as error:
            for number in self._followers:
                self._transport.send(number, Failed(tuple(findings_of(error)), lost=True))
            time.sleep(_REFUSAL_GRACE)
            raise
        for number in self._followers:
            self._transport.send(number, Assignment(self._plans[number], machine))
        return replace(whole, plan=self._plans[0])

    def _wait_until_loaded(self) -> None:
        for _ in self._followers:
            self._loaded.get()

    def _deliver(self, message: Any) -> None:
        if isinstance(message, Failed):
            self._notify(message)  # the client then ends this process, wherever it is waiting
        else:
            self._loaded.put(message)


class PipelineLeader(Leader):
    def _divide(self) -> Division:
        assert self._config.rank
        may_choose = self._config.options.gpus is None and not self._config.rank.spans_machines

        def plan(gpus_by_rank: GpusByRank, is_last: bool) -> Loader:
            return Loader.for_gpus(self._checkpoint, merge_ranks(gpus_by_rank), is_last, StepTracer)

        whole, gpus_by_rank = plan_stages([info.gpus for info in self._ranks], plan, may_choose)
        lines = [f"the model runs in {len(gpus_by_rank)} stages.", *describe(whole.plan, gpus_by_rank)]
        self._notify(Finding("stages", "\n".join(lines), severity="note"))
        plans = [plan_for_rank(whole.plan, gpus_by_rank, number) for number in range(len(self._ranks))]
        return whole, plans, merge_ranks(gpus_by_rank)

    def _start_ranks(self, loader: Loader, model: Any) -> PipelineGroup:
        self._group = PipelineGroup(
            loader.plan, len(self._ranks), lambda microbatch: self._transport.send(1, microbatch)
        )
        self._group.whole_prompts = loader.whole_prompts
        self._group.attach(model, loader.needs.stack_names)
        self._wait_until_loaded()
        check_cache_across_stages(model, self._input_processor.example, loader.checkpoint.name, loader.plan.context)
        return self._group

    def _deliver(self, message: Any) -> None:
        if isinstance(message, Microbatch):
            self._group.on_returned(message)
        else:
            super()._deliver(message)


class ShardLeader(Leader):
    """Rank 0 of tensor parallelism."""

    def _divide(self) -> Division:
        whole = Loader.for_gpus(self._checkpoint, machine := describe_gpus(), engine=StepTracer)
        whole.check()
        # The links are tested before the followers take their cards.
        self._is_direct = len(whole.test_links(self._notify)) == len(self._ranks) * (len(self._ranks) - 1)
        lines = [f"the model runs in {len(self._ranks)} tensor-parallel ranks.", *describe_ranks(whole.plan)]
        self._notify(Finding("stages", "\n".join(lines), severity="note"))
        return whole, [plan_of_rank(whole.plan, number) for number in range(len(self._ranks))], machine

    def _plan(self) -> Loader:
        loader, meeting, limit = super()._plan(), self._meeting, self._config.hang_timeout
        self._peers = connect_peers(
            meeting.store, meeting.key, 0, len(self._ranks), loader.plan, limit, self._is_direct
        )
        for note in self._peers.notes:
            self._notify(note)
        return loader

    def _start_generation(self, loader: Loader) -> ModelInfo:
        """The batching trial shows that `generate()` works across the ranks too, but only if it is passed."""
        info = super()._start_generation(loader)
        if not self.worker.batching:
            example, name = self._input_processor.example, loader.checkpoint.name
            check_cache_across_stages(self._model, example, name, loader.plan.context, unshardable)
        return info

    def _start_ranks(self, loader: Loader, model: Any) -> ShardGroup:
        self._model, group = model, ShardGroup(loader.plan, self._peers, [*self._followers.values()])
        group.whole_prompts = loader.whole_prompts
        group.attach(model, self._plans[1].device_map)
        self._wait_until_loaded()
        return group

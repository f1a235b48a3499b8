"""The engine core of rank 0. It plans for all the ranks and waits for them to load, then serves as any other."""

import queue
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spanwise.distributed.cache_check import check_cache_across_stages
from spanwise.distributed.executor import PipelineGroup
from spanwise.distributed.joining import Assignment, join
from spanwise.distributed.microbatch import Microbatch
from spanwise.distributed.rank_info import name_of
from spanwise.distributed.transport import Transport
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Failed, Progress
from spanwise.findings import Finding, findings_of
from spanwise.llm_engine import LLMEngine, plan_stages
from spanwise.planning.pipeline import GpusByRank, describe, merge_ranks, plan_for_rank
from spanwise.runtime.loader import Loader
from spanwise.worker.step_tracer import StepTracer

_REFUSAL_GRACE = 1.0  # seconds for a refusal to reach the other ranks before this process ends


class Leader(LLMEngine):
    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        super().__init__(config, notify)
        self._checkpoint, meeting = join(config, self._notify)
        self._ranks = meeting.ranks
        self._followers = range(1, len(self._ranks))
        self._loaded: queue.SimpleQueue[int] = queue.SimpleQueue()  # the numbers of the ranks that have
        peers = {number: name_of(number, self._ranks) for number in self._followers}
        self._transport = Transport(
            peers, meeting.key, self._deliver, lambda finding: self._deliver(Failed((finding,), lost=True))
        )

    def _plan(self) -> Loader:
        """Send each rank its part of the plan, or the refusal. Returns the loader of rank 0's part."""
        self._notify(Progress("planning"))
        assert self._config.rank
        may_choose = self._config.options.gpus is None and not self._config.rank.spans_machines

        def plan(gpus_by_rank: GpusByRank, is_last: bool) -> Loader:
            return Loader.for_gpus(self._checkpoint, merge_ranks(gpus_by_rank), is_last, StepTracer)

        try:
            whole, gpus_by_rank = plan_stages([info.gpus for info in self._ranks], plan, may_choose)
            lines = [f"the model runs in {len(gpus_by_rank)} stages.", *describe(whole.plan, gpus_by_rank)]
            self._notify(Finding("stages", "\n".join(lines), severity="note"))
            whole.check()
        except Exception as error:
            for number in self._followers:
                self._transport.send(number, Failed(tuple(findings_of(error)), lost=True))
            time.sleep(_REFUSAL_GRACE)
            raise
        machine = merge_ranks(gpus_by_rank)
        for number in self._followers:
            self._transport.send(number, Assignment(plan_for_rank(whole.plan, gpus_by_rank, number), machine))
        return replace(whole, plan=plan_for_rank(whole.plan, gpus_by_rank, 0))

    def _start_ranks(self, loader: Loader, model: Any) -> PipelineGroup:
        self._group = PipelineGroup(
            loader.plan, len(self._ranks), lambda microbatch: self._transport.send(1, microbatch)
        )
        self._group.whole_prompts = loader.whole_prompts
        self._group.attach(model, loader.needs.stack_names)
        for _ in self._followers:
            self._loaded.get()
        check_cache_across_stages(model, self._input_processor.example, loader.checkpoint.name, loader.plan.context)
        return self._group

    def _deliver(self, message: Microbatch | Failed | int) -> None:
        if isinstance(message, Microbatch):
            self._group.on_returned(message)
        elif isinstance(message, Failed):
            self._notify(message)  # the client then ends this process, wherever it is waiting
        else:
            self._loaded.put(message)

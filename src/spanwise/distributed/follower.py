"""The worker of a rank other than 0: it loads its blocks, and serves microbatches until it or another rank fails."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from spanwise.distributed.joining import Assignment, join
from spanwise.distributed.microbatch import Microbatch
from spanwise.distributed.rank_info import attributed_to, name_of
from spanwise.distributed.stage import Stage
from spanwise.distributed.transport import Transport
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Crash, Failed, ModelInfo
from spanwise.findings import Finding
from spanwise.frontend.failures import failure_of
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.loader import Loader
from spanwise.utils.units import counted
from spanwise.verify import is_fatal
from spanwise.worker.loading import reporting_progress

_GRACE = 1.0  # seconds. Rank 0 should hear of a loss before it sees the ranks that end because of it


class Follower:
    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        assert config.rank
        self._config, self._notify, self._number = config, notify, config.rank.number
        self._checkpoint, meeting = join(config, notify)
        ranks = meeting.ranks
        self._name, self._next = name_of(self._number, ranks), (self._number + 1) % len(ranks)
        self._inbox: queue.SimpleQueue[Assignment | Microbatch] = queue.SimpleQueue()
        peers = {number: name_of(number, ranks) for number in (0, self._number - 1, self._next)}
        self._transport = Transport(peers, meeting.key, self._deliver, lambda finding: self._end((finding,)))

    def run(self) -> None:
        try:
            stage = self._load()
            while True:
                with suppress(queue.Empty):
                    self._serve(stage, self._inbox.get(timeout=1))
                self._notify(None)
        except Exception as error:
            failure = failure_of(error, self._config.debug)
            self._end(attributed_to(failure.findings, self._name), failure.crash)

    def _load(self) -> Stage:
        assignment = self._inbox.get()
        assert isinstance(assignment, Assignment)
        plan = assignment.plan
        loader = Loader.for_plan(self._checkpoint, assignment.machine, plan)
        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify)
            stage = Stage(model, plan)
        self._transport.send(0, self._number)
        blocks = counted(sum(len(allocation.blocks) for allocation in plan.gpus), "block")
        self._notify(
            ModelInfo(f"{blocks} in {plan.dtype}", plan.context, 0, False, False, frozenset(kernels_in_use(model)))
        )
        return stage

    def _serve(self, stage: Stage, microbatch: Any) -> None:
        try:
            with torch.inference_mode():
                stage.serve(microbatch)
        except Exception as error:
            if is_fatal(error):
                raise
            microbatch.failure = attributed_to(failure_of(error, self._config.debug).findings, self._name)
        if microbatch.failure or self._next == 0:
            microbatch.call_list = b""
        self._transport.send(self._next, microbatch)

    def _deliver(self, message: Assignment | Microbatch | Failed) -> None:
        if isinstance(message, Failed):
            self._notify(message)
        else:
            self._inbox.put(message)

    def _end(self, findings: tuple[Finding, ...], crash: Crash | None = None) -> None:
        """Report a failure to rank 0 and to this rank's client, which then ends the process."""
        self._transport.send(0, Failed(findings, lost=True))
        time.sleep(_GRACE)
        self._notify(Failed(findings, lost=True, crash=crash))

"""The worker of a rank other than 0: it loads its part of the model, and serves until it or another rank fails."""

import gc
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from spanwise.distributed.joining import Assignment, join
from spanwise.distributed.lockstep import OutOfStep
from spanwise.distributed.microbatch import Microbatch
from spanwise.distributed.rank_info import attributed_to, name_of
from spanwise.distributed.shard_calls import connect_peers
from spanwise.distributed.shard_runner import ShardRunner
from spanwise.distributed.stage import Stage
from spanwise.distributed.transport import Transport
from spanwise.engine.config import RANK_TIMEOUT, EngineConfig
from spanwise.engine.events import Crash, Failed, ModelInfo
from spanwise.findings import Finding
from spanwise.frontend.failures import failure_of
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.loader import Loader
from spanwise.utils.units import counted
from spanwise.verify import is_fatal
from spanwise.worker.loading import reporting_progress

_GRACE = 1.0  # seconds. Rank 0 should hear of a loss before it sees the ranks that end because of it
_HEARTBEAT = 1.0  # seconds between two to this rank's client


class Follower:
    """A subclass loads a stage or a shard, and serves it."""

    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        assert config.rank
        self._config, self._notify, self._number = config, notify, config.rank.number
        self._checkpoint, self._meeting = join(config, notify)
        ranks = self._meeting.ranks
        self._name, self._next = name_of(self._number, ranks), (self._number + 1) % len(ranks)
        self._inbox: queue.SimpleQueue[Assignment | Microbatch] = queue.SimpleQueue()
        neighbours = (self._number - 1, self._next) if config.options.shard_count == 1 else ()
        peers = {number: name_of(number, ranks) for number in (0, *neighbours)}
        self._transport = Transport(peers, self._meeting.key, self._deliver, lambda finding: self._end((finding,)))

    def run(self) -> None:
        try:
            self._load()
            while True:
                self._serve_a_while()
                self._notify(None)
        except OutOfStep as error:
            time.sleep(RANK_TIMEOUT * error.follows_a_loss)
            self._end((error.finding,))
        except Exception as error:
            failure = failure_of(error, self._config.debug)
            self._end(attributed_to(failure.findings, self._name), failure.crash)

    def _start(self, loader: Loader) -> tuple[Any, str]:
        """Load this rank's part. Returns the model, and what the part is."""
        raise NotImplementedError

    def _serve_a_while(self) -> None:
        raise NotImplementedError

    def _load(self) -> None:
        assignment = self._inbox.get()
        assert isinstance(assignment, Assignment)
        plan = assignment.plan
        loader = Loader.for_plan(self._checkpoint, assignment.machine, plan)
        model, part = self._start(loader)
        self._transport.send(0, self._number)
        self._notify(
            ModelInfo(f"{part} in {plan.dtype}", plan.context, 0, False, False, frozenset(kernels_in_use(model)))
        )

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


class StageFollower(Follower):
    def _start(self, loader: Loader) -> tuple[Any, str]:
        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify)
            self._stage = Stage(model, loader.plan)
        return model, counted(sum(len(allocation.blocks) for allocation in loader.plan.gpus), "block")

    def _serve_a_while(self) -> None:
        with suppress(queue.Empty):
            self._serve(self._inbox.get(timeout=_HEARTBEAT))

    def _serve(self, microbatch: Any) -> None:
        try:
            with torch.inference_mode():
                self._stage.serve(microbatch)
        except Exception as error:
            if is_fatal(error):
                raise
            microbatch.failure = attributed_to(failure_of(error, self._config.debug).findings, self._name)
        if microbatch.failure or self._next == 0:
            microbatch.call_list = b""
        self._transport.send(self._next, microbatch)


class ShardFollower(Follower):
    def _start(self, loader: Loader) -> tuple[Any, str]:
        meeting, limit = self._meeting, self._config.hang_timeout
        peers = connect_peers(meeting.store, meeting.key, self._number, len(meeting.ranks), loader.plan, limit)
        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify, generates=True)
            self._runner = ShardRunner(model, loader.plan, peers, self._name, self._config.debug)
        gc.freeze()  # a full collection on any rank would be a pause between tokens
        return model, "a shard"

    def _serve_a_while(self) -> None:
        """A heartbeat after each step would wake the client's process while this rank needs its core."""
        until = time.monotonic() + _HEARTBEAT
        while time.monotonic() < until:
            self._runner.serve(_HEARTBEAT)

"""The worker of a rank other than 0: it loads its blocks, and serves trips until something is lost."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from spanwise.engine.failures import failure_of, is_fatal
from spanwise.engine.messages import Failed, Ready
from spanwise.engine.pipeline.joining import Assignment, join
from spanwise.engine.pipeline.links import Links
from spanwise.engine.pipeline.member import blamed, name_of
from spanwise.engine.pipeline.stage import Stage
from spanwise.engine.pipeline.trip import Trip
from spanwise.engine.supervisor import Job
from spanwise.findings import Finding
from spanwise.runtime.loading import Loader
from spanwise.units import counted

_GRACE = 1.0  # seconds. Rank 0 should hear of a loss before it sees the ranks that end because of it


class Follower:
    def __init__(self, job: Job, notify: Callable[[Any], None]) -> None:
        assert job.rank
        self._job, self._notify, self._number = job, notify, job.rank.number
        self._checkpoint, members = join(job, notify)
        self._name, self._next = name_of(self._number, members), (self._number + 1) % len(members)
        self._inbox: queue.SimpleQueue[Assignment | Trip] = queue.SimpleQueue()
        peers = {number: name_of(number, members) for number in (0, self._number - 1, self._next)}
        self._links = Links(peers, self._deliver, lambda finding: self._end((finding,)))

    def run(self) -> None:
        try:
            stage = self._load()
            while True:
                with suppress(queue.Empty):
                    self._serve(stage, self._inbox.get(timeout=1))
                self._notify(None)
        except Exception as error:
            self._end(blamed(failure_of(error, self._job.debug).findings, self._name))

    def _load(self) -> Stage:
        assignment = self._inbox.get()
        assert isinstance(assignment, Assignment)
        plan = assignment.plan
        stage = Stage(Loader.assigned(self._checkpoint, assignment.machine, plan).load(self._notify), plan)
        self._links.send(0, self._number)
        blocks = counted(sum(len(share.blocks) for share in plan.gpus), "block")
        self._notify(Ready(f"{blocks} in {plan.dtype}", plan.context, 0, False, False))
        return stage

    def _serve(self, stage: Stage, trip: Any) -> None:
        try:
            with torch.inference_mode():
                stage.serve(trip)
        except Exception as error:
            if is_fatal(error):
                raise
            trip.failure = blamed(failure_of(error, self._job.debug).findings, self._name)
        if trip.failure or self._next == 0:
            trip.orders = b""
        self._links.send(self._next, trip)

    def _deliver(self, message: Assignment | Trip | Failed) -> None:
        if isinstance(message, Failed):
            self._notify(message)
        else:
            self._inbox.put(message)

    def _end(self, findings: tuple[Finding, ...]) -> None:
        """The supervisor ends this process when it is told."""
        self._links.send(0, Failed(findings, lost=True))
        time.sleep(_GRACE)
        self._notify(Failed(findings, lost=True))

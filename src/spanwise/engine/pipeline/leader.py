"""Rank 0's worker, until it has a model: it meets the others, plans for all, and waits for them to load."""

import queue
import time
from collections.abc import Callable
from typing import Any

from spanwise.engine.messages import Failed
from spanwise.engine.pipeline.joining import Assignment, join
from spanwise.engine.pipeline.links import Links
from spanwise.engine.pipeline.member import name_of
from spanwise.engine.pipeline.ring import Ring
from spanwise.engine.pipeline.trip import Trip
from spanwise.engine.supervisor import Job
from spanwise.findings import Finding, findings_of
from spanwise.planning.stages import as_one_machine, describe, part_of
from spanwise.runtime.loading import Loader

_FAREWELL = 1.0  # seconds for a refusal to reach the others


class Leader:
    def __init__(self, job: Job, notify: Callable[[Any], None]) -> None:
        self._notify = notify
        self._checkpoint, self._members = join(job, notify)
        self._others = range(1, len(self._members))
        self._loaded: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._ring = Ring(len(self._members), lambda trip: self._links.send(1, trip))
        peers = {number: name_of(number, self._members) for number in self._others}
        self._links = Links(peers, self._deliver, lambda finding: self._deliver(Failed((finding,), lost=True)))

    def plan(self) -> Loader:
        """Sends each rank its part, or the refusal. Returns the loader of rank 0's."""
        holdings = [member.gpus for member in self._members]
        machine = as_one_machine(holdings)
        try:
            whole = Loader.planned(self._checkpoint, machine)
            lines = [f"the model runs in {len(holdings)} stages.", *describe(whole.plan, holdings)]
            self._notify(Finding("stages", "\n".join(lines), severity="note"))
            whole.check()
        except Exception as error:
            for number in self._others:
                self._links.send(number, Failed(tuple(findings_of(error)), lost=True))
            time.sleep(_FAREWELL)
            raise
        for number in self._others:
            self._links.send(number, Assignment(part_of(whole.plan, holdings, number), machine))
        return Loader(self._checkpoint, part_of(whole.plan, holdings, 0), whole.demand)

    def connect(self, loader: Loader, model: Any) -> Ring:
        self._ring.adopt(model, loader.demand.stack_names, loader.plan.device_map)
        for _ in self._others:
            self._loaded.get()
        return self._ring

    def _deliver(self, message: Trip | Failed | int) -> None:
        if isinstance(message, Trip):
            self._ring.arrived(message)
        elif isinstance(message, Failed):
            self._notify(message)  # the supervisor ends this process, wherever it is waiting
        else:
            self._loaded.put(message)

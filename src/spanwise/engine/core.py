"""The engine's step. Token ids go in, and token ids come out."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from spanwise.engine.batch import Batch, Output
from spanwise.engine.scheduler import Scheduler


class Executor(Protocol):
    def execute(self, batch: Batch) -> Callable[[], list[Output]]:
        """Start a step. Returns the function that waits for its outputs. Steps are waited for in order."""


class EngineCore:
    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler, self.executor = scheduler, executor
        self._in_flight: deque[tuple[Batch, Callable[[], list[Output]]]] = deque()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._in_flight)

    def reset(self, scheduler: Scheduler) -> None:
        """Go on with a new scheduler, and without the steps that are in flight."""
        self.scheduler = scheduler
        self._in_flight.clear()

    def step(self) -> list[Output]:
        """Start a step, and finish the oldest. So the caller handles one step's text while the next one runs."""
        if len(self._in_flight) < self.scheduler.steps_in_flight:
            batch = self.scheduler.schedule()
            outputs = self.executor.execute(batch)
            if batch.rows:
                self._in_flight.append((batch, outputs))
            if not self._in_flight or (batch.rows and len(self._in_flight) < self.scheduler.steps_in_flight):
                return []
        batch, outputs = self._in_flight.popleft()
        return self.scheduler.update(batch, outputs())

"""Counts how many of the running requests are in each of the engine's forward passes."""

from collections.abc import Callable

from spanwise.engine.batch import Batch, Output
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence
from spanwise.worker.worker import Worker


class Occupancy:
    """An executor in front of the worker. Each pass of a step counts, since each reads all the weights."""

    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self._worker, self._scheduler = worker, scheduler
        self._rows = self._running = 0  # each summed over the passes

    @property
    def share(self) -> float | None:
        """None if nothing has been batched."""
        return self._rows / self._running if self._running else None

    def execute(self, batch: Batch) -> Callable[[], list[Output]]:
        present, before = {row.id for row in batch.rows}, self._worker.forward_passes
        running = sum(each.id in present or _is_under_way(each) for each in self._scheduler.running)
        outputs = self._worker.execute(batch)
        if passes := self._worker.forward_passes - before:
            self._rows += len(present)
            self._running += passes * running
        return outputs


def _is_under_way(sequence: Sequence) -> bool:
    """Whether its prefill has begun, and its last step hasn't."""
    return not sequence.is_done and 0 < sequence.scheduled < sequence.prompt_length + sequence.max_new_tokens - 1

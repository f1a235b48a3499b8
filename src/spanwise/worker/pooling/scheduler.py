"""Chooses the inputs of each step. It knows nothing of the model."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from spanwise.engine.events import Event, Failed, Finished, Pooled, Started
from spanwise.worker.pooling.inputs import Input

MAX_ROWS = 256
_SMALLEST_BUCKET = 32


class Job:
    """A request in the engine. Its inputs may be spread over many steps."""

    def __init__(self, inputs: list[Input], dimensions: int | None, emit: Callable[[Event], None]) -> None:
        self.waiting = sorted(inputs, key=lambda each: len(each.tokens))
        self.dimensions, self._emit = dimensions, emit
        self._unfinished, self._tokens = len(inputs), sum(len(each.tokens) for each in inputs)
        self._started = self.ended = False

    def take(self) -> Input:
        """Its longest waiting input."""
        if not self._started:
            self._started = True
            self._emit(Started())
        return self.waiting.pop()

    def deliver(self, result: Pooled) -> None:
        if not self.ended:
            self._emit(result)
            self._unfinished -= 1
        if not self._unfinished:
            self.end(Finished("stop", self._tokens, 0))

    def end(self, event: Finished | Failed) -> None:
        if not self.ended:
            self.ended = True
            self._emit(event)

    def cancel(self) -> None:
        self.ended = True


@dataclass(frozen=True)
class Row:
    job: Job
    input: Input


class PoolingScheduler:
    """Requests take turns to lead a step, so a large one holds no other up. The others fill the room that it leaves."""

    def __init__(self, step_tokens: int, context: int, max_rows: int) -> None:
        """`step_tokens` counts the padding too. An input that is longer has a step to itself."""
        self._step_tokens, self._context, self._max_rows = step_tokens, context, max_rows
        self._arrivals: deque[Job] = deque()
        self._jobs: list[Job] = []

    @property
    def busy(self) -> bool:
        return bool(self._arrivals or self._jobs)

    def add(self, job: Job) -> None:
        """One thread may do this while another schedules."""
        self._arrivals.append(job)

    def schedule(self) -> list[Row]:
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        jobs = [job for job in self._jobs if not job.ended]
        rows: list[Row] = []
        if jobs:
            bucket = self._bucket(jobs[0])
            room = min(max(self._step_tokens // bucket, 1), self._max_rows)
            for job in jobs:
                while job.waiting and len(rows) < room and self._bucket(job) == bucket:
                    rows.append(Row(job, job.take()))
        self._jobs = [job for job in (*jobs[1:], *jobs[:1]) if job.waiting]
        return rows

    def _bucket(self, job: Job) -> int:
        """The length of its next input, up to a power of two. A step has one bucket, so little of it is padding."""
        length = max(len(job.waiting[-1].tokens), _SMALLEST_BUCKET)
        return min(1 << (length - 1).bit_length(), self._context)

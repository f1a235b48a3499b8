"""Keeps a model running in a child process, and replaces the process when it dies, hangs or loses its CUDA context."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from spanwise.children import Child
from spanwise.engine.messages import Accepted, Event, Failed, Finished, Progress, Ready, Request, Started
from spanwise.engine.ranks import SILENCE, Rank
from spanwise.engine.templates import Template
from spanwise.findings import Finding, SpanwiseError
from spanwise.options import Options

MOST_RESTARTS = 5  # in a row, with no answer finished in between
_MOST_NOTES = 20
_MOST_LOSSES = 2  # that one request may be present at before it is accepted: it may be their cause


@dataclass(frozen=True)
class Job:
    """What a worker loads."""

    model: str
    options: Options
    template: Template | None = None
    needs_template: bool = False
    needs_images: bool = False
    contexts: int = 1  # how many full contexts to keep keys and values for, if memory allows
    hang_timeout: float | None = None  # seconds for one step
    debug: bool = False
    rank: Rank | None = None  # for one stage of a pipeline
    again: bool = False  # an earlier worker has loaded it


@dataclass
class _Ticket:
    request: Request
    deliver: Callable[[Event], None]
    accepted: bool = False
    started: bool = False
    losses: int = 0


class Engine:
    """Starts loading at once. `notify` and each request's `deliver` are called from the engine's own thread."""

    def __init__(self, job: Job, notify: Callable[[Finding], None]) -> None:
        self._job, self._tell = job, notify
        self.model: Ready | None = None  # known once it has first loaded
        self.ready = False
        self.progress = Progress("starting")
        self.notes: deque[Finding] = deque(maxlen=_MOST_NOTES)  # the latest that `notify` was given
        self.restarts = 0
        self.failure: Failed | None = None  # why there will be no more workers
        self._outage: Failed | None = None  # for new requests, while a pipeline is down
        self._worker = self._start_worker()
        self._tickets: dict[int, _Ticket] = {}
        self._numbers = itertools.count()
        self._losses_in_a_row = 0
        self._lock = threading.RLock()
        self._settled, self._closed = threading.Event(), threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def wait_until_ready(self) -> Ready:
        self._settled.wait()
        if self.model is None:
            raise SpanwiseError(*(self.failure.findings if self.failure else ()))
        return self.model

    def wait_until_ended(self) -> None:
        """By `close`, or by a failure that it stays down after."""
        self._supervisor.join()

    def submit(self, request: Request, deliver: Callable[[Event], None]) -> Callable[[], None]:
        """Returns the function that cancels it. While the worker is being replaced, a request waits.

        Not so in a pipeline, whose other ranks may never come back.
        """
        number = next(self._numbers)
        with self._lock:
            if failure := self.failure or self._outage:
                deliver(failure)
            else:
                self._tickets[number] = _Ticket(request, deliver)
                self._send(number, request)

        def cancel() -> None:
            with self._lock:
                if self._tickets.pop(number, None):
                    self._send(number, None)

        return cancel

    def load(self) -> tuple[int, int]:
        """How many requests are in flight, and how many wait."""
        with self._lock:
            started = sum(ticket.started for ticket in self._tickets.values())
            return started, len(self._tickets) - started

    def close(self, farewell: Failed | None = None) -> None:
        """`farewell` is for the requests that are still open, and any that come later."""
        with self._lock:
            self._closed.set()
            worker = self._worker
            if farewell and not self.failure:
                self._end_with(farewell)
        worker.stop()

    def _notify(self, finding: Finding) -> None:
        self.notes.append(finding)
        self._tell(finding)

    def _send(self, number: int, request: Request | None) -> None:
        if self.ready:
            self._worker.send((number, request))

    def _start_worker(self) -> Child:
        return Child("spanwise.engine.worker:serve", replace(self._job, again=self.model is not None))

    def _supervise(self) -> None:
        while True:
            worker = self._worker
            loss = self._listen(worker)
            self.ready, self.progress = False, Progress("starting")
            worker.stop()
            if self._closed.is_set():
                return
            self._losses_in_a_row += 1
            if not self._tries_again(loss):
                self._give_up(loss)
                return
            cause = loss.findings[0]
            self._notify(replace(cause, severity="warning", message=f"{cause.message}\nLoading the model again."))
            self._fail_those_in_flight(loss)
            self.restarts += 1
            self._closed.wait(2 ** (min(self._losses_in_a_row, MOST_RESTARTS) - 1) - 1)
            with self._lock:
                if self._closed.is_set():
                    return
                self._worker = self._start_worker()

    def _tries_again(self, loss: Failed) -> bool:
        """A pipeline doesn't give up, since the cause is often elsewhere: a machine that is off, say."""
        if self.model is None:
            return loss.findings[0].cause == "rank-lost"
        return loss.lost and (self._losses_in_a_row <= MOST_RESTARTS or self._job.rank is not None)

    def _listen(self, worker: Child) -> Failed:
        """Pass a worker's events on until it is lost, and say how."""
        rank, patience = self._job.rank, self._job.hang_timeout
        if rank and rank.number == 0 and patience:
            patience += SILENCE  # a rank that hangs holds this one up too, and is the one to be named
        whose = f"the process of rank {rank.number}" if rank else "the model's process"
        while True:
            try:
                message = worker.receive(patience if self.ready else None)
            except TimeoutError:
                what = f"{whose} hung: one step took over {self._job.hang_timeout:g} seconds"
                return _lost(what, "spanwise doctor tests the GPUs; if the model is only slow, raise --hang-timeout")
            except EOFError:
                return _lost(
                    f"{whose} ended with status {worker.stop()}", "if it was killed for lack of memory, dmesg says so"
                )
            if isinstance(message, SpanwiseError):
                return Failed(tuple(message.findings), lost=True)
            for number, event in message:
                if number is not None:
                    self._deliver(number, event)
                elif isinstance(event, Failed):
                    return event
                elif isinstance(event, Finding):
                    self._notify(event)
                elif isinstance(event, Progress):
                    self.progress = event
                elif isinstance(event, Ready):
                    self._resume(event)

    def _resume(self, model: Ready) -> None:
        if self._job.rank and self._job.rank.number:  # it finishes no answers, and rank 0 sets the pace
            self._losses_in_a_row = 0
        if self._outage:
            self._notify(Finding("stages", "the pipeline is whole again.", severity="note"))
        with self._lock:
            self.model, self.ready, self._outage = model, True, None
            for number, ticket in self._tickets.items():
                self._send(number, ticket.request)
        self._settled.set()

    def _deliver(self, number: int, event: Event) -> None:
        with self._lock:
            if (ticket := self._tickets.get(number)) is None:
                return
            ticket.accepted |= isinstance(event, Accepted)
            ticket.started |= isinstance(event, Started)
            if isinstance(event, Finished | Failed):
                del self._tickets[number]
            if isinstance(event, Finished):
                self._losses_in_a_row = 0
            ticket.deliver(event)

    def _fail_those_in_flight(self, loss: Failed) -> None:
        with self._lock:
            if self._job.rank and self._job.rank.number == 0:
                down = Finding("overloaded", f"the pipeline is down: {loss.findings[0].message}", "try again later")
                self._outage = Failed((down, *loss.findings), lost=True)
            if suspect := next((ticket for ticket in self._tickets.values() if not ticket.accepted), None):
                suspect.losses += 1
            for number, ticket in list(self._tickets.items()):
                if ticket.started or self._outage or ticket.losses > _MOST_LOSSES:
                    self._deliver(number, loss)

    def _give_up(self, loss: Failed) -> None:
        if self.model and loss.lost:
            self._notify(
                Finding("worker-died", f"the model failed {MOST_RESTARTS + 1} times in a row, and stays down.")
            )
        self._end_with(loss)

    def _end_with(self, failure: Failed) -> None:
        with self._lock:
            self.failure = failure
            for number in list(self._tickets):
                self._deliver(number, failure)
        self._settled.set()


def _lost(what: str, fix: str) -> Failed:
    return Failed((Finding("worker-died", f"{what}.", fix),), lost=True)

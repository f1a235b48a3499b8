"""The engine as its users see it: a client that starts the worker process, and replaces it when it dies or hangs."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Literal, Protocol, TypeVar

from spanwise.engine.config import RANK_TIMEOUT, EngineConfig
from spanwise.engine.events import (
    Accepted,
    Crash,
    Event,
    Failed,
    Fingerprint,
    Finished,
    LastEvent,
    ModelInfo,
    Progress,
    Proving,
    Started,
    TokenDelta,
    Waiting,
)
from spanwise.engine.recovery import Blame, Retries, crash_of, describe
from spanwise.engine.request import AnyRequest
from spanwise.findings import Finding, SpanwiseError, listing
from spanwise.utils.subprocesses import ChildProcess, Start, spawn

MAX_RESTARTS = 5  # in a row, with no answer finished in between
_MAX_NOTES = 20
CLOSED = Failed((Finding("model-stopped", "the engine was closed."),))
# What comes from the loop that loads and runs steps; None is its heartbeat. Another thread accepts requests.
_SIGNS_OF_PROGRESS = (NoneType, TokenDelta, Progress, ModelInfo)


Item = TypeVar("Item")
Status = Literal["loading", "ready", "restarting", "failed"]


@dataclass
class _OpenRequest:
    request: AnyRequest
    deliver: Callable[[Event], None]
    retries: Retries
    accepted: bool = False
    started: bool = False


@dataclass(frozen=True)
class Siblings:
    """What a replica's client shares with the others'. When it goes down it keeps no request, since they may be up."""

    lock: threading.RLock
    on_change: Callable[[], None]  # called under the lock, when this one has become ready or has ended


class Client(Protocol):
    """What `batch` needs of an engine, whether that is in a worker or in this process."""

    @property
    def failure(self) -> Failed | None: ...

    def wait_until_ready(self) -> ModelInfo: ...

    def wait_while_restarting(self) -> None: ...

    def submit(self, request: AnyRequest, deliver: Callable[[Event], None]) -> Callable[[], None]: ...

    def next_from(self, delivered: queue.SimpleQueue[Item]) -> Item:
        """Wait for an item of a queue that requests deliver their events to."""


class ServingClient(Client, Protocol):
    """A model in other processes: one engine, or several replicas. `EngineClient` says what each member means."""

    @property
    def model_info(self) -> ModelInfo | None: ...

    @property
    def ready(self) -> bool: ...

    @property
    def progress(self) -> Progress: ...

    @property
    def notes(self) -> Iterable[Finding]: ...

    @property
    def restarts(self) -> int: ...

    @property
    def replicas(self) -> Sequence["EngineClient"]: ...

    def follow_progress(self, listener: Callable[[Progress], None]) -> None: ...

    def wait_for_fingerprint(self) -> Fingerprint: ...

    def wait_until_ended(self) -> None: ...

    def request_counts(self) -> tuple[int, int]: ...

    def close(self, error: Failed | None = None) -> None: ...


def status_of(engine: ServingClient) -> Status:
    return "failed" if engine.failure else "ready" if engine.ready else "restarting" if engine.model_info else "loading"


class EngineClient:
    """Starts loading at once. `notify` and each request's `deliver` are called from the client's supervisor thread."""

    replicas: Sequence["EngineClient"] = ()  # it is one engine

    def __init__(
        self,
        config: EngineConfig,
        notify: Callable[[Finding], None],
        start: Start = spawn,
        siblings: Siblings | None = None,
    ) -> None:
        self._config, self._on_finding, self._start, self._siblings = config, notify, start, siblings
        self._group = "the group of ranks" if config.options.shard_count > 1 else "the pipeline"
        self.model_info: ModelInfo | None = None  # known once it has first loaded
        self.ready = False
        self.progress = Progress("starting")
        self._unfollowed: list[Progress] = []  # this worker's, until `follow_progress` is called
        self._on_progress: Callable[[Progress], None] = self._unfollowed.append
        self.notes: deque[Finding] = deque(maxlen=_MAX_NOTES)  # the latest that `notify` was given
        self._once_ready: dict[Finding, Finding | None] = {}  # what becomes of the notes that tell of loading
        self.restarts = 0
        self.failure: Failed | None = None  # set when the engine has failed for good
        self._ending: Failed | None = None  # what requests and waiters get, once it has failed for good or is closed
        self._pipeline_down: Failed | None = None  # for new requests, while a pipeline is down
        self._blame = Blame()
        self.fingerprint: Fingerprint | None = None  # of the first worker's files
        self._worker = self._start_worker()
        self._requests: dict[int, _OpenRequest] = {}
        self._request_ids = itertools.count()
        self._crashes_in_a_row = 0
        self._lock = siblings.lock if siblings else threading.RLock()
        self._fingerprints: queue.SimpleQueue[Fingerprint | Failed] = queue.SimpleQueue()
        self._loaded_or_failed, self._closed = threading.Event(), threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def follow_progress(self, listener: Callable[[Progress], None]) -> None:
        """`listener` is given all the progress of loading, including what came before this call."""
        with self._lock:
            for progress in self._unfollowed:
                listener(progress)
            self._on_progress = listener

    def wait_until_ready(self) -> ModelInfo:
        self._loaded_or_failed.wait()
        if self.model_info is None:
            raise SpanwiseError(*(self._ending.findings if self._ending else ()))
        return self.model_info

    def wait_while_restarting(self) -> None:
        while not (self.ready or self.failure or self._closed.wait(0.1)):
            pass

    def wait_for_fingerprint(self) -> Fingerprint:
        """With `reports_fingerprint`, what identifies the model. It is known before the weights are loaded."""
        found = self._fingerprints.get()
        if isinstance(found, Failed):
            raise SpanwiseError(*found.findings)
        return found

    def wait_until_ended(self) -> None:
        """Wait until the engine is closed, or has failed for good."""
        self._supervisor.join()

    def submit(
        self, request: AnyRequest, deliver: Callable[[Event], None], retries: Retries | None = None
    ) -> Callable[[], None]:
        """Send a request, whose events go to `deliver`. Returns the function that cancels it.

        While the worker is being replaced, the request waits. In a pipeline it fails instead, since the other ranks may
        never come back. `retries` are those that it has had on other replicas.
        """
        request_id = next(self._request_ids)
        with self._lock:
            if failure := self._ending or self._pipeline_down:
                deliver(failure)
            else:
                self._requests[request_id] = _OpenRequest(request, deliver, retries or Retries())
                self._send(request_id, request)

        def cancel() -> None:
            with self._lock:
                if self._requests.pop(request_id, None):
                    self._send(request_id, None)

        return cancel

    def next_from(self, delivered: queue.SimpleQueue[Item]) -> Item:
        return delivered.get()

    def request_counts(self) -> tuple[int, int]:
        """How many requests are running, and how many are waiting."""
        with self._lock:
            started = sum(entry.started for entry in self._requests.values())
            return started, len(self._requests) - started

    def close(self, error: Failed | None = None) -> None:
        """Stop the worker. Open and later requests fail, as does a wait for the load: with `error`, if given."""
        with self._lock:
            self._closed.set()
            worker = self._worker
            if not self.failure:
                self._end_with(error)
        worker.stop()

    def _notify(self, finding: Finding, local: bool = False) -> None:
        self.notes.append(finding)
        if local or not self._config.only_local_findings:
            self._on_finding(finding)

    def _send(self, request_id: int, request: AnyRequest | None) -> None:
        if self.ready:
            self._worker.send((request_id, request))

    def _start_worker(self) -> ChildProcess:
        config = replace(self._config, restarted=self.model_info is not None, barred=self._blame.barred)
        return ChildProcess(config.worker, config, start=self._start)

    def _supervise(self) -> None:
        """Listen to each worker until it fails, then start the next, after a delay that doubles."""
        while True:
            worker = self._worker
            failure = self._listen(worker)
            was_ready, self.ready, self.progress = self.ready, False, Progress("starting")
            worker.stop()
            if self._closed.is_set():
                return
            self._crashes_in_a_row += 1
            how = ""
            if blamed := self._blame.assign(failure.crash, has_loaded=self.model_info is not None):
                how = f", without {describe(blamed)}"
            elif not self._should_restart(failure):
                self._give_up(failure)
                return
            cause = failure.findings[0]
            warning = replace(cause, severity="warning", message=f"{cause.message}\nLoading the model again{how}.")
            self._once_ready[warning] = replace(warning, message=f"{cause.message}\nThe model was restarted{how}.")
            self._notify(warning, failure.local)
            self._fail_those_in_flight(failure, was_ready)
            self.restarts += 1
            self._closed.wait(2 ** (min(self._crashes_in_a_row, MAX_RESTARTS) - 1) - 1)
            with self._lock:
                if self._closed.is_set():
                    return
                self._unfollowed.clear()
                self._worker = self._start_worker()

    def _should_restart(self, failure: Failed) -> bool:
        """A pipeline never gives up, since the cause is often outside it: a machine that is off, say."""
        if self.model_info is None:  # another rank may be starting again without a fast path
            return self._config.rank is not None and failure.findings[0].cause in ("rank-lost", "fast-path")
        return failure.lost and (self._crashes_in_a_row <= MAX_RESTARTS or self._config.rank is not None)

    def _listen(self, worker: ChildProcess) -> Failed:
        """Deliver a worker's events until it fails, and return that failure."""
        rank, last_progress = self._config.rank, time.monotonic()
        process = f"the process of rank {rank.number}" if rank else "the model's process"
        while True:
            limit = self._limit_without_progress()
            try:
                message = worker.receive(limit and max(last_progress + limit - time.monotonic(), 0))
            except TimeoutError:
                stuck = "one step took" if self.ready else "its loading stood still for"
                fix = "spanwise doctor tests the GPUs; if the model is only slow, raise --hang-timeout"
                return _lost(f"{process} hung: {stuck} over {self._config.hang_timeout:g} seconds", fix, "other")
            except EOFError:
                fix = "if it was killed for lack of memory, dmesg says so"
                status = worker.stop()
                return _lost(f"{process} ended with status {status}", fix, crash_of(status))
            if isinstance(message, SpanwiseError):
                return Failed(tuple(message.findings), lost=True)
            for request_id, event in message:
                if request_id is not None:
                    self._deliver(request_id, event)
                elif isinstance(event, Failed):
                    return event
                elif isinstance(event, Fingerprint) and self.fingerprint not in (None, event):
                    return _files_changed(self._config)
                else:
                    self._on_engine_event(event)
                if isinstance(event, _SIGNS_OF_PROGRESS):
                    last_progress = time.monotonic()

    def _limit_without_progress(self) -> float | None:
        """Seconds. A rank's loading is limited too, since the other ranks wait for it."""
        rank, limit = self._config.rank, self._config.hang_timeout
        if limit is None or not (self.ready or (rank and self.progress.step == "loading")):
            return None
        # A rank that hangs holds rank 0 up too, and is the one to be named.
        return limit + RANK_TIMEOUT if rank and (rank.number == 0 or not self.ready) else limit

    def _on_engine_event(self, event: object) -> None:
        if isinstance(event, Finding):
            self._notify(event)
        elif isinstance(event, Waiting) and (rank := self._config.rank):
            absent = listing(f"rank {number}" for number in event.ranks)
            note = Finding("stages", f"rank {rank.number} is waiting for {absent}.", severity="note")
            self._once_ready[note] = None
            self._notify(note, local=0 in event.ranks)
        elif isinstance(event, Fingerprint):
            self.fingerprint = event
            self._fingerprints.put(event)
        elif isinstance(event, Proving):
            self._blame.note(event)
        elif isinstance(event, Progress):
            with self._lock:
                self.progress = event
                self._on_progress(event)
        elif isinstance(event, ModelInfo):
            self._on_ready(event)

    def _on_ready(self, model_info: ModelInfo) -> None:
        """Send the new worker every request that is still open."""
        if self._config.rank and self._config.rank.number:  # a follower finishes no answers, so loading counts
            self._crashes_in_a_row = 0
        if self._pipeline_down:
            self._notify(Finding("stages", f"{self._group} is whole again.", severity="note"))
        self.notes = deque(filter(None, (self._once_ready.get(note, note) for note in self.notes)), _MAX_NOTES)
        self._once_ready.clear()
        with self._lock:
            self.model_info, self.ready, self._pipeline_down = model_info, True, None
            for request_id, entry in self._requests.items():
                self._send(request_id, entry.request)
            if self._siblings:
                self._siblings.on_change()
        self._loaded_or_failed.set()

    def _deliver(self, request_id: int, event: Event) -> None:
        with self._lock:
            if (entry := self._requests.get(request_id)) is None:
                return
            entry.accepted |= isinstance(event, Accepted)
            entry.started |= isinstance(event, Started)
            if isinstance(event, LastEvent):
                del self._requests[request_id]
            if isinstance(event, Finished):
                self._crashes_in_a_row = 0
            entry.deliver(event)

    def _fail_those_in_flight(self, failure: Failed, was_ready: bool) -> None:
        """Fail the running requests, and keep the waiting ones. The one that was being tokenized is a suspect."""
        with self._lock:
            if self._config.rank and self._config.rank.number == 0:
                down = Finding("overloaded", f"{self._group} is down: {failure.findings[0].message}", "try again later")
                self._pipeline_down = Failed((down, *failure.findings), lost=True)
            suspect = next((entry for entry in self._requests.values() if was_ready and not entry.accepted), None)
            for request_id, entry in list(self._requests.items()):
                if entry is suspect and (ending := entry.retries.ending(failure)):
                    self._deliver(request_id, ending)
                elif entry.started or self._pipeline_down or self._siblings:
                    self._deliver(request_id, failure)

    def _give_up(self, failure: Failed) -> None:
        if self.model_info and failure.lost:
            self._notify(Finding("worker-died", f"the model failed {MAX_RESTARTS + 1} times in a row, and stays down."))
        elif self.model_info and self._config.is_serving:  # the server goes on, so nothing else would say why
            self._notify(failure.findings[0])
        self._end_with(failure)

    def _end_with(self, failure: Failed | None) -> None:
        with self._lock:
            self.failure, self._ending = failure, (ending := failure or CLOSED)
            self._fingerprints.put(ending)
            if self._siblings:
                self._siblings.on_change()
            for request_id in list(self._requests):
                self._deliver(request_id, ending)
        self._loaded_or_failed.set()


def _files_changed(config: EngineConfig) -> Failed:
    message = f"the files of {config.model} have changed, so it would restart as another model."
    fix = "to use the new files, start it again yourself"
    if config.reports_fingerprint:
        fix = "put the earlier files back and run again; or write to another file, or add --allow-mixed"
    return Failed((Finding("checkpoint-damaged", message, fix),))


def _lost(what: str, fix: str, crash: Crash | None) -> Failed:
    return Failed((Finding("worker-died", f"{what}.", fix),), lost=True, local=True, crash=crash)

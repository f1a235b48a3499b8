"""Keeps a model running in a child process, and replaces the process when its CUDA context is lost."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from spanwise.children import Child
from spanwise.engine.messages import Cancel, Failed, Finished, Ready, Request
from spanwise.engine.templates import Template
from spanwise.findings import Finding, SpanwiseError
from spanwise.options import Options


@dataclass(frozen=True)
class Job:
    """What a worker loads."""

    model: str
    options: Options
    template: Template | None = None
    needs_images: bool = False
    debug: bool = False


class _WorkerLost(SpanwiseError):
    pass


class Engine:
    """Answers one request at a time. Notes and warnings go to `notify`; errors are raised."""

    def __init__(self, job: Job, notify: Callable[[Finding], None]) -> None:
        self._job, self._notify = job, notify
        self._worker: Child | None = None
        self._unfinished = False

    def start(self) -> Ready:
        self._worker = Child("spanwise.engine.worker:serve", self._job)
        try:
            return self._receive()
        except BaseException:
            self.close()
            raise

    def close(self) -> int | None:
        worker, self._worker, self._unfinished = self._worker, None, False
        return worker.stop() if worker else None

    def answer(self, request: Request) -> Iterator[str | Finished]:
        """The answer's text, piece by piece. It may be abandoned at any point.

        If the worker is lost, a new one is given the same request and seed, and the answer goes on where it was.
        """
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=random.getrandbits(63)))
        shown = 0
        try:
            for event in self._attempt(request):
                shown += len(event) if isinstance(event, str) else 0
                yield event
            return
        except _WorkerLost as lost:
            cause = lost.findings[0]
            self._notify(replace(cause, severity="warning", message=f"{cause.message}\nLoading the model again."))
        for event in self._attempt(request):
            if isinstance(event, str):
                event, shown = event[shown:], max(shown - len(event), 0)
            if event:
                yield event

    def cancel(self) -> None:
        if self._worker and self._unfinished:
            self._worker.send(Cancel())

    def _attempt(self, request: Request) -> Iterator[str | Finished]:
        self.cancel()
        while self._unfinished:  # the rest of an abandoned answer
            self._receive()
        if self._worker is None:
            self.start()
        assert self._worker
        self._worker.send(request)
        self._unfinished = True
        while self._unfinished:
            yield self._receive()

    def _receive(self) -> Any:
        assert self._worker
        try:
            while isinstance(message := self._worker.receive(), Finding):
                self._notify(message)
        except EOFError:
            status = self.close()
            fix = "if the system killed it for lack of memory, `dmesg` says so"
            raise _WorkerLost(Finding("worker-died", f"the model's process ended with status {status}.", fix)) from None
        if isinstance(message, SpanwiseError):
            raise message
        if isinstance(message, Failed | Finished):
            self._unfinished = False
        if isinstance(message, Failed):
            if message.fatal:
                self.close()
            raise (_WorkerLost if message.fatal else SpanwiseError)(*message.findings)
        return message

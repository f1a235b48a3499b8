"""The engine as the routes see it: a name, limits, metrics, and events that can be awaited."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from spanwise.engine.messages import Event, Failed, Finished, Piece, Ready, Request
from spanwise.engine.supervisor import Engine
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.server.metrics import Metrics


@dataclass(eq=False)
class Service:
    engine: Engine
    names: Sequence[str]  # the first is the one that it lists
    most_waiting: int
    metrics: Metrics = field(init=False)
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.engine)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def status(self) -> Literal["loading", "ready", "restarting", "failed"]:
        engine = self.engine
        return "failed" if engine.failure else "ready" if engine.ready else "restarting" if engine.model else "loading"

    def model(self) -> Ready:
        if self.engine.failure:
            what = "has failed too often, and stays down" if self.engine.model else "failed to load"
            raise SpanwiseError(Finding("overloaded", f"the model {what}."), *self.engine.failure.findings)
        if self.engine.model is None:
            raise refusal("overloaded", "the model is still loading.")
        return self.engine.model

    def require_room(self, answers: int) -> None:
        if self.engine.load()[1] + answers > self.most_waiting:
            raise refusal("overloaded", f"the queue is full: it holds {self.most_waiting} answers.", "try again soon")

    def submit(self, requests: Sequence[Request], streams: bool) -> "Flight":
        self.require_room(len(requests))
        return Flight(self, requests, streams)


class Flight:
    """The choices of one HTTP request, from submission until they end or `close` cancels them."""

    def __init__(self, service: Service, requests: Sequence[Request], streams: bool) -> None:
        self._metrics, self._loop = service.metrics, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._streams = streams
        self._held: list[tuple[int, Event]] = []
        self._since: float | None = time.monotonic()  # until the first token
        self.choices = self.unfinished = len(requests)
        self._cancels = [service.engine.submit(each, partial(self._put, index)) for index, each in enumerate(requests)]

    async def next(self, timeout: float) -> tuple[int, Event] | None:
        """A choice's index and its event, or None after `timeout`. Raises when a choice fails."""
        try:
            waiting = self._events.empty()
            index, event = await asyncio.wait_for(self._events.get(), timeout) if waiting else self._events.get_nowait()
        except asyncio.TimeoutError:
            return None
        if isinstance(event, Finished):
            self.unfinished -= 1
            self._metrics.count(event)
        elif isinstance(event, Failed):
            self.close("failed")
            raise SpanwiseError(*event.findings)
        return index, event

    def close(self, outcome: str = "cancelled") -> None:
        for cancel in self._cancels:
            cancel()
        self._metrics.answers.labels(outcome).inc(self.unfinished)
        self.unfinished = 0

    def _put(self, index: int, event: Event) -> None:
        """In the engine's thread. Text that nobody streams waits for a later event, and doesn't wake the loop."""
        if isinstance(event, Piece) and self._since is not None:
            self._metrics.first_token.observe(time.monotonic() - self._since)
            self._since = None
        self._held.append((index, event))
        if self._streams or not isinstance(event, Piece):
            self._loop.call_soon_threadsafe(self._queue, self._held)
            self._held = []

    def _queue(self, arrivals: list[tuple[int, Event]]) -> None:
        for arrival in arrivals:
            self._events.put_nowait(arrival)

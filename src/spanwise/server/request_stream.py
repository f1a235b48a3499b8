"""Brings the engine's events for one HTTP request from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from spanwise.engine.client import ServingClient
from spanwise.engine.events import Event, Failed, Finished, TokenDelta
from spanwise.engine.request import AnyRequest
from spanwise.findings import SpanwiseError
from spanwise.server.exchange import Exchange
from spanwise.server.metrics import Metrics


class RequestStream:
    """The events of all the choices of one HTTP request, from submission until they end or `close` cancels them."""

    def __init__(self, metrics: Metrics, streams: bool, exchange: Exchange) -> None:
        self._metrics, self._exchange, self._loop = metrics, exchange, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._streams = streams
        self._held: list[tuple[int, Event]] = []
        self._submitted_at: float | None = time.monotonic()  # until the first token
        self.choices = self.unfinished = 0
        self._cancels: list[Callable[[], None]] = []

    def submit(self, engine: ServingClient, request: AnyRequest) -> None:
        """Add a choice."""
        self._cancels.append(engine.submit(request, partial(self._put, self.choices)))
        self.choices += 1
        self.unfinished += 1

    async def next(self, timeout: float | None = None) -> tuple[int, Event] | None:
        """A choice's index and its event, or None after `timeout`. Raises when a choice fails."""
        try:
            waiting = self._events.empty()
            index, event = await asyncio.wait_for(self._events.get(), timeout) if waiting else self._events.get_nowait()
        except asyncio.TimeoutError:
            return None
        if isinstance(event, Finished):
            self.unfinished -= 1
            self._metrics.count(event)
            self._exchange.answers[index] = event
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
        """Called in the client's thread. Unless the response is streamed, text waits here and doesn't wake the loop."""
        if isinstance(event, TokenDelta) and self._submitted_at is not None:
            self._exchange.first_token = time.monotonic()
            self._metrics.first_token.observe(self._exchange.first_token - self._submitted_at)
            self._submitted_at = None
        self._held.append((index, event))
        if self._streams or not isinstance(event, TokenDelta):
            self._loop.call_soon_threadsafe(self._queue, self._held)
            self._held = []

    def _queue(self, items: list[tuple[int, Event]]) -> None:
        for item in items:
            self._events.put_nowait(item)

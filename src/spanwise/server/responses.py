"""Turns a request's events into one JSON response or a stream of server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from spanwise.engine.events import Accepted, Finished, TokenDelta
from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.formatters.base import Formatter, Json
from spanwise.server.errors import AsciiJson, error_body
from spanwise.server.exchange import Exchange
from spanwise.server.request_stream import RequestStream

KEEP_ALIVE = 5.0  # seconds
_POLL = 0.5  # seconds between looks at the clock, for a keep-alive
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class ResponseWriter:
    def __init__(self, submit: Callable[[], Awaitable[RequestStream]], formatter: Formatter, request: Request) -> None:
        """`submit` may have to wait for the model to load."""
        self._submit, self._formatter = submit, formatter
        self._path, self._exchange = request.url.path, Exchange.of(request.scope)

    async def whole(self) -> Response:
        stream = await self._submit()
        deltas: list[list[TokenDelta]] = [[] for _ in range(stream.choices)]
        finished: dict[int, Finished] = {}
        while stream.unfinished:
            match await stream.next():
                case index, TokenDelta() as delta:
                    deltas[index].append(delta)
                case index, Finished() as ending:
                    finished[index] = ending
                case _, Finding() as note:
                    self._formatter.note(note)
        return await run_in_threadpool(lambda: AsciiJson(self._formatter.whole(deltas, finished)))

    async def stream(self) -> Response:
        """The status waits a little for the engine to accept the prompt, so that a bad one gets a plain 400."""
        accepted = self._exchange.start(self._until_accepted())
        await asyncio.wait([accepted], timeout=KEEP_ALIVE)
        if accepted.done():
            accepted.result()
        return StreamingResponse(self._lines(accepted), media_type="text/event-stream", headers=_UNBUFFERED)

    async def _until_accepted(self) -> tuple[RequestStream, int]:
        """The stream, and the tokens of its first prompt."""
        stream = await self._submit()
        while True:
            match await stream.next():
                case _, Accepted(prompt_tokens):
                    return stream, prompt_tokens

    async def _lines(self, accepted: "asyncio.Task[tuple[RequestStream, int]]") -> AsyncIterator[str]:
        formatter, self._exchange.is_abandoned = self._formatter, True  # were it to end here
        while not accepted.done():
            yield formatter.keep_alive()
            await asyncio.wait([accepted], timeout=KEEP_ALIVE)
        try:
            stream, prompt_tokens = accepted.result()
            yield self._text_of(formatter.opening(stream.choices, prompt_tokens))
            async for text in self._answer(stream):
                yield text
        except SpanwiseError as error:
            self._exchange.failure = error.findings[0].cause
            self._exchange.is_abandoned = False
            yield self._text_of(formatter.failure(error_body(error.findings, self._path)))
        yield formatter.last_line()

    async def _answer(self, stream: RequestStream) -> AsyncIterator[str]:
        formatter, last_sent = self._formatter, time.monotonic()
        while stream.unfinished:
            match await stream.next(_POLL):
                case index, TokenDelta() | Finished() as event:
                    text = self._text_of(formatter.events(index, event))
                case _, Finding() as note:
                    text = self._text_of(formatter.note(note))
                case _:
                    text = ""
            self._exchange.is_abandoned = stream.unfinished > 0
            if text or time.monotonic() - last_sent >= KEEP_ALIVE:
                yield text or formatter.keep_alive()
                last_sent = time.monotonic()

    def _text_of(self, events: Iterable[Json]) -> str:
        return "".join(map(self._formatter.line, events))

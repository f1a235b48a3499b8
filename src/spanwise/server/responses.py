"""Turns a request's events into one JSON response or a stream of server-sent events."""

import time
from collections.abc import AsyncIterator, Iterable

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from spanwise.engine.events import Accepted, Finished, TokenDelta
from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.formatters.base import Formatter, Json
from spanwise.server.errors import AsciiJson, error_body
from spanwise.server.request_stream import RequestStream

KEEP_ALIVE = 5.0  # seconds
_POLL = 0.5  # seconds between checks for a client that has disconnected


class ResponseWriter:
    def __init__(self, stream: RequestStream, formatter: Formatter, request: Request) -> None:
        self._stream, self._formatter, self._request = stream, formatter, request

    async def send(self, streams: bool) -> Response:
        try:
            return await (self._start_stream() if streams else self._collect())
        except BaseException:
            self._stream.close()
            raise

    async def _collect(self) -> Response:
        deltas: list[list[TokenDelta]] = [[] for _ in range(self._stream.choices)]
        finished: dict[int, Finished] = {}
        checked = time.monotonic()
        while self._stream.unfinished:
            match await self._stream.next(_POLL):
                case index, TokenDelta() as delta:
                    deltas[index].append(delta)
                case index, Finished() as ending:
                    finished[index] = ending
                case _, Finding() as note:
                    self._formatter.note(note)
            if time.monotonic() - checked >= _POLL:
                checked = time.monotonic()
                if await self._request.is_disconnected():
                    self._stream.close()
                    return Response(status_code=499)
        return await run_in_threadpool(lambda: AsciiJson(self._formatter.whole(deltas, finished)))

    async def _start_stream(self) -> Response:
        """Send the status only once the engine has accepted the prompt, so that a bad one gets a plain 400."""
        while (item := await self._stream.next(KEEP_ALIVE)) and not isinstance(item[1], Accepted):
            pass
        prompt_tokens = item[1].prompt_tokens if item and isinstance(item[1], Accepted) else 0
        return _EventStream(self._lines(prompt_tokens), self._stream)

    async def _lines(self, prompt_tokens: int) -> AsyncIterator[str]:
        formatter, last_sent = self._formatter, time.monotonic()
        yield self._text_of(formatter.opening(self._stream.choices, prompt_tokens))
        try:
            while self._stream.unfinished:
                match await self._stream.next(_POLL):
                    case index, TokenDelta() | Finished() as event:
                        text = self._text_of(formatter.events(index, event))
                    case _, Finding() as note:
                        text = self._text_of(formatter.note(note))
                    case _:
                        text = ""
                if text or time.monotonic() - last_sent >= KEEP_ALIVE:
                    yield text or ": keep-alive\n\n"
                    last_sent = time.monotonic()
        except SpanwiseError as error:
            yield self._text_of(formatter.failure(error_body(error.findings, self._request.url.path)))
        yield formatter.last_line()

    def _text_of(self, events: Iterable[Json]) -> str:
        return "".join(map(self._formatter.line, events))


class _EventStream(StreamingResponse):
    """Cancels the request's choices when the response ends, as it does when the client disconnects."""

    def __init__(self, lines: AsyncIterator[str], stream: RequestStream) -> None:
        super().__init__(
            lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._stream.close()

"""Turns a request's events into one JSON response or a stream of server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from spanwise.engine.events import Accepted, Finished, TokenDelta
from spanwise.findings import SpanwiseError
from spanwise.protocol.formatters import Json, usage_of
from spanwise.protocol.requests import CompletionRequest
from spanwise.server.errors import error_body
from spanwise.server.request_stream import RequestStream

KEEP_ALIVE = 5.0  # seconds
_POLL = 0.5  # seconds between checks for a client that has disconnected


class ResponseWriter:
    def __init__(self, stream: RequestStream, body: CompletionRequest, model: str) -> None:
        self._stream, self._formatter, self._body = stream, body.formatter(), body
        self._head = {
            "id": f"{self._formatter.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._deltas: list[list[TokenDelta]] = [[] for _ in range(stream.choices)]
        self._finished: dict[int, Finished] = {}

    async def send(self, request: Request) -> Response:
        try:
            return await (self._start_stream() if self._body.stream else self._collect(request))
        except BaseException:
            self._stream.close()
            raise

    async def _collect(self, request: Request) -> Response:
        checked = time.monotonic()
        while self._stream.unfinished:
            self._record(await self._stream.next(_POLL))
            if time.monotonic() - checked >= _POLL:
                checked = time.monotonic()
                if await request.is_disconnected():
                    self._stream.close()
                    return Response(status_code=499)
        choices = self._formatter.choices(self._deltas, self._finished)
        return JSONResponse(
            {
                **self._head,
                "object": self._formatter.object_name,
                "choices": choices,
                "usage": usage_of(self._finished, self._body.n or 1),
            }
        )

    async def _start_stream(self) -> Response:
        """Send the status only once the engine has accepted the prompt, so that a bad one gets a plain 400."""
        while (item := await self._stream.next(KEEP_ALIVE)) and not isinstance(item[1], Accepted):
            pass
        return _EventStream(self._lines(), self._stream)

    async def _lines(self) -> AsyncIterator[str]:
        if opening := self._formatter.opening():
            for index in range(self._stream.choices):
                yield self._line([{"index": index, **opening}])
        last_sent = time.monotonic()
        try:
            while self._stream.unfinished:
                choice = self._record(await self._stream.next(_POLL))
                lines = list(self._chunks_for(choice)) if choice is not None else []
                if lines or time.monotonic() - last_sent >= KEEP_ALIVE:
                    yield "".join(lines) or ": keep-alive\n\n"
                    last_sent = time.monotonic()
        except SpanwiseError as error:
            yield f"data: {json.dumps(error_body(error.findings))}\n\n"
        else:
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield self._line([], usage=usage_of(self._finished, self._body.n or 1))
        yield "data: [DONE]\n\n"

    def _chunks_for(self, index: int) -> Iterator[str]:
        reason = self._finished[index].finish_reason if index in self._finished else None
        if reason or not self._formatter.needs_whole_text:
            deltas, self._deltas[index] = self._deltas[index], []
            yield self._line([{"index": index, **self._formatter.chunk(index, deltas, reason)}])

    def _record(self, item: tuple[int, object] | None) -> int | None:
        """Store an event. Returns the index of its choice if that now has something to send."""
        match item:
            case index, TokenDelta() as delta:
                self._deltas[index].append(delta)
            case index, Finished() as finished:
                self._finished[index] = finished
            case _:
                return None
        return index

    def _line(self, choices: list[Json], **rest: Any) -> str:
        chunk = {**self._head, "object": self._formatter.chunk_object_name, "choices": choices, **rest}
        return f"data: {json.dumps(chunk)}\n\n"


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

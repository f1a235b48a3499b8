"""Turns a request's events into one JSON response or a stream of server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from spanwise.engine.events import Accepted, Finished, TokenDelta
from spanwise.findings import SpanwiseError
from spanwise.protocol.requests import CompletionRequest
from spanwise.server.errors import error_body
from spanwise.server.request_stream import RequestStream

KEEP_ALIVE = 5.0  # seconds
_POLL = 0.5  # seconds between checks for a client that has disconnected
Json = dict[str, Any]


class ResponseFormatter(ABC):
    """Formats the choices of one kind of completion: chat or text."""

    id_prefix: str
    object_name: str
    chunk_object_name: str
    needs_whole_text = False  # it has to see a choice's whole text before it can send any

    @abstractmethod
    def whole(self, deltas: Sequence[TokenDelta], reason: str) -> Json: ...

    @abstractmethod
    def chunk(self, index: int, deltas: Sequence[TokenDelta], reason: str | None) -> Json: ...

    def opening(self) -> Json | None:
        """The first chunk of each streamed choice, if there is one before any text."""
        return None


class ResponseWriter:
    def __init__(
        self, stream: RequestStream, formatter: ResponseFormatter, body: CompletionRequest, model: str
    ) -> None:
        self._stream, self._formatter, self._body = stream, formatter, body
        self._head = {
            "id": f"{formatter.id_prefix}-{secrets.token_hex(12)}",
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
        choices = [
            {"index": i, **self._formatter.whole(deltas, self._finished[i].finish_reason)}
            for i, deltas in enumerate(self._deltas)
        ]
        return JSONResponse(
            {**self._head, "object": self._formatter.object_name, "choices": choices, "usage": self._usage()}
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
                yield self._line([], usage=self._usage())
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

    def _usage(self) -> Json:
        prompts = [finished for index, finished in self._finished.items() if index % (self._body.n or 1) == 0]
        prompt_tokens, completion_tokens = (
            sum(each.prompt_tokens for each in prompts),
            sum(e.new_tokens for e in self._finished.values()),
        )
        reused = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": reused,
        }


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

"""Turns a flight's events into one JSON reply or a stream, for either kind of completion."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from spanwise.engine.messages import Accepted, Finished, Piece
from spanwise.findings import SpanwiseError
from spanwise.server.errors import error_body
from spanwise.server.schema import Completion
from spanwise.server.service import Flight

KEEP_ALIVE = 5.0  # seconds
_POLL = 0.5  # for a client that has gone
Json = dict[str, Any]


class Form(ABC):
    """How one kind of completion spells its choices."""

    id_prefix: str
    whole_name: str
    chunk_name: str
    holds_back = False  # it has to see a choice's whole text before it can send any

    @abstractmethod
    def whole(self, pieces: Sequence[Piece], reason: str) -> Json: ...

    @abstractmethod
    def chunk(self, index: int, pieces: Sequence[Piece], reason: str | None) -> Json: ...

    def opening(self) -> Json | None:
        return None


class Reply:
    def __init__(self, flight: Flight, form: Form, asked: Completion, model: str) -> None:
        self._flight, self._form, self._asked = flight, form, asked
        self._head = {"id": f"{form.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._pieces: list[list[Piece]] = [[] for _ in range(flight.choices)]
        self._endings: dict[int, Finished] = {}

    async def send(self, request: Request) -> Response:
        try:
            return await (self._start_stream() if self._asked.stream else self._collect(request))
        except BaseException:
            self._flight.close()
            raise

    async def _collect(self, request: Request) -> Response:
        checked = time.monotonic()
        while self._flight.unfinished:
            self._note(await self._flight.next(_POLL))
            if time.monotonic() - checked >= _POLL:
                checked = time.monotonic()
                if await request.is_disconnected():
                    self._flight.close()
                    return Response(status_code=499)
        choices = [
            {"index": i, **self._form.whole(pieces, self._endings[i].finish_reason)}
            for i, pieces in enumerate(self._pieces)
        ]
        return JSONResponse({**self._head, "object": self._form.whole_name, "choices": choices, "usage": self._usage()})

    async def _start_stream(self) -> Response:
        """The status goes out once the prompt has been checked, so that a bad one is a plain 400."""
        while (arrival := await self._flight.next(KEEP_ALIVE)) and not isinstance(arrival[1], Accepted):
            pass
        return _Stream(self._lines(), self._flight)

    async def _lines(self) -> AsyncIterator[str]:
        if opening := self._form.opening():
            for index in range(self._flight.choices):
                yield self._line([{"index": index, **opening}])
        spoke = time.monotonic()
        try:
            while self._flight.unfinished:
                choice = self._note(await self._flight.next(_POLL))
                lines = list(self._due(choice)) if choice is not None else []
                if lines or time.monotonic() - spoke >= KEEP_ALIVE:
                    yield "".join(lines) or ": keep-alive\n\n"
                    spoke = time.monotonic()
        except SpanwiseError as error:
            yield f"data: {json.dumps(error_body(error.findings))}\n\n"
        else:
            if self._asked.stream_options and self._asked.stream_options.include_usage:
                yield self._line([], usage=self._usage())
        yield "data: [DONE]\n\n"

    def _due(self, index: int) -> Iterator[str]:
        reason = self._endings[index].finish_reason if index in self._endings else None
        if reason or not self._form.holds_back:
            pieces, self._pieces[index] = self._pieces[index], []
            yield self._line([{"index": index, **self._form.chunk(index, pieces, reason)}])

    def _note(self, arrival: tuple[int, object] | None) -> int | None:
        """The choice that has something new, if any."""
        match arrival:
            case index, Piece() as piece:
                self._pieces[index].append(piece)
            case index, Finished() as ending:
                self._endings[index] = ending
            case _:
                return None
        return index

    def _line(self, choices: list[Json], **rest: Any) -> str:
        return f"data: {json.dumps({**self._head, 'object': self._form.chunk_name, 'choices': choices, **rest})}\n\n"

    def _usage(self) -> Json:
        prompts = [ending for index, ending in self._endings.items() if index % (self._asked.n or 1) == 0]
        read, written = sum(each.prompt_tokens for each in prompts), sum(e.new_tokens for e in self._endings.values())
        reused = {"cached_tokens": sum(each.reused_tokens for each in prompts)}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": reused,
        }


class _Stream(StreamingResponse):
    def __init__(self, lines: AsyncIterator[str], flight: Flight) -> None:
        super().__init__(
            lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )
        self._flight = flight

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._flight.close()

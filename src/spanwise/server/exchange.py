"""One HTTP request from its arrival to the end of its response: what it holds, and what became of it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanwise.engine.events import Finished

CLIENT_LEFT = 499  # nginx's status for it

Result = TypeVar("Result")


@dataclass
class Exchange:
    held: ExitStack = field(default_factory=ExitStack)  # its model, its answers and its tasks
    arrived: float = field(default_factory=time.monotonic)
    status: int = 500
    model: str | None = None  # the server's name for it
    first_token: float | None = None
    answers: dict[int, Finished] = field(default_factory=dict)  # by the index of their choice
    choices_per_prompt: int = 1
    failure: str | None = None  # its cause
    is_abandoned: bool = False  # the client left before the end

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        return scope["exchange"]

    def start(self, work: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
        """A task that ends with the exchange."""
        task = asyncio.create_task(work)
        self.held.callback(self._end, task)
        return task

    def close(self) -> None:
        self.held.close()

    def _end(self, task: "asyncio.Task[Any]") -> None:
        if not task.cancel() and not task.cancelled():
            task.exception()  # which nobody may have waited for


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp, report: Callable[[Scope, Exchange], None]) -> None:
        self._app, self._report = app, report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope["exchange"] = Exchange()

        async def send_noting_status(message: Message) -> None:
            exchange.status = message.get("status", exchange.status)
            await send(message)

        try:
            with closing(exchange):
                return await self._app(scope, receive, send_noting_status)
        finally:
            self._report(scope, exchange)


async def unless_abandoned(request: Request, response: Coroutine[Any, Any, Response]) -> Response:
    """Stop working on a response once its client has disconnected. The request's body must have been read."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    exchange = Exchange.of(request.scope)
    work, leaving = exchange.start(response), exchange.start(disconnect())
    await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    return work.result() if work.done() else Response(status_code=CLIENT_LEFT)

"""Builds the FastAPI application, and runs it until the server is told to stop."""

import asyncio
import ipaddress
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from spanwise.findings import refusal
from spanwise.server import (
    completions,
    diagnostics,
    launches,
    markdown,
    model_cards,
    monitoring,
    pages,
    pooling,
    tokenizing,
)
from spanwise.server.app_state import AppState
from spanwise.server.auth import AuthMiddleware
from spanwise.server.errors import handle_errors
from spanwise.server.exchange import ExchangeMiddleware
from spanwise.server.origins import opened_to
from spanwise.server.request_log import log

DRAIN_SECONDS = 120
# Longer than clients keep an idle connection, or one could send a request just as the server closes it. uvicorn's
# default is 5, which is also httpx's, and so that of OpenAI's and Anthropic's clients.
_IDLE_CONNECTION_SECONDS = 120


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Open the port. This is done before the model loads, so that a mistake shows at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            message = f"--host {host} lets other machines use the model, so it needs a key."
            raise refusal("usage", message, "add --api-key KEY, or set SPANWISE_API_KEY")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise refusal("usage", f"can't listen on {host}, port {port}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out as it comes
    return listener


def application(state: AppState) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(chore()) for chore in state.chores]
        yield
        for task in tasks:
            task.cancel()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.state.spanwise = state
    for routes in (completions, tokenizing, pooling, model_cards, monitoring, launches, diagnostics, markdown, pages):
        app.include_router(routes.router)
    handle_errors(app)
    guarded = AuthMiddleware(app, state.api_key, state.allowed_hosts)
    return ExchangeMiddleware(opened_to(state.allowed_origins, guarded), log)


def run(state: AppState) -> None:
    """Serve until SIGTERM, Ctrl-C or `state.closing`, then finish the open requests."""
    config = uvicorn.Config(
        application(state),
        log_level="warning",
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    def exit_when_told() -> None:
        state.closing.wait()
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has drained
        signal.signal(number, lambda *_: state.closing.set())
    threading.Thread(target=exit_when_told, daemon=True).start()
    server.run([state.listener])

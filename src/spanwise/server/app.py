"""Puts the routes together, and runs them until the server is told to stop."""

import ipaddress
import signal
import socket
import threading

import uvicorn
from fastapi import FastAPI

from spanwise.findings import refusal
from spanwise.server import cards, chat, completions, diagnosis, launches, monitoring, pages
from spanwise.server.errors import handle_errors
from spanwise.server.gate import Gate
from spanwise.server.site import Site

DRAIN_SECONDS = 120


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Takes the port before the model loads, so that a mistake shows at once."""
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


def run(site: Site) -> None:
    """On SIGTERM, Ctrl-C or `site.closing` it takes no more connections, and finishes the requests that it has."""
    app = FastAPI(openapi_url=None)
    app.state.site = site
    for routes in (chat, completions, cards, monitoring, launches, diagnosis, pages):
        app.include_router(routes.router)
    handle_errors(app)
    config = uvicorn.Config(Gate(app, site.api_key), log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
    server = uvicorn.Server(config)

    def exit_when_told() -> None:
        site.closing.wait()
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has drained
        signal.signal(number, lambda *_: site.closing.set())
    threading.Thread(target=exit_when_told, daemon=True).start()
    server.run([site.listener])

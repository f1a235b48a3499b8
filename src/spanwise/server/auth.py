"""The checks that every request passes first: its host, its origin, its API key and its size."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanwise.findings import Finding
from spanwise.server.errors import error_response
from spanwise.server.origins import foreign_host, foreign_origin
from spanwise.server.pages import FILES, FORM
from spanwise.utils.units import MiB, format_size

MAX_BODY = 32 * MiB
_OPEN_PATHS = ("/health", "/v1/cluster/auth", FORM, *FILES)
_TOO_LARGE = f"The body is over the limit of {format_size(MAX_BODY)}"


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None, allowed_hosts: Sequence[str]) -> None:
        self._app, self._api_key, self._allowed_hosts = app, api_key, allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY:
                raise HTTPException(413, _TOO_LARGE)
            return message

        app: ASGIApp = self._app
        path = scope["path"]
        if self._api_key is None and (foreign := foreign_host(headers, self._allowed_hosts)):
            app = error_response([foreign], 403, path, code="foreign_origin")
        elif path.startswith("/api/") and (foreign := foreign_origin(headers)):
            app = error_response([foreign], 403, code="foreign_origin")
        elif not self._allows(path, headers):
            finding = Finding(
                "usage", "the API key is missing or wrong.", "send it as Authorization: Bearer KEY, or as x-api-key"
            )
            app = error_response([finding], 401, path, code="invalid_api_key")
        elif int(headers.get("content-length", 0)) > MAX_BODY:
            app = error_response([Finding("usage", f"{_TOO_LARGE}.")], 413, path)
        return await app(scope, receive_within_limit, send)

    def _allows(self, path: str, headers: Headers) -> bool:
        if self._api_key is None or path in _OPEN_PATHS:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(each.encode("latin-1"), self._api_key.encode()) for each in given)

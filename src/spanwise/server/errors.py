"""Errors in OpenAI's shape, or on its routes in Anthropic's, with the findings beside them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.body import UnsupportedParameter
from spanwise.protocol.overflow import overflow_wording
from spanwise.server.bodies import InvalidBody
from spanwise.server.exchange import Exchange

_STATUSES = {
    **dict.fromkeys(("usage", "context-overflow", "image", "chat-template", "token-range"), 400),
    "model-missing": 404,
    **dict.fromkeys(("overloaded", "model-stopped"), 503),
}
_CODES = {"context-overflow": "context_length_exceeded", "model-missing": "model_not_found"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class LaunchRefused(SpanwiseError):
    """Its status is 422 if the model is what can't run, so that a client doesn't try again."""

    @property
    def status(self) -> int | None:
        is_servers = self.findings[0].cause in ("usage", "model-missing", "worker-died", "unexpected")
        return None if is_servers else 422


def status_of(findings: Sequence[Finding]) -> int:
    return _STATUSES.get(findings[0].cause, 500)


def error_body(
    findings: Sequence[Finding], path: str, status: int | None = None, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    first, is_anthropic = findings[0], path.startswith("/v1/messages")
    wording = overflow_wording(first.message, is_anthropic) if first.cause == "context-overflow" else ""
    message = wording + first.message + (f" Fix: {first.fix}" if first.fix else "")
    error = {
        "message": message,
        "type": "invalid_request_error" if status_of(findings) < 500 else "server_error",
        "param": param,
        "code": code or _CODES.get(first.cause, first.cause),
        "findings": [asdict(finding) for finding in findings],
    }
    if is_anthropic:
        kind = _ANTHROPIC_TYPES.get(status or status_of(findings), "invalid_request_error")
        return {"type": "error", "error": error | {"type": kind}}
    return {"detail": message, "error": error}  # Xinference's client looks at the first


def error_response(
    findings: Sequence[Finding], status: int | None = None, path: str = "", **fields: Any
) -> JSONResponse:
    status = status or status_of(findings)
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return AsciiJson(error_body(findings, path, status, **fields), status, headers)


class AsciiJson(JSONResponse):
    """JSON with non-ASCII text escaped: a quoted request or file name may hold half a surrogate pair."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def handle_errors(app: FastAPI) -> None:
    def respond(request: Request, error: SpanwiseError, status: int | None = None, **fields: Any) -> JSONResponse:
        Exchange.of(request.scope).failure = error.findings[0].cause
        return error_response(error.findings, status, request.url.path, **fields)

    @app.exception_handler(SpanwiseError)
    async def refused(request: Request, error: SpanwiseError) -> JSONResponse:
        return respond(request, error)

    @app.exception_handler(LaunchRefused)
    async def not_launched(request: Request, error: LaunchRefused) -> JSONResponse:
        return respond(request, error, error.status)

    @app.exception_handler(UnsupportedParameter)
    async def unsupported(request: Request, error: UnsupportedParameter) -> JSONResponse:
        return respond(request, error, param=error.name, code="unsupported_parameter")

    @app.exception_handler(InvalidBody)
    async def invalid(request: Request, error: InvalidBody) -> JSONResponse:
        return respond(request, error, param=error.field)

    @app.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> JSONResponse:
        finding = Finding("usage", f"{error.detail}: {request.method} {request.url.path}")
        return respond(request, SpanwiseError(finding), error.status_code)

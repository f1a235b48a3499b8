"""Reads a request's JSON body. Its values are counted first, and a large one is parsed off the event loop."""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Depends, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spanwise.findings import SpanwiseError, refusal
from spanwise.protocol.fields import describe_problem
from spanwise.protocol.limits import check_count, check_json
from spanwise.server.exchange import Exchange
from spanwise.utils.units import KiB

_SMALL = 16 * KiB
_JSON = re.compile(r"application/([^;]*\+)?json\s*(;.*)?", re.IGNORECASE)
_EXPECTED = "a JSON object, sent as application/json"
_READER = ThreadPoolExecutor(1, "bodies")  # more threads would be no faster, and would crowd the event loop out

Parsed = TypeVar("Parsed")


class InvalidBody(SpanwiseError):
    def __init__(self, error: ValidationError) -> None:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        finding, self.field = describe_problem(problems, "the body", _EXPECTED)
        super().__init__(finding)


def body_from(validate: Callable[[dict[str, Any]], Parsed]) -> Any:
    """A route's dependency, which gives what `validate` makes of the body. An empty body has no fields."""

    async def read(request: Request) -> Parsed:
        try:
            data = await request.body()
        except ClientDisconnect as error:
            Exchange.of(request.scope).is_abandoned = True
            raise HTTPException(400, "The body was cut off") from error
        # A page on another site can send any other type without the browser asking this server first.
        if data and not _JSON.fullmatch(request.headers.get("content-type", "")):
            raise refusal("usage", f"the body must be {_EXPECTED}.")
        if len(data) <= _SMALL:
            return _validated(data, validate)
        return await asyncio.wrap_future(_READER.submit(_validated, data, validate))

    return Depends(read)


def _validated(data: bytes, validate: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass") or "{}"
        check_json([text])
        fields = json.loads(text, parse_int=_integer, parse_float=_decimal)
    except (ValueError, RecursionError) as error:
        raise refusal("usage", f"the body must be {_EXPECTED}: {error}.") from error
    if not isinstance(fields := {} if fields is None else fields, dict):
        raise refusal("usage", f"the body must be {_EXPECTED}.")
    groups = (value for name, value in fields.items() if isinstance(value, dict) and name != "logit_bias")
    check_count("fields in one object", max(map(len, (fields, *groups))))  # each that is unknown would be an error
    try:
        return validate(fields)
    except ValidationError as error:
        raise InvalidBody(error) from None


def _integer(digits: str) -> int:
    """The parser lets other threads run only when it calls Python code, and a body may have millions of numbers."""
    return int(digits)


def _decimal(digits: str) -> float:
    return float(digits)

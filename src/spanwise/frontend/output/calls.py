"""Checks what looks like tool calls against the tools that were offered."""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from spanwise.engine.events import TokenDelta, ToolCall
from spanwise.engine.request import Tool

_NEAREST = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}  # for 1e999, since JSON has no infinity


def calls_in(value: Any, tools: Mapping[str, Tool]) -> list[TokenDelta]:
    """A delta for each call in `value`, which is one or a list of them. None at all if any is doubtful."""
    calls = [_tool_call(each, tools) for each in (value if isinstance(value, list) else [value])]
    return [TokenDelta(call=call) for call in calls] if all(calls) else []


def _tool_call(call: Any, tools: Mapping[str, Tool]) -> ToolCall | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"] in tools):
        return None
    arguments: Any = call.get("arguments", call.get("parameters")) or {}
    with suppress(TypeError, ValueError, RecursionError):  # some models write the object into a string
        arguments = json.loads(arguments)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes no other length
    finite = json.loads(json.dumps(arguments), parse_constant=_NEAREST.get)
    return ToolCall(call_id, call["name"], json.dumps(finite)) if isinstance(arguments, dict) else None

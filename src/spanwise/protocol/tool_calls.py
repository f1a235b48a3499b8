"""Finds tool calls in an answer, in the JSON forms that chat templates teach."""

import json
import re
import secrets
from typing import Any

_OPENING = re.compile(r"<tool_call>|\[TOOL_CALLS\]|^\s*(?=[\[{])")
_BETWEEN = re.compile(r"(?:\s|;|</?tool_call>)*")


def split_tool_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The text before the calls, and the calls as the API has them. Anything doubtful is left as text."""
    opening = _OPENING.search(text)
    if not opening:
        return text, []
    names = [function.get("name") for tool in tools if isinstance(function := tool.get("function"), dict)]
    calls: list[Any] = []
    position = opening.end()
    while (gap := _BETWEEN.match(text, position)) and gap.end() < len(text):
        try:
            value, position = json.JSONDecoder().raw_decode(text, gap.end())
        except ValueError:
            return text, []
        calls += value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and call.get("name") in names for call in calls):
        return text, []
    return text[: opening.start()].strip(), [_as_api_call(call) for call in calls]


def _as_api_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    function = {"name": call["name"], "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}  # Mistral's template wants 9

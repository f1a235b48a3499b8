"""Rewrites the tools whose schemas a chat template fails on, or leaves a part of out.

What it can't show as a schema moves into a description, as JSON. Calls are still parsed and enforced by the original.
"""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from spanwise.frontend.schemas import Parameter, resolved

Json = dict[str, Any]

_MARK = "mark0"
_OPTION = {"type": "string", "enum": [_MARK]}
_SAMPLES: dict[str, Json] = {"$ref": {"$ref": "#/$defs/option"}} | {
    keyword: {keyword: [_OPTION]} for keyword in ("anyOf", "oneOf", "allOf")
}
_OF_THE_WHOLE = ("$defs", "definitions", "anyOf", "oneOf", "allOf")


def function_with(parameter: Any, **others: Any) -> Json:
    """A tool for trying a template, whose one parameter is KEY."""
    parameters = {"type": "object", "properties": {"KEY": parameter}, **others}
    return {"type": "function", "function": {"name": "NAME", "description": "A.", "parameters": parameters}}


class SchemaRepairs:
    def __init__(self, render: Callable[[list[Json]], str]) -> None:
        """`render` gives a prompt with these tools, or "" if the template refuses them."""
        self._render = render
        self._from_json = lru_cache(8)(self._repaired_all)  # a client sends the same tools with each turn

    def __call__(self, tools: list[Json]) -> list[Json]:
        return self._from_json(json.dumps(tools))

    @cached_property
    def _dropped_keywords(self) -> list[str]:
        if _MARK not in self._render([function_with({"type": "string", "description": _MARK})]):
            return []
        definitions = {"$ref": {"$defs": {"option": _OPTION}}}
        tools = {key: function_with(sample, **definitions.get(key, {})) for key, sample in _SAMPLES.items()}
        return [keyword for keyword, tool in tools.items() if _MARK not in self._render([tool])]

    def _repaired_all(self, as_json: str) -> list[Json]:
        tools = [
            self._rewritten(each, self._is_dropped) if self._is_dropped(each) else each for each in json.loads(as_json)
        ]
        if self._render(tools):
            return tools
        return [each if self._render([each]) else self._rewritten(each, self._is_refused) for each in tools]

    def _is_dropped(self, schema: Any) -> bool:
        return any(f'"{keyword}":' in json.dumps(schema) for keyword in self._dropped_keywords)

    def _is_refused(self, schema: Any) -> bool:
        return not self._render([function_with(schema)])

    def _rewritten(self, tool: Json, is_moved: Callable[[Any], bool]) -> Json:
        """The tool with all that templates take for granted, and with these parameters' schemas in descriptions."""
        if not isinstance(function := tool.get("function"), dict):
            return tool
        whole = resolved(function["parameters"]) if isinstance(function.get("parameters"), dict) else {}
        moved = {key: whole[key] for key in _OF_THE_WHOLE if key in whole and self._dropped_keywords}
        given = whole["properties"] if isinstance(whole.get("properties"), dict) else {}
        properties = {
            name: _described(schema, Parameter(name, whole).types) if is_moved(schema) else schema
            for name, schema in given.items()
        }
        kept = {key: value for key, value in whole.items() if key not in moved and value is not None}
        parameters = {"type": "object", **kept, "properties": properties}
        description = _with_schema(function.get("description"), moved)
        return {
            "type": "function",
            **tool,
            "function": function | {"description": description, "parameters": parameters},
        }


def _described(schema: Any, types: set[str]) -> Json:
    schema = dict(schema) if isinstance(schema, dict) else {}
    description, main_type = schema.pop("description", ""), min(types - {"null"}, default="string")
    return {
        "type": main_type,
        "description": _with_schema(description, {} if schema == {"type": main_type} else schema),
    }


def _with_schema(description: Any, schema: Json) -> str:
    return f"{description or ''} {'JSON schema: ' + json.dumps(schema, ensure_ascii=False) if schema else ''}".strip()

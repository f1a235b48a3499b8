"""The tools of a Messages request, and which of them the model is offered."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, model_validator

from spanwise.protocol.formatters.base import Json
from spanwise.protocol.translation import function_tool, paragraphs

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_EDITING = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": _INTEGER, "description": "For view: the first line and the last."},
    "file_text": _TEXT | {"description": "For create."},
    "old_str": _TEXT | {"description": "For str_replace: text that the file has exactly once."},
    "new_str": _TEXT | {"description": "For str_replace."},
    "insert_line": _INTEGER | {"description": "For insert: the line after which the text goes, or 0."},
    "insert_text": _TEXT | {"description": "For insert."},
}
_EDITS = ["view", "create", "str_replace", "insert"]
# Tools that the client runs, and whose schemas only Anthropic's own models know: description, properties, required.
_KNOWN: dict[str, tuple[str, Json, list[str]]] = {
    **dict.fromkeys(
        ("bash_20241022", "bash_20250124"),
        (
            "Run a command in a bash session that lasts between calls, or restart that session.",
            {"command": _TEXT, "restart": {"type": "boolean"}},
            [],
        ),
    ),
    "text_editor_20250728": (
        "View a file or a directory, create a file, or edit one.",
        {"command": _TEXT | {"enum": _EDITS}, **_EDITING},
        ["command", "path"],
    ),
    "memory_20250818": (
        "Keep notes between conversations, in files under /memories. View that directory before you begin a task.",
        {
            "command": _TEXT | {"enum": [*_EDITS, "delete", "rename"]},
            **_EDITING,
            **dict.fromkeys(("old_path", "new_path"), _TEXT | {"description": "For rename."}),
        },
        ["command"],
    ),
}


class Tool(BaseModel):
    type: str | None = None
    name: str = ""  # a set of tools has none
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "Tool":
        if self.type in _KNOWN:
            self.description, properties, required = _KNOWN[self.type]
            self.input_schema = {"type": "object", "properties": properties, "required": required}
        if self.is_function and (self.input_schema is None or not self.name):
            raise ValueError("a tool needs a name and an input_schema")
        return self

    @property
    def is_function(self) -> bool:
        return self.type in (None, "custom", *_KNOWN)

    def for_chat(self) -> Json:
        examples = self.input_examples and json.dumps(self.input_examples, ensure_ascii=False)
        description = paragraphs(self.description, f"Examples of its input: {examples}" if examples else None)
        return function_tool(self.name, description, self.input_schema, self.strict)


class Toolbox:
    """The tools as the history has left them. A deferred one is offered once a search has found it."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools: dict[str, Tool] = {}
        self._is_offered: dict[str, bool] = {}
        self.unusable: list[str] = []  # the other tools' types
        for tool in tools:
            self.define(tool)
        # Where the search for them would be the provider's, nothing could ever find the deferred tools.
        if any(kind.startswith("tool_search_tool") for kind in self.unusable):
            self._is_offered = dict.fromkeys(self._tools, True)

    def define(self, tool: Tool) -> None:
        if tool.is_function:
            self._tools[tool.name], self._is_offered[tool.name] = tool, not tool.defer_loading
        else:
            self.unusable.append(str(tool.type))

    def offer(self, name: str, is_offered: bool = True) -> None:
        self._is_offered[name] = is_offered

    def for_chat(self) -> list[Json]:
        return [tool.for_chat() for name, tool in self._tools.items() if self._is_offered[name]]

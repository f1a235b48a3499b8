"""Turns a row into the request that the server would get, so that both are read by the same code."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError, create_model

from spanwise.batch.media import kind_of, pictures_of
from spanwise.engine.events import ModelInfo
from spanwise.findings import Finding, refusal
from spanwise.protocol.fields import describe_problem
from spanwise.protocol.requests import ChatCompletionRequest, CompletionRequest, TextCompletionRequest

# A row has the server's limits, except on its stop strings, which are limited only to protect other clients.
_ANY_STOP: Any = (str | list[str] | None, None)
_ChatRow: Any = create_model("ChatRow", __base__=ChatCompletionRequest, stop=_ANY_STOP)
_TextRow: Any = create_model(
    "TextRow", __base__=TextCompletionRequest, max_tokens=(int | None, Field(None, ge=0)), stop=_ANY_STOP
)
_ROUTES = {"/v1/chat/completions": _ChatRow, "/v1/completions": _TextRow}

# Fields of a request that mean nothing here, so a column of that name is the user's own.
_IGNORED = {"model", "stream", "stream_options", "timings_per_token"}
# Data sets have these with the very values that a request has. So do `grammar`, `regex`, `json_schema` and `reasoning`.
_IGNORED |= {"verbosity"}
# Data sets use these names too. A value of another kind, such as the text of some reasoning, is the user's own.
_KINDS: dict[str, Any] = {"thinking": bool | dict, "logprobs": int, "response_format": dict}
# Likewise, and a table has left their cells as text.
_KINDS_OF_CELLS: dict[str, Any] = {
    **dict.fromkeys(
        ("min_tokens", "repeat_last_n", "thinking_token_budget", "n_predict", "repeat_penalty"), int | float
    ),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"), int),
    **dict.fromkeys(("include_reasoning", "temperature_last"), int),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "guided_choice"), list),
    **dict.fromkeys(("structured_outputs", "guided_json"), dict),
}
_OTHER_SPELLINGS = {"function_call", "guided_regex", "guided_grammar", *_KINDS_OF_CELLS}
# Parameters that would change the answer, and that the server refuses by name.
_UNSUPPORTED = {"best_of"}


class _Shorthands(BaseModel):
    """What a row may have beside a request's fields."""

    prompt: str | None = None
    system: str | None = None
    messages: list[dict[str, Any]] | None = None
    max_new_tokens: int | None = None


_REQUEST_FIELDS = (
    {*_ChatRow.model_fields, *_TextRow.model_fields, *_OTHER_SPELLINGS, *_UNSUPPORTED} - _IGNORED - {"prompt"}
)
ROW_FIELDS = {*_REQUEST_FIELDS, *_Shorthands.model_fields, "image", "images", "id", "custom_id"}
_CONTENT = {"id", "custom_id", "prompt", "messages"}
SETTINGS = sorted(ROW_FIELDS - _UNSUPPORTED - _CONTENT)
_MAX_NAMES = 40  # of unused columns in a note


def request_of(fields: Any, model: ModelInfo) -> CompletionRequest:
    """`fields` is a row of Spanwise's own, a line of OpenAI's batch format, or just a prompt."""
    fields = {"prompt": fields} if isinstance(fields, str) else fields
    if not isinstance(fields, dict):
        raise refusal("usage", "the row must be a JSON object.")
    try:
        return _from_openai_batch(fields) if is_openai_batch(fields) else _from_columns(fields, model)
    except ValidationError as error:
        finding, column = describe_problem(error.errors(), "the row", "a JSON object")
        fix = f"if {column} is data and not a setting, rename it" if column in fields and column in SETTINGS else ""
        raise refusal(finding.cause, finding.message, finding.fix or fix) from error


def note_on_columns(rows: Iterable[Any]) -> Finding | None:
    """Names the columns that are used as settings or pictures, and those that aren't used."""
    uses: dict[str, dict[str, None]] = {"used as settings": {}, "used as pictures": {}, "not used": {}}
    for fields in rows:
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if value is None or name in _CONTENT or (is_openai_batch(fields) and name in ("method", "url", "body")):
                continue
            if not is_openai_batch(fields) and kind_of(name, value) == "picture":
                uses["used as pictures"][name] = None
            elif not is_openai_batch(fields) and name in SETTINGS and not is_own_column(name, value):
                uses["used as settings"][name] = None
            else:
                uses["not used"][name[:100]] = None
    lines = [
        f"columns {use}: {', '.join(list(names)[:_MAX_NAMES])}{', ...' * (len(names) > _MAX_NAMES)}"
        for use, names in uses.items()
        if names
    ]
    fix = "rename a column that is data and not a setting" if uses["used as settings"] else ""
    return Finding("usage", "\n".join(lines), fix, "note") if lines else None


def is_openai_batch(fields: Mapping[str, Any]) -> bool:
    return "custom_id" in fields and isinstance(fields.get("body"), dict) and not fields.keys() & {"prompt", "messages"}


def _from_openai_batch(fields: dict[str, Any]) -> CompletionRequest:
    url = str(fields.get("url") or "/v1/chat/completions")
    route = "/v1/" + url.removeprefix("/v1").lstrip("/")  # Azure's have no version
    if route not in _ROUTES:
        raise refusal("usage", f"the url {url[:100]} isn't supported.", f"use {' or '.join(_ROUTES)}")
    if pictures_of({name: value for name, value in fields.items() if name != "body"}):
        raise refusal("image", "the row has pictures outside its body.", "make them image_url parts of a message")
    return _ROUTES[route].model_validate(fields["body"])


def _from_columns(fields: Any, model: ModelInfo) -> CompletionRequest:
    row = _Shorthands.model_validate(fields)
    if (row.prompt is None) == (not row.messages):
        raise refusal("usage", "a row needs either a prompt or messages.")
    body = {
        name: _parsed(name, value)
        for name, value in fields.items()
        if name in _REQUEST_FIELDS and not is_own_column(name, value)
    }
    if row.max_new_tokens is not None:
        body["max_tokens"] = row.max_new_tokens
    columns = {name: value for name, value in fields.items() if name not in {*body, *_CONTENT, "system"}}
    images = pictures_of(columns, _pictures_in(row.messages or []))
    if row.prompt is not None and not (model.has_template or images or row.system):
        body["max_tokens"] = body.pop("max_completion_tokens", None) or body.get("max_tokens")
        if isinstance(body.get("logprobs"), bool):  # as a chat request has it
            alternatives = body.pop("top_logprobs", None) or 0
            body["logprobs"] = alternatives if body["logprobs"] else None
        return _TextRow.model_validate(body | {"prompt": row.prompt, "messages": None})
    messages = _with_images(row.messages or [{"role": "user", "content": row.prompt}], images)
    system = [{"role": "system", "content": row.system}] if row.system else []
    return _ChatRow.model_validate(body | {"messages": system + messages})


def is_own_column(name: str, value: Any) -> bool:
    if name in ("tools", "functions"):
        return not isinstance(value, list) or not any(isinstance(each, dict) for each in value)
    if name == "response_format" and isinstance(value, str) and value.startswith(("{", "json_")):
        return False  # it is mistyped
    return not isinstance(_parsed(name, value), _KINDS.get(name) or _KINDS_OF_CELLS.get(name, object))


def _parsed(name: str, value: Any) -> Any:
    """The number, switch, list or object in a table's cell, if the column is for one."""
    if name not in _KINDS_OF_CELLS or not isinstance(value, str):
        return value
    cell = value.strip()
    if re.fullmatch(r"-?\d+,\d{1,2}", cell):
        cell = cell.replace(",", ".")
    try:
        return json.loads(cell.lower() if cell.isalpha() else cell)
    except (ValueError, RecursionError):
        return value


def _pictures_in(messages: list[dict[str, Any]]) -> list[str]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    found = [part.get("image_url") for content in contents for part in content if isinstance(part, dict)]
    return [str(each.get("url") if isinstance(each, dict) else each) for each in found if each]


def _with_images(messages: list[dict[str, Any]], images: list[str]) -> list[dict[str, Any]]:
    """Put the pictures of a row's columns at the start of its first question."""
    if not images:
        return messages
    first = next((message for message in messages if message.get("role") == "user" and "content" in message), None)
    if first is None:
        raise refusal("usage", "the row has pictures, but no user's message with content for them to go with.")
    content = (
        first["content"] if isinstance(first["content"], list) else [{"type": "text", "text": first["content"] or ""}]
    )
    parts = [{"type": "image_url", "image_url": image} for image in images]
    return [message | {"content": parts + content} if message is first else message for message in messages]

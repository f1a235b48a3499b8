"""What the APIs share that are translated to a chat completion."""

import itertools
import json
from abc import abstractmethod
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from spanwise.findings import Finding, listing, passed_over
from spanwise.protocol.body import Body, UnsupportedParameter
from spanwise.protocol.formatters.base import Formatter, Json
from spanwise.protocol.requests import ChatCompletionRequest

AS_PARTS = BeforeValidator(lambda content: [text_part(content)] if isinstance(content, str) else content)


class Settings(BaseModel):
    """A group of parameters, which has no others."""

    model_config = ConfigDict(extra="forbid")


class TranslatedRequest(Body):
    stream: bool | None = None
    # Their limits are checked in the chat completion, which has the same names.
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None
    chat_template_kwargs: Any = None
    cache_salt: Any = None

    def as_chat(self) -> ChatCompletionRequest:
        shared = {name: getattr(self, name) for name in TranslatedRequest.model_fields}
        messages, settings = self._messages(), self._settings()
        if self._unusable_tools and not settings["tools"]:
            # A request with only such a tool is an order to use it, and the model would invent what it finds.
            warning = f"These tools aren't available: {self._unusable_tools}. If you are asked to use one, say so."
            messages.insert(0, {"role": "system", "content": [text_part(warning)]})
        fields = shared | settings | {"messages": _merged(messages), "separate_reasoning": True}
        return ChatCompletionRequest.model_validate(fields)

    @abstractmethod
    def formatter(self, model: str) -> Formatter: ...

    @abstractmethod
    def _messages(self) -> list[Json]:
        """As a chat completion has them, with lists for their contents. One answer may take several."""

    @abstractmethod
    def _settings(self) -> Json: ...

    @abstractmethod
    def _unusable_types(self) -> list[str]:
        """Of the tools that the provider runs, or that only its models know how to call."""

    @property
    def _unusable_tools(self) -> str:
        return listing((kind[:100] for kind in dict.fromkeys(self._unusable_types())), 8)

    def _notes(self) -> Iterator[Finding]:
        """On what the translation passes over."""
        if names := self._unusable_tools:
            yield passed_over(f"the model isn't offered tools that need their provider's servers or models: {names}.")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def file_part(name: str | None, data: str | None) -> Json:
    """`data` is None for a file that the provider stores."""
    return {"type": "file", "file": {"filename": name, "file_data": data}}


def record_part(record: Any) -> Json:
    """A result of one of the provider's own tools, as JSON."""
    return text_part(json.dumps(_legible(record), ensure_ascii=False))


def _legible(value: Any) -> Any:
    match value:
        case {"type": "base64"}:
            return "[binary data, left out]"
        case dict():
            return {name: _legible(each) for name, each in value.items() if not name.startswith("encrypted_")}
        case list():
            return [*map(_legible, value)]
    return value


def result_message(call_id: str | None, parts: list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": parts}


def call_message(call_id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": [], "tool_calls": [call]}


def function_tool(name: str, description: str, parameters: Json | None, strict: bool | None) -> Json:
    """Some templates fail without a description."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def cannot_force(tool: str) -> UnsupportedParameter:
    return UnsupportedParameter("tool_choice", f"names {tool[:100]}, which needs its provider's servers or models")


def _merged(messages: list[Json]) -> list[Json]:
    """Templates want each turn in one message: its reasoning, its text and its calls."""
    merged: list[Json] = []
    for role, group in itertools.groupby(messages, itemgetter("role")):
        run = [*group]
        merged += run if role == "tool" else [_as_one(run)]
    return merged


def _as_one(messages: list[Json]) -> Json:
    merged = {"role": messages[0]["role"]}
    for name in ("content", "tool_calls"):
        merged[name] = [item for message in messages for item in message.get(name, ())]
    return merged | {"reasoning_content": "".join(message.get("reasoning_content", "") for message in messages)}

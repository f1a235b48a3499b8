"""The messages of a conversation, as OpenAI's API spells them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from spanwise.engine.request import Media, Message, joined_parts
from spanwise.protocol.limits import check_nesting

_MEDIA = re.compile(r"(input_)?(image|img|picture|photo|video|audio|file|attachment)(s|_urls?|_paths?)?|media")
_PICTURE = re.compile(r"data:image/(?!svg)", re.IGNORECASE)


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high"] | None = None  # a hint: each model has its own way with pictures


class TextPart(BaseModel):
    type: Literal["text"] = "text"
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class File(BaseModel):
    filename: str | None = None
    file_data: str | None = None


class FilePart(BaseModel):
    type: Literal["file"]
    file: File


def _plainly(part: Any) -> Any:
    """A refusal is text, and a file may be a picture."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "file", "file": {"file_data": str(url)}} if _PICTURE.match(url):
            return {"type": "image_url", "image_url": url}
    return part


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type"), BeforeValidator(_plainly)]


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, given: Any) -> Any:
        """A template knows no custom tool, so its free text becomes a function's one argument."""
        match given:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return given | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
        return given


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # the older spelling of one call, which Dify sends back
    reasoning_content: Any = None  # these two go to the template if they are text
    reasoning: Any = None
    refusal: Any = None  # the text of an answer that has no other

    @model_validator(mode="before")
    @classmethod
    def _refuse_content_under_another_name(cls, given: Any) -> Any:
        """Other formats have `text`, `value`, `parts` or `images`. Ignoring those would answer another question."""
        if isinstance(given, dict):
            known = {*cls.model_fields, "id"}  # clients send that back with an answer that is empty
            others = [name for name, value in given.items() if value and name not in known]
            if media := next(filter(_MEDIA.fullmatch, others), None):
                raise ValueError(
                    f'a message has "{media}", but only pictures and files are taken, as parts of "content"'
                )
            if begun := next((name for name in ("prefix", "partial") if given.get(name) is True), None):
                raise ValueError(f'a message has "{begun}", but a request asks for that with continue_final_message')
            is_question, content = given.get("role") == "user", given.get("content")
            is_empty = (
                not content if is_question else content is None and not given.keys() & {"tool_calls", "function_call"}
            )
            if others and is_empty:
                raise ValueError(f'a message has "{others[0]}", but its text must be in "content"')
            if is_question and content is None:
                raise ValueError('a user\'s message has no "content"')
        return given

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or (self.refusal if isinstance(self.refusal, str) else "")

    @property
    def image_urls(self) -> list[str]:
        return [part.url for part in self.content or () if isinstance(part, ImagePart)]

    def to_message(self, load_image: Callable[[str], bytes]) -> Message:
        """The engine's form of this message, once it is `readable`. Adjacent texts are joined, a line each."""
        content = [part for part in self.content or () if isinstance(part, TextPart | ImagePart)]
        loaded = (
            Media("image", load_image(part.url)) if isinstance(part, ImagePart) else part.text for part in content
        )
        parts = joined_parts(loaded, "\n")
        if not any(isinstance(part, str) for part in parts):
            parts += (self.text,)
        return Message("system" if self.role == "developer" else self.role, parts, self.extras)

    @property
    def unparsed_arguments(self) -> list[str]:
        calls = [call.function for call in self.tool_calls or ()] or filter(None, [self.function_call])
        return [call.arguments for call in calls if isinstance(call.arguments, str)]

    @cached_property
    def extras(self) -> dict[str, Any]:
        """Its other fields for the chat template, with each tool call's arguments parsed from JSON text."""
        extras = self.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True)
        if self.function_call and not self.tool_calls:
            extras["tool_calls"] = [ToolCall(id=self.function_call.name, function=self.function_call).model_dump()]
        for call in extras.get("tool_calls", ()):
            with suppress(ValueError, TypeError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        check_nesting(extras, "a tool call")
        if self.role == "assistant" and isinstance(reasoning := self.reasoning_content or self.reasoning, str):
            extras["reasoning_content"] = reasoning
        return {name: value for name, value in extras.items() if value}

"""The messages of a conversation, as OpenAI's API spells them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from spanwise.engine.request import Message


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high"] | None = None  # a hint: each model has its own way with pictures


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # the older spelling of one call, which Dify sends back

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""

    @property
    def image_urls(self) -> list[str]:
        parts = [part.image_url for part in self.content or () if isinstance(part, ImagePart)]
        return [part if isinstance(part, str) else part.url for part in parts]

    def to_message(self, images: Iterable[bytes]) -> Message:
        """The engine's form of this message. `images` are the contents of its `image_urls`."""
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.text, tuple(images), self._extras())

    def _extras(self) -> dict[str, Any]:
        """Its other fields for the chat template, with each tool call's arguments parsed from JSON text."""
        extras = self.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True)
        if self.function_call and not self.tool_calls:
            extras["tool_calls"] = [ToolCall(id=self.function_call.name, function=self.function_call).model_dump()]
        for call in extras.get("tool_calls", ()):
            with suppress(ValueError, TypeError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return {name: value for name, value in extras.items() if value}

"""The requests of OpenAI's Responses API, as chat completions. Nothing is stored between them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from spanwise.protocol.formatters.base import Json
from spanwise.protocol.formatters.responses import ResponseFormatter
from spanwise.protocol.output_specs import ResponseFormat
from spanwise.protocol.requests import MaxTokens, ReasoningEffort
from spanwise.protocol.translation import (
    Settings,
    TranslatedRequest,
    call_message,
    function_tool,
    image_part,
    text_part,
)

_REPEATED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}


class Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Image(BaseModel):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return image_part(self.image_url)


Content = Annotated[
    list[Annotated[Text | Image, Field(discriminator="type")]],
    BeforeValidator(lambda content: [text_part(content)] if isinstance(content, str) else content),
]


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> Json:
        return {"role": self.role.replace("developer", "system"), "content": [each.part() for each in self.content]}


class Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[Text] | None = None

    def message(self) -> Json:
        return {"role": "assistant", "content": [], "reasoning_content": "".join(t.text for t in self.content or ())}


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Json:
        return call_message(self.call_id, self.name, self.arguments)


class FunctionOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": [each.part() for each in self.output]}


def _with_type(item: Any) -> Any:
    match item:
        case {"type": "item_reference"}:
            raise ValueError("nothing is stored, so send the item itself. Most clients do that with store set to false")
        case dict():
            return {"type": "message"} | item
    return item


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionOutput,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
Items = Annotated[
    list[Item],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items),
]


class Function(BaseModel):
    type: str
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @field_validator("type")
    @classmethod
    def _only_functions(cls, kind: str) -> str:
        if kind != "function":
            raise ValueError(
                f"a tool of the type {kind[:100]} can't be used, only a function. Turn it off in the client"
            )
        return kind


class TextSettings(Settings):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningSettings(Settings):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # the reasoning itself is given instead


class ResponsesRequest(TranslatedRequest):
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_usage": True}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {
        "messages": ("input",),
        "content parts": ("input.content", "input.output"),
        "tools": ("tools",),
    }

    input: Items
    instructions: str | None = None
    max_output_tokens: MaxTokens = None
    tools: list[Function] | None = None
    tool_choice: Literal["auto", "none", "required"] | Function | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None

    def formatter(self, model: str) -> ResponseFormatter:
        defaults = {"model": model, "store": False, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        given = self.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        return ResponseFormatter(defaults | given)

    def _messages(self) -> list[Json]:
        instructions = [{"role": "system", "content": [text_part(self.instructions)]}] if self.instructions else []
        return instructions + [item.message() for item in self.input]

    def _settings(self) -> Json:
        choice = self.tool_choice
        return {
            "max_tokens": self.max_output_tokens,
            "tools": [function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools or ()],
            "tool_choice": {"function": {"name": choice.name}} if isinstance(choice, Function) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": self.text and self.text.format,
        }

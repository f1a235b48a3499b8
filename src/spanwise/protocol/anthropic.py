"""The requests of Anthropic's Messages API, as chat completions."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from spanwise.protocol.formatters.anthropic import MessageFormatter
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.output_specs import ResponseFormat
from spanwise.protocol.requests import MaxTokens, ReasoningEffort, StopStrings
from spanwise.protocol.translation import (
    Settings,
    TranslatedRequest,
    call_message,
    function_tool,
    image_part,
    text_part,
)

_AS_BLOCKS = BeforeValidator(lambda content: [text_part(content)] if isinstance(content, str) else content)


class Text(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:image/*;base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class Image(BaseModel):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def part(self) -> Json:
        return image_part(self.source.url)


class Thought(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Text | Image, Field(discriminator="type")]], _AS_BLOCKS] = []


Block = Annotated[Text | Image | Thought | ToolUse | ToolResult, Field(discriminator="type")]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], _AS_BLOCKS]

    def message(self, block: Block) -> Json:
        match block:
            case Thought():
                return {"role": "assistant", "content": [], "reasoning_content": block.thinking}
            case ToolUse():
                return call_message(block.id, block.name, block.input)
            case ToolResult():
                return {"role": "tool", "tool_call_id": block.tool_use_id, "content": [b.part() for b in block.content]}
        return {"role": self.role, "content": [block.part()]}


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # the other types run on Anthropic's servers
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        examples = (
            self.input_examples and f"Examples of its input: {json.dumps(self.input_examples, ensure_ascii=False)}"
        )
        description = "\n\n".join(each for each in (self.description, examples) if each)
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Settings):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Json:
        choices: Json = {"any": "required", "tool": {"function": {"name": self.name}}}
        return choices.get(self.type, self.type)


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Settings):
    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(TranslatedRequest):
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {
        "messages": ("messages",),
        "content parts": ("system", "messages.content", "messages.content.content"),
        "tools": ("tools",),
    }

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Text] | None, _AS_BLOCKS] = None
    max_tokens: MaxTokens = None
    stop_sequences: StopStrings | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # as its beta had it

    def formatter(self, model: str) -> MessageFormatter:
        return MessageFormatter(model)

    def _messages(self) -> list[Json]:
        system = [{"role": "system", "content": [block.part()]} for block in self.system or () if block.text]
        return system + [turn.message(block) for turn in self.messages for block in turn.content]

    def _settings(self) -> Json:
        output, choice, last = self.output_config or OutputConfig(), self.tool_choice, self.messages[-1]
        return {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.for_chat() for tool in self.tools or ()],
            "tool_choice": choice and choice.for_chat(),
            "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": output.effort,
            "response_format": output.format or self.output_format,
            "continue_final_message": last.role == "assistant" and any(isinstance(b, Text) for b in last.content[-1:]),
        }

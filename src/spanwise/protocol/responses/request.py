"""The body of a Responses request."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from spanwise.findings import Finding, listing, passed_over
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.formatters.responses import ResponseFormatter
from spanwise.protocol.requests import MaxTokens
from spanwise.protocol.responses.items import (
    AdditionalTools,
    ConfigurationUpdate,
    Item,
    ReasoningSettings,
    SearchOutput,
    TextSettings,
)
from spanwise.protocol.responses.tools import SEARCH, Tool, Toolbox
from spanwise.protocol.translation import TranslatedRequest, cannot_force, text_part

_REPEATED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}
# Each asks for a field that only the provider's tools or its encryption would fill.
Included = Literal[
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
    "file_search_call.results",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "message.input_image.image_url",
]
Items = Annotated[
    list[Item],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items),
]


class ToolChoice(BaseModel):
    """One tool that must be called, or with the type `allowed_tools`, those that may be."""

    model_config = ConfigDict(extra="allow")

    type: str
    namespace: str | None = None
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ToolChoice"] | None = None

    def name_in(self, toolbox: Toolbox) -> str | None:
        """None for a tool that can't be used."""
        is_usable = self.type in ("function", "custom", SEARCH)
        return toolbox.name_of(self.namespace, self.name or self.type) if is_usable else None


class ResponsesRequest(TranslatedRequest):
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
    }
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {
        "messages": ("input",),
        "content parts": ("input.content", "input.output"),
        "tools": ("tools", "tools.tools", "input.tools", "input.tools.tools"),
    }

    input: Items
    instructions: str | None = None
    max_output_tokens: MaxTokens = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[Included] | None = None
    stream_options: dict[str, Any] | None = None  # about padding and summaries, which a stream here doesn't have
    max_tool_calls: int | None = None  # of the provider's tools

    def formatter(self, model: str) -> ResponseFormatter:
        defaults = {"model": model, "store": False, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        given = self.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        return ResponseFormatter(defaults | given, self._toolbox.callees, self._notes())

    def _messages(self) -> list[Json]:
        instructions = [{"role": "system", "content": [text_part(self.instructions)]}] if self.instructions else []
        return instructions + [message for item in self.input for message in item.messages(self._toolbox)]

    def _settings(self) -> Json:
        updates = [item for item in reversed(self.input) if isinstance(item, ConfigurationUpdate)]
        reasonings = filter(None, [*(each.reasoning for each in updates), self.reasoning])
        texts = filter(None, [*(each.text for each in updates), self.text])
        return self._tools_and_choice() | {
            "max_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": next((each.effort for each in reasonings if each.effort), None),
            "response_format": next((each.format for each in texts if each.format), None),
            "verbosity": self.text and self.text.verbosity,
            "truncation": self.truncation,
        }

    def _tools_and_choice(self) -> Json:
        tools, choice = self._toolbox.for_chat(), self.tool_choice
        if not isinstance(choice, ToolChoice):
            return {"tools": tools, "tool_choice": choice}
        if choice.type == "allowed_tools":
            allowed = {each.name_in(self._toolbox) for each in choice.tools or ()}
            return {
                "tools": [each for each in tools if each["function"]["name"] in allowed],
                "tool_choice": choice.mode,
            }
        if (name := choice.name_in(self._toolbox)) is None:
            raise cannot_force(choice.type)
        return {"tools": tools, "tool_choice": {"function": {"name": name}}}

    @cached_property
    def _toolbox(self) -> Toolbox:
        added = (tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools)
        found = (tool for item in self.input if isinstance(item, SearchOutput) for tool in item.tools)
        return Toolbox([*(self.tools or ()), *added], found)

    def _unusable_types(self) -> list[str]:
        return self._toolbox.unusable

    def _notes(self) -> Iterator[Finding]:
        yield from super()._notes()
        if names := self._toolbox.with_grammars:
            yield passed_over(f"the model is shown the grammar of {listing(names)}, but its input isn't held to it.")

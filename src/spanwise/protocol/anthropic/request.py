"""The body of a Messages request."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from spanwise.findings import Finding, listing, passed_over
from spanwise.protocol.anthropic.blocks import (
    Compaction,
    Document,
    SearchResult,
    Text,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
)
from spanwise.protocol.anthropic.history import ContextManagement, Turn, still_shown
from spanwise.protocol.anthropic.tools import Tool, Toolbox
from spanwise.protocol.formatters.anthropic import MessageFormatter
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.output_specs import ResponseFormat
from spanwise.protocol.requests import MaxTokens, ReasoningEffort, StopStrings
from spanwise.protocol.translation import AS_PARTS, Settings, TranslatedRequest, cannot_force, text_part

# For Anthropic's accounts. It differs in each request, so nothing after it would be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ToolChoice(Settings):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Json:
        choices: Json = {"any": "required", "tool": {"function": {"name": self.name}}}
        return choices.get(self.type, self.type)


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Settings):
    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(TranslatedRequest):
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],)}
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {
        "messages": ("messages",),
        "content parts": ("system", "messages.content", "messages.content.content"),
        "tools": ("tools",),
    }

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Text] | None, AS_PARTS] = None
    max_tokens: MaxTokens = None
    stop_sequences: StopStrings | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # as its beta had it
    context_management: ContextManagement | None = None
    diagnostics: Any = None  # about the provider's cache

    def formatter(self, model: str) -> MessageFormatter:
        return MessageFormatter(model, bool(self._thinks), self._notes())

    def _messages(self) -> list[Json]:
        texts = (_BILLING_LINE.sub("", block.text) for block in self.system or ())
        system = [{"role": "system", "content": [text_part(text)]} for text in texts if text]
        return system + [message for turn in self._turns for message in turn.messages()]

    def _settings(self) -> Json:
        output, choice = self.output_config or OutputConfig(), self.tool_choice
        if choice and any(tool.name == choice.name != "" and not tool.is_function for tool in self.tools or ()):
            raise cannot_force(choice.name)
        efforts = (turn.output_config.effort for turn in reversed(self.messages) if turn.output_config)
        ends = [block for turn in self._turns[-1:] if turn.role == "assistant" for block in turn.content[-1:]]
        return {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": self._toolbox.for_chat(),
            "tool_choice": choice and choice.for_chat(),
            "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
            "enable_thinking": self._thinks,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": next(filter(None, efforts), output.effort),
            "response_format": output.format or self.output_format,
            "continue_final_message": any(isinstance(block, Text) for block in ends),
        }

    @property
    def _thinks(self) -> bool | None:
        return self.thinking.type != "disabled" if self.thinking else None

    @cached_property
    def _turns(self) -> list[Turn]:
        turns = still_shown(self.messages)
        return self.context_management.apply(turns) if self.context_management else turns

    @cached_property
    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox(self.tools or ())
        for block in self._blocks():
            match block:
                case ToolUse(name=name) | ToolReference(tool_name=name):
                    toolbox.offer(name)
                case ToolChange(tool=changed) if changed.definition:
                    toolbox.define(changed.definition)
                    toolbox.offer(changed.definition.name)
                case ToolChange(tool=changed) if changed.type == "tool_reference":
                    toolbox.offer(changed.name, block.type == "tool_addition")
        if self.tool_choice:
            toolbox.offer(self.tool_choice.name)
        return toolbox

    def _blocks(self) -> Iterator[BaseModel]:
        """In their order, with those that are inside others."""
        for block in (block for turn in self.messages for block in turn.content):
            yield block
            if isinstance(block, ToolResult):
                yield from block.content or ()
            elif isinstance(block, Compaction):
                yield from block.tool_changes or ()

    def _unusable_types(self) -> list[str]:
        return self._toolbox.unusable

    def _notes(self) -> Iterator[Finding]:
        yield from super()._notes()
        if self.context_management and (edits := self.context_management.unapplied):
            yield passed_over(f"edits that count tokens aren't applied, so the history is whole: {listing(edits)}.")
        if self._wants_citations:
            yield passed_over("the answer has no citations, which only the provider's own models give.")

    @property
    def _wants_citations(self) -> bool:
        sources = (block for block in self._blocks() if isinstance(block, Document | SearchResult))
        return any(source.citations and source.citations.get("enabled") for source in sources)

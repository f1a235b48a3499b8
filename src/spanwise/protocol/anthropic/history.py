"""The turns of a Messages request, and the edits that `context_management` makes to them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TypeGuard

from pydantic import BaseModel, Field

from spanwise.protocol.anthropic.blocks import (
    Block,
    Compaction,
    Content,
    Exchange,
    Text,
    Thought,
    ToolResult,
    ToolUse,
)
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.requests import ReasoningEffort
from spanwise.protocol.translation import AS_PARTS, Settings

_CLEARED = Text(type="text", text="[This result was cleared, to save room in the context.]")


class TurnConfig(Settings):
    effort: ReasoningEffort | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], AS_PARTS] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def messages(self) -> Iterator[Json]:
        for block in self.content:
            if isinstance(block, Exchange):
                yield block.message()
            elif isinstance(block, Content):
                yield {"role": self.role, "content": block.parts()}

    def with_content(self, content: Sequence[Block]) -> "Turn":
        return self.model_copy(update={"content": [*content]})


def still_shown(turns: Sequence[Turn]) -> list[Turn]:
    """Without what a compaction stands for, the system messages that have expired, and a last answer that is empty."""
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and index < last_question:
            continue
        start = 0
        for end, block in enumerate(turn.content, 1):
            if isinstance(block, Compaction) and block.content:
                shown, start = [Turn(role="user", content=[Text(type="text", text=block.content)])], end
        shown.append(turn.with_content(turn.content[start:]) if start else turn)
    is_blank = all(isinstance(block, Text) and not block.text.strip() for block in shown[-1].content)
    return shown[:-1] if is_blank and shown[-1].role == "assistant" else shown


class Amount(BaseModel):
    type: Literal["all", "thinking_turns", "tool_uses", "input_tokens"]
    value: int = Field(0, ge=0)


class ClearThinking(Settings):
    type: Literal["clear_thinking_20251015"]
    keep: Amount | Literal["all"] = Amount(type="thinking_turns", value=1)

    def apply(self, turns: list[Turn]) -> list[Turn]:
        """A turn of thinking is all that answers one question, with its calls of tools."""
        if self.keep == "all" or self.keep.type == "all":
            return turns
        edited, kept, has_thought = [], 0, False
        for turn in reversed(turns):
            others = [block for block in turn.content if not isinstance(block, Thought)]
            edited.append(turn if kept < self.keep.value else turn.with_content(others))
            has_thought |= len(others) < len(turn.content)
            if turn.role == "user" and not any(isinstance(block, ToolResult) for block in turn.content):
                kept, has_thought = kept + has_thought, False
        return edited[::-1]


class ClearToolUses(Settings):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    keep: Amount = Amount(type="tool_uses", value=3)
    clear_at_least: Amount | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None

    def apply(self, turns: list[Turn]) -> list[Turn]:
        uses = [block for turn in turns for block in turn.content if isinstance(block, ToolUse)]
        if len(uses) <= self.trigger.value:
            return turns
        excluded, inputs = {*(self.exclude_tools or ())}, self.clear_tool_inputs
        old = {use.id: use.name for use in uses[: max(0, len(uses) - self.keep.value)] if use.name not in excluded}
        without_input = {*(inputs if isinstance(inputs, list) else old.values() if inputs else ())}

        def cleared(block: Block) -> Block:
            if isinstance(block, ToolResult) and block.tool_use_id in old:
                return block.model_copy(update={"content": [_CLEARED]})
            if isinstance(block, ToolUse) and old.get(block.id) in without_input:
                return block.model_copy(update={"input": {}})
            return block

        return [turn.with_content([*map(cleared, turn.content)]) for turn in turns]


class Compact(BaseModel):
    type: Literal["compact_20260112"]


Edit = Annotated[ClearThinking | ClearToolUses | Compact, Field(discriminator="type")]


class ContextManagement(Settings):
    edits: list[Edit] = Field([], max_length=8)

    def apply(self, turns: list[Turn]) -> list[Turn]:
        for edit in filter(_is_applied, self.edits):
            turns = edit.apply(turns)
        return turns

    @property
    def unapplied(self) -> list[str]:
        return [edit.type for edit in self.edits if not _is_applied(edit)]


def _is_applied(edit: Edit) -> TypeGuard[ClearThinking | ClearToolUses]:
    """The others depend on a count of tokens, which is known only once the prompt is made."""
    if isinstance(edit, ClearToolUses):
        return edit.trigger.type == "tool_uses" and edit.clear_at_least is None
    return isinstance(edit, ClearThinking)

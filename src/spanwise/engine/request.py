"""What is sent to the engine. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spanwise.config import SamplingParams

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    images: tuple[bytes, ...] = ()  # the files' contents
    extras: Mapping[str, Any] = field(default_factory=dict)  # tool_calls, tool_call_id and name, for the template


@dataclass(frozen=True)
class Request:
    """One answer to generate."""

    prompt: tuple[Message, ...] | str  # a conversation, or text to go on from
    sampling: SamplingParams
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # such as `tools`
    drops_old_turns: bool = False  # if the context is full, drop the oldest turns instead of refusing

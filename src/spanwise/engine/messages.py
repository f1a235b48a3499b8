"""What goes to the engine and what comes back. Nothing here imports torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spanwise.findings import Finding, refusal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    images: tuple[bytes, ...] = ()  # the files' contents
    extras: Mapping[str, Any] = field(default_factory=dict)  # tool_calls, tool_call_id and name, for the template


@dataclass(frozen=True)
class Sampling:
    """A setting left at None is the model's own, from its generation config."""

    max_new_tokens: int | None = 512  # None: until the context is full
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each token

    def __post_init__(self) -> None:
        ranges = {
            "max_new_tokens": (1, math.inf),
            "temperature": (0, 100),
            "top_p": (0, 1),
            "top_k": (0, math.inf),
            "min_p": (0, 1),
            "repetition_penalty": (0.01, 100),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
            "logprobs": (0, 20),
            "seed": (-(2**63), 2**63 - 1),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise refusal("usage", f"{name} must be {allowed}, not {value}.")


@dataclass(frozen=True)
class Request:
    prompt: tuple[Message, ...] | str  # a conversation, or text to go on from
    sampling: Sampling
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # such as `tools`
    drops_old_turns: bool = False  # when the context is full; otherwise the request is refused


@dataclass(frozen=True)
class Progress:
    """The model is on its way."""

    step: Literal["starting", "meeting", "planning", "loading", "checking"]
    loaded: float = 0  # the share of the weights


@dataclass(frozen=True)
class Ready:
    """The model is loaded."""

    placement: str
    context: int
    most_images: int  # that the plan has room for in one prompt; 0 for a text model
    chats: bool  # it has a template
    takes_tools: bool

    @property
    def abilities(self) -> list[str]:
        able = {"chat": self.chats, "generate": True, "vision": self.most_images, "tools": self.takes_tools}
        return [name for name, has in able.items() if has]


@dataclass(frozen=True)
class Accepted:
    """The request is sound, and waits for its turn."""


@dataclass(frozen=True)
class Started:
    """The request is in flight: it fails if the worker does."""


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Piece:
    text: str
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length", "context"]
    prompt_tokens: int
    new_tokens: int
    reused_tokens: int = 0

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """As OpenAI's API has it, where a full context is a kind of length."""
        return "stop" if self.reason == "stop" else "length"


@dataclass(frozen=True)
class Failed:
    findings: tuple[Finding, ...]
    lost: bool = False  # with the worker: the request itself may be fine


# A request gets these in this order, with notes (`Finding`) among them. `Finished` or `Failed` is always the last.
Event = Accepted | Started | Finding | Piece | Finished | Failed

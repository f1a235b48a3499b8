"""What goes to the engine and what comes back. Nothing here imports torch."""

import math
from dataclasses import dataclass
from typing import Literal

from spanwise.findings import Finding, refusal

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    images: tuple[bytes, ...] = ()  # the files' contents


@dataclass(frozen=True)
class Sampling:
    """A setting left at None is the model's own, from its generation config."""

    max_new_tokens: int = 512
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        ranges = {
            "max_new_tokens": (1, math.inf),
            "temperature": (0, 100),
            "top_p": (0, 1),
            "top_k": (0, math.inf),
            "min_p": (0, 1),
            "repetition_penalty": (0.01, 100),
            "seed": (-(2**63), 2**63 - 1),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise refusal("usage", f"{name} must be {allowed}, not {value}.")


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    sampling: Sampling


@dataclass(frozen=True)
class Cancel:
    """Stop the answer that is being written."""


@dataclass(frozen=True)
class Ready:
    """The model is loaded."""

    placement: str
    takes_images: bool


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length", "context", "cancelled"]
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Failed:
    findings: tuple[Finding, ...]
    fatal: bool = False  # the worker is of no more use


# An answer is notes (`Finding`) and pieces of text (`str`), then `Finished`.
Event = Finding | str | Finished

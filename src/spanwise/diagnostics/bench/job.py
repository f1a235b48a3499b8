"""What a benchmark is asked to do, and what its processes hand on to each other. Nothing here imports torch."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

from spanwise.config import LoadOptions
from spanwise.findings import refusal

CONCURRENCIES = (1, 16)  # requests at once
MIXED_REQUESTS = 64
MIN_TOKENS = 4  # of a prompt, and of an answer
_LONGEST_TO_MEDIAN = 4  # of the mixed lengths, which then have about as many tokens as 16 full requests

Meter = Callable[[], tuple[int, int]]  # the launches and the syncs so far
Send = Callable[[Any], None]  # gives the parent process a message


class Size(NamedTuple):
    """One request's lengths."""

    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    """The size of each request. One that isn't `timed` is counted with a `Meter`."""

    prompt_tokens: int
    new_tokens: int
    timed: bool

    def within(self, context: int) -> "Workload":
        """A copy that is short enough for this context."""
        if context < 2 * MIN_TOKENS:
            message = f"a context of {context} tokens is too short to measure anything."
            raise refusal("usage", message, f"use --context {2 * MIN_TOKENS} or more")
        new_tokens = min(self.new_tokens, max(context // 2, context - self.prompt_tokens))
        return replace(self, prompt_tokens=min(self.prompt_tokens, context - new_tokens), new_tokens=new_tokens)

    def uniform(self, requests: int, new_tokens: int) -> list[Size]:
        return [Size(self.prompt_tokens, new_tokens)] * requests

    def mixed(self) -> list[Size]:
        """Evenly spaced quantiles of a log-normal distribution, up to this size, paired in the same way every time."""
        scores = [NormalDist().inv_cdf((rank + 0.5) / MIXED_REQUESTS) for rank in range(MIXED_REQUESTS)]
        shares, chance = [_LONGEST_TO_MEDIAN ** (score / scores[-1] - 1) for score in scores], random.Random(0)
        prompts, answers = (chance.sample(shares, len(shares)) for _ in range(2))
        return [
            Size(max(round(prompt * self.prompt_tokens), MIN_TOKENS), max(round(answer * self.new_tokens), 1))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]


@dataclass(frozen=True)
class Job:
    model: str
    options: LoadOptions
    workload: Workload
    debug: bool = False


@dataclass(frozen=True)
class Stage:
    """What a child process is about to do. The time limit starts again with each."""

    title: str
    loads: bool = False  # it reads or writes the weights, which takes as long as the model is large


@dataclass(frozen=True)
class StockArguments:
    """How stock transformers is to load the model that the engine has loaded."""

    model_class: str  # its name in transformers
    location: str
    keywords: dict[str, Any]  # for `from_pretrained`
    adapter: str | None
    quantize: str | None


@dataclass(frozen=True)
class Answer:
    """One of the engine's answers. For each new token, it has the log probabilities of the likeliest, by id."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]

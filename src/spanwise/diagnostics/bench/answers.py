"""Requests of a fixed length, and their answers as a reference can check them. Nothing here imports torch."""

from collections.abc import Iterable
from typing import Any

from spanwise.config import SamplingParams
from spanwise.diagnostics.bench.job import Answer
from spanwise.engine.events import Event, TokenDelta
from spanwise.engine.request import Request

COMPARED_TOKENS = 9  # of each answer
ALTERNATIVES = 20


def greedy_request(prompt: str | list[int], new_tokens: int, logprobs: int | None = None) -> Request:
    sampling = SamplingParams(new_tokens, temperature=0, repetition_penalty=1, logprobs=logprobs, ignore_eos=True)
    return Request(prompt, sampling)


def answer_of(prompt: list[int], events: Iterable[Event]) -> Answer:
    """From the events of a request that asked for logprobs."""
    chosen: list[Any] = [event.logprob for event in events if isinstance(event, TokenDelta) and event.logprob]
    logprobs = [{other.id: other.logprob for other in (*each.alternatives, each)} for each in chosen]
    return Answer(prompt, [each.id for each in chosen], logprobs)

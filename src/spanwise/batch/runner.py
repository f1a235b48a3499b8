"""Submits rows to the engine, enough at a time to keep its batch full, and turns their events into results."""

import queue
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from spanwise.batch.requests import load_image, request_of
from spanwise.batch.rows import Row
from spanwise.config import SamplingParams
from spanwise.engine.client import EngineClient
from spanwise.engine.events import Event, Failed, Finished, TokenDelta
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.protocol.formatters import usage_of
from spanwise.protocol.requests import CompletionRequest

_AT_ONCE = 96  # more choices than a batch holds, so that the next is always waiting
_MAX_TRIES = 3


@dataclass(eq=False)
class _Attempt:
    """One try at a row, with what has come so far for each of its choices."""

    row: Row
    number: int
    body: CompletionRequest
    deltas: list[list[TokenDelta]]
    endings: dict[int, Finished | Failed] = field(default_factory=dict)


def outcomes(
    engine: EngineClient, rows: Sequence[Row], defaults: SamplingParams, folder: Path
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with its answer or its error, as they end. A row that is lost with the worker is tried again.

    `folder` is where the rows' pictures are.
    """
    model = engine.wait_until_ready()
    events: queue.SimpleQueue[tuple[_Attempt, int, Event]] = queue.SimpleQueue()

    def submit(row: Row, number: int) -> int:
        if row.problem:
            raise refusal("usage", row.problem)
        body = request_of(row.fields, model)
        requests = body.engine_requests(model, defaults, partial(load_image, folder))
        attempt = _Attempt(row, number, body, [[] for _ in requests])
        for index, request in enumerate(requests):
            engine.submit(request, partial(lambda *item: events.put(item), attempt, index))
        return len(requests)

    pending, running = deque((row, 1) for row in rows), 0
    while pending or running:
        if pending and running < _AT_ONCE:
            row, number = pending.popleft()
            try:
                running += submit(row, number)
            except SpanwiseError as error:
                yield row, _error(error.findings[0])
            continue
        attempt, index, event = events.get()
        if isinstance(event, TokenDelta):
            attempt.deltas[index].append(event)
        elif isinstance(event, Finished | Failed):
            attempt.endings[index], running = event, running - 1
            if len(attempt.endings) < len(attempt.deltas):
                continue
            failure = next((each for each in attempt.endings.values() if isinstance(each, Failed)), None)
            if failure and engine.failure:  # no row's fault: leave the rest for a rerun
                raise SpanwiseError(*engine.failure.findings)
            if failure and failure.lost and attempt.number < _MAX_TRIES:
                pending.append((attempt.row, attempt.number + 1))
            else:
                yield attempt.row, _error(failure.findings[0]) if failure else _answer(attempt)


def _answer(attempt: _Attempt) -> dict[str, Any]:
    """The first choice's text, and OpenAI's `choices` too if there is more to say than that."""
    finished = {index: each for index, each in attempt.endings.items() if isinstance(each, Finished)}
    choices = attempt.body.formatter().choices(attempt.deltas, finished)
    first, message = choices[0], choices[0].get("message", {})
    usage = usage_of(finished, attempt.body.n or 1)
    answer = {
        "answer": first.get("text") or message.get("content") or "",
        "finish_reason": first["finish_reason"],
        "usage": {name: usage[name] for name in ("prompt_tokens", "completion_tokens")},
    }
    return answer | ({"choices": choices} if len(choices) > 1 or first["logprobs"] or "tool_calls" in message else {})


def _error(finding: Finding) -> dict[str, Any]:
    return {"error": {"cause": finding.cause, "message": finding.message, "fix": finding.fix}}

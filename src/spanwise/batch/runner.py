"""Submits rows to the engine, enough at a time to keep its batch full."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spanwise.batch.rows import Row
from spanwise.engine.client import EngineClient
from spanwise.engine.events import Event, Failed, Finished, TokenDelta
from spanwise.engine.request import Request
from spanwise.findings import Finding, SpanwiseError

_AT_ONCE = 96  # more than a batch holds, so that the next row is always waiting
_MAX_TRIES = 3


@dataclass(eq=False)
class _Attempt:
    row: Row
    number: int = 1
    text: list[str] = field(default_factory=list)


def outcomes(
    engine: EngineClient, rows: Sequence[Row], request_of: Callable[[Row], Request]
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with its answer or its error, as they end. A row that is lost with the worker is tried again."""
    events: queue.SimpleQueue[tuple[_Attempt, Event]] = queue.SimpleQueue()
    pending, running = deque(map(_Attempt, rows)), 0
    while pending or running:
        if pending and running < _AT_ONCE:
            attempt = pending.popleft()
            try:
                engine.submit(request_of(attempt.row), partial(lambda *arrival: events.put(arrival), attempt))
                running += 1
            except SpanwiseError as error:
                yield attempt.row, _error(error.findings[0])
            continue
        attempt, event = events.get()
        running -= isinstance(event, Finished | Failed)
        if isinstance(event, TokenDelta):
            attempt.text.append(event.text)
        elif isinstance(event, Finished):
            usage = {"prompt_tokens": event.prompt_tokens, "completion_tokens": event.new_tokens}
            reason = event.finish_reason
            yield attempt.row, {"answer": "".join(attempt.text), "finish_reason": reason, "usage": usage}
        elif isinstance(event, Failed):
            if engine.failure:  # no row's fault: leave the rest for a rerun
                raise SpanwiseError(*engine.failure.findings)
            if event.lost and attempt.number < _MAX_TRIES:
                pending.append(_Attempt(attempt.row, attempt.number + 1))
            else:
                yield attempt.row, _error(event.findings[0])


def _error(finding: Finding) -> dict[str, Any]:
    return {"error": {"cause": finding.cause, "message": finding.message, "fix": finding.fix}}

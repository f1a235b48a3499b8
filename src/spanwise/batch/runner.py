"""Submits rows to the engine, enough at a time to keep its batch full, and turns their events into results."""

import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from spanwise.batch.media import load_image
from spanwise.batch.requests import request_of
from spanwise.batch.rows import Row
from spanwise.config import SamplingParams
from spanwise.engine.client import Client
from spanwise.engine.events import Event, Failed, Finished, TokenDelta
from spanwise.engine.recovery import Retries
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.protocol.requests import CompletionRequest

_AT_ONCE = 96  # for each replica: more choices than a batch holds, so that the next is always waiting
_TOO_MANY_PICTURES = Finding("image", "this model would see only the row's last picture.", "give each a row of its own")


@dataclass(eq=False)
class _Attempt:
    """One try at a row, with what has come so far for each of its choices."""

    row: Row
    retries: Retries
    body: CompletionRequest
    deltas: list[list[TokenDelta]]
    endings: dict[int, Finished | Failed] = field(default_factory=dict)
    cancels: list[Callable[[], None]] = field(default_factory=list)
    lacks_pictures: bool = False  # the model takes fewer than the row has

    @property
    def failure(self) -> Failed | None:
        return next((each for each in self.endings.values() if isinstance(each, Failed)), None)

    def take(self, choice: int, event: Event) -> bool:
        """Returns whether every choice has now ended."""
        if isinstance(event, TokenDelta):
            self.deltas[choice].append(event)
        elif isinstance(event, Finished | Failed):
            self.endings[choice] = event
        elif isinstance(event, Finding) and event.cause == "image":
            self.lacks_pictures = True
        return len(self.endings) == len(self.deltas)


def outcomes(
    engine: Client, rows: Sequence[Row], defaults: SamplingParams, folder: Path
) -> Generator[tuple[Row, dict[str, Any]], None, None]:
    """Each row with its answer or its error, as they end. `folder` is where the rows' pictures are.

    A row that is lost with the worker is tried again alone, which shows whether it was the cause.
    """
    model = engine.wait_until_ready()
    events: queue.SimpleQueue[tuple[_Attempt, int, Event]] = queue.SimpleQueue()
    fresh, lost, running = deque(rows), deque[tuple[Row, Retries]](), set[_Attempt]()

    def submit(row: Row, retries: Retries) -> None:
        if row.problem:
            raise refusal("usage", row.problem)
        body = request_of(row.fields, model)
        requests = body.engine_requests(model, defaults, partial(load_image, folder))
        running.add(attempt := _Attempt(row, retries, body, [[] for _ in requests]))
        engine.wait_while_restarting()
        for index, request in enumerate(requests):
            attempt.cancels.append(engine.submit(request, partial(lambda *item: events.put(item), attempt, index)))

    def has_room() -> bool:
        if lost or any(attempt.retries.crashes for attempt in running):
            return not running
        return bool(fresh) and sum(len(attempt.deltas) for attempt in running) < _AT_ONCE * model.replicas

    try:
        while fresh or lost or running:
            if has_room():
                row, retries = lost.popleft() if lost else (fresh.popleft(), Retries())
                try:
                    submit(row, retries)
                except SpanwiseError as error:
                    yield row, _error(error.findings[0])
                continue
            attempt, index, event = engine.next_from(events)
            if not attempt.take(index, event):
                continue
            running.remove(attempt)
            if attempt.lacks_pictures:
                yield attempt.row, _error(_TOO_MANY_PICTURES)
            elif (failure := attempt.failure) is None:
                yield attempt.row, _answer(attempt)
            elif engine.failure:  # no row's fault: leave the rest for a rerun
                raise SpanwiseError(*engine.failure.findings)
            elif ending := attempt.retries.ending(failure):
                yield attempt.row, _error(ending.findings[0])
            else:
                lost.append((attempt.row, attempt.retries))
    finally:  # after an interrupt
        for cancel in (cancel for attempt in running for cancel in attempt.cancels):
            cancel()


def _answer(attempt: _Attempt) -> dict[str, Any]:
    """The first choice's text, and OpenAI's `choices` too if there is more to say than that."""
    finished = {index: each for index, each in attempt.endings.items() if isinstance(each, Finished)}
    response = attempt.body.formatter("").whole(attempt.deltas, finished)
    choices, usage = response["choices"], response["usage"]
    first, message = choices[0], choices[0].get("message", {})
    answer = {
        "answer": first.get("text") or message.get("content") or "",
        "finish_reason": first["finish_reason"],
        "usage": {name: usage[name] for name in ("prompt_tokens", "completion_tokens")},
    }
    has_more = (
        len(choices) > 1 or first["logprobs"] or message.keys() & {"tool_calls", "function_call", "reasoning_content"}
    )
    return answer | ({"choices": choices} if has_more else {})


def _error(finding: Finding) -> dict[str, Any]:
    return {"error": {"cause": finding.cause, "message": finding.message, "fix": finding.fix}}

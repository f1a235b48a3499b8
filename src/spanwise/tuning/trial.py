"""Runs a model in one layout, as `serve` would, and times its answers. Nothing here imports torch."""

import queue
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from spanwise.diagnostics.bench.answers import ALTERNATIVES, COMPARED_TOKENS, answer_of, greedy_request
from spanwise.diagnostics.bench.job import Size, Workload
from spanwise.diagnostics.bench.measure import median_seconds
from spanwise.distributed.launch import running_engine
from spanwise.engine.client import Client, ServingClient
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Event, Failed, Finished, LastEvent
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.tuning.choices import Layout
from spanwise.tuning.report import Result, Survey
from spanwise.utils.subprocesses import Start

_COMPARED_ANSWERS = 4  # at most, but one for each replica


class Users:
    """Send an engine prompts of random words, no two alike, so that its prefix cache doesn't help."""

    def __init__(self, engine: Client, words: Sequence[int]) -> None:
        self._engine, self._words, self._chance = engine, words, random.Random(0)
        self.drafted = False  # whether speculation was used for any answer

    def prompts(self, sizes: Sequence[Size]) -> list[list[int]]:
        return [self._chance.choices(self._words, k=size.prompt_tokens) for size in sizes]

    def prepare(self, sizes: Sequence[Size]) -> Callable[[], object]:
        return partial(self.ask, self.prompts(sizes), sizes[0].new_tokens)

    def ask(self, prompts: Sequence[list[int]], new_tokens: int, logprobs: int | None = None) -> list[list[Event]]:
        """All at once. Returns each one's events."""
        logs: list[list[Event]] = [[] for _ in prompts]
        endings: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def deliver(log: list[Event], event: Event) -> None:
            log.append(event)
            if isinstance(event, LastEvent):
                endings.put(event)

        for prompt, log in zip(prompts, logs, strict=True):
            self._engine.submit(greedy_request(prompt, new_tokens, logprobs), partial(deliver, log))
        for _ in prompts:
            if isinstance(ending := self._engine.next_from(endings), Failed):
                raise SpanwiseError(*ending.findings)
            if not isinstance(ending, Finished) or ending.new_tokens != new_tokens:
                raise refusal("tuning", "an answer ended early, so its time says nothing.")
            self.drafted |= ending.acceptance.drafts > 0
        return logs


def run_trial(config: EngineConfig, layout: Layout, survey: Survey, users: int, limit: float, start: Start) -> Result:
    """A failure is a result, and so is a trial that takes over `limit` seconds. Its processes end with this call."""
    began = time.monotonic()
    try:
        with running_engine(layout.applied_to(config), lambda note: None, start) as engine, _within(limit, engine):
            engine.wait_until_ready()
            result = _measured(Users(engine, survey.words), layout, survey.workload, users)
            if engine.restarts:
                raise refusal("worker-died", "a process crashed and was restarted.", "spanwise bench shows why")
    except SpanwiseError as error:
        result = Result(layout, failure=error.findings[0])
    return replace(result, seconds=time.monotonic() - began)


def _measured(users: Users, layout: Layout, workload: Workload, count: int) -> Result:
    result = Result(layout)
    if workload.timed:
        sizes = workload.uniform(count, workload.new_tokens)
        users.prepare(sizes)()  # kernels are compiled, and graphs captured, for every shape that follows
        first, whole = median_seconds(users.prepare, workload.uniform(count, 1), sizes)
        result = Result(layout, tokens_per_second=count * workload.new_tokens / whole, first_token_seconds=first)
    new_tokens = min(workload.new_tokens, COMPARED_TOKENS)
    prompts = users.prompts(workload.uniform(max(min(count, _COMPARED_ANSWERS), layout.replicas), new_tokens))
    answers = [*map(answer_of, prompts, users.ask(prompts, new_tokens, ALTERNATIVES))]
    return replace(result, drafted=users.drafted, answers=answers)


@contextmanager
def _within(seconds: float, engine: ServingClient) -> Iterator[None]:
    """Closing the engine fails whatever waits for it."""
    late = Finding("tuning", f"it wasn't done in {seconds:.0f} seconds.", "if it is only slow, raise --time-limit")
    timer = threading.Timer(seconds, engine.close, [Failed((late,))])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

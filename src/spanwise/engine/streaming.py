"""Streams one answer to a caller that blocks for it, and continues it if the worker is lost."""

import queue
import random
from collections.abc import Callable, Generator
from dataclasses import replace

from spanwise.engine.client import EngineClient
from spanwise.engine.events import Event, Failed, Finished, TokenDelta
from spanwise.engine.request import Request
from spanwise.findings import Finding, SpanwiseError, refusal


def stream_answer(
    engine: EngineClient, request: Request, notify: Callable[[Finding], None]
) -> Generator[str | Finished, None, None]:
    """Yield the answer's text as it comes, then `Finished`. Closing the generator cancels the request.

    If the worker is lost, the next one gets the same request and seed, and the text that was shown is skipped. Other
    kernels may round otherwise and write another answer, which is never joined to the first.
    """
    if request.sampling.seed is None:
        request = replace(request, sampling=replace(request.sampling, seed=random.getrandbits(63)))
    shown = ""
    for last_try in (False, True):
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel, written = engine.submit(request, events.put), 0
        try:
            while not isinstance(event := events.get(), Failed):
                if isinstance(event, Finished):
                    if written < len(shown):
                        raise _broken_off()
                    yield event
                    return
                if isinstance(event, Finding):
                    notify(event)
                elif isinstance(event, TokenDelta):
                    repeated = shown[written : written + len(event.text)]
                    if not event.text.startswith(repeated):
                        raise _broken_off()
                    written += len(event.text)
                    if text := event.text.removeprefix(repeated):
                        shown += text
                        yield text
        finally:
            cancel()
        if last_try or not event.lost:
            raise SpanwiseError(*event.findings)


def _broken_off() -> SpanwiseError:
    message = "the answer is broken off: the model was restarted, and then wrote another one."
    return refusal("worker-died", message, "ask again, or /regenerate")

"""An answer for someone who waits for it, carried across the loss of a worker."""

import queue
import random
from collections.abc import Callable, Generator
from dataclasses import replace

from spanwise.engine.messages import Event, Failed, Finished, Piece, Request
from spanwise.engine.supervisor import Engine
from spanwise.findings import Finding, SpanwiseError


def answer(
    engine: Engine, request: Request, notify: Callable[[Finding], None]
) -> Generator[str | Finished, None, None]:
    """The text, piece by piece, then `Finished`. Closing the generator cancels it.

    If the worker is lost, the next one is given the same request and seed, and the answer goes on where it was.
    """
    if request.sampling.seed is None:
        request = replace(request, sampling=replace(request.sampling, seed=random.getrandbits(63)))
    shown = 0
    for last_try in (False, True):
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel, written = engine.submit(request, events.put), 0
        try:
            while not isinstance(event := events.get(), Failed):
                if isinstance(event, Finished):
                    yield event
                    return
                if isinstance(event, Finding):
                    notify(event)
                elif isinstance(event, Piece):
                    written += len(event.text)
                    if written > shown:
                        text, shown = event.text[shown - written :], written
                        yield text
        finally:
            cancel()
        if last_try or not event.lost:
            raise SpanwiseError(*event.findings)

"""What the server says on the terminal, or in its log, while a model loads."""

import sys
import threading
import time
from collections.abc import Callable

from spanwise.engine.events import Progress
from spanwise.findings import SpanwiseError
from spanwise.server.served_model import ServedModel
from spanwise.utils.terminal import tell

_STEPS = {"meeting": "meeting the other ranks", "loading": "loading its weights, {}%"}
_PAUSE = 2.0  # seconds, at the least, between two lines about one step


def announce(model: ServedModel, on_failure: Callable[[SpanwiseError], None]) -> None:
    """In the background, say when the model is ready. A log gets lines of progress, where a terminal has a bar."""
    last_line, last_step, last_time = "", "", 0.0

    def log(progress: Progress) -> None:
        nonlocal last_line, last_step, last_time
        step = _STEPS.get(progress.step, progress.step).format(int(progress.loaded * 10) * 10)
        line, now = f"{model.name}: {step}", time.monotonic()
        if line != last_line and (progress.step != last_step or now - last_time >= _PAUSE):
            last_line, last_step, last_time = line, progress.step, now
            tell(line)

    def wait() -> None:
        try:
            info = model.engine.wait_until_ready()
        except SpanwiseError as error:
            on_failure(error)
        else:
            tell(f"{model.name} is ready: {info.placement}, with a context of {info.served_context:,} tokens.")

    if not sys.stderr.isatty():
        model.engine.follow_progress(log)
    threading.Thread(target=wait, daemon=True).start()

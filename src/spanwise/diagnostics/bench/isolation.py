"""Runs one side of a benchmark in a child process, where a crash or a hang is a result. Nothing here imports torch."""

import pkgutil
import subprocess
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from spanwise.diagnostics.bench.job import Meter, Stage
from spanwise.findings import Cause, Finding, SpanwiseError, refusal
from spanwise.hardware.check_runner import anonymized
from spanwise.utils.subprocesses import Channel, ChildProcess, Start, spawn

Message = TypeVar("Message")


@dataclass
class Outcome:
    """What a side sent before it ended, and why it failed, if it did."""

    messages: list[Any] = field(default_factory=list)
    failure: tuple[Finding, ...] = ()
    stage: Stage = field(default=Stage("starting", loads=True))  # the last
    seconds: float = 0

    def every(self, kind: type[Message]) -> list[Message]:
        return [message for message in self.messages if isinstance(message, kind)]

    def last(self, kind: type[Message]) -> Message | None:
        return next(reversed(self.every(kind)), None)


@dataclass(frozen=True)
class Isolation:
    progress: Callable[[str], None]
    time_limit: float  # seconds for a stage
    load_limit: float | None = None  # and for one that loads
    debug: bool = False
    start: Start | None = None  # by default a new interpreter, which is silent without `debug`

    def run(self, title: str, function: str, *args: Any) -> Outcome:
        """Call `function(send, meter, *args)`, named as "module:function". Its process ends with this call."""
        outcome, start = Outcome(), time.monotonic()
        stderr = None if self.debug else subprocess.DEVNULL
        child = ChildProcess(f"{__name__}:serve", function, args, start=self.start or partial(spawn, stderr=stderr))
        try:
            self._listen(child, title, outcome)
        except SpanwiseError as error:
            outcome.failure = tuple(error.findings)
        finally:
            child.stop()
        outcome.seconds = time.monotonic() - start
        return outcome

    def _listen(self, child: ChildProcess, title: str, outcome: Outcome) -> None:
        while True:
            limit = self.load_limit if outcome.stage.loads else self.time_limit
            try:
                message = child.receive(limit)
            except TimeoutError:
                fix = "spanwise doctor tests the GPUs; if the model is only slow, raise --time-limit"
                raise refusal("worker-died", f"it gave no answer in {limit:.0f} seconds.", fix) from None
            except EOFError:
                fix = "if it was killed for lack of memory, dmesg says so"
                raise refusal("worker-died", f"its process ended with status {child.stop()}.", fix) from None
            if message is None:
                return
            if isinstance(message, SpanwiseError):
                raise message
            if isinstance(message, Stage) and message != outcome.stage:
                outcome.stage = message
                self.progress(f"{title}: {message.title}")
            outcome.messages.append(message)


def serve(channel: Channel, function: str, args: tuple[Any, ...], meter: Meter | None = None) -> None:
    """The last message is None, or the error that ended the side."""
    try:
        pkgutil.resolve_name(function)(channel.send, meter, *args)
    except SpanwiseError as error:
        channel.send(error)
    except Exception as error:  # stock transformers fails in any way
        traceback.print_exception(error)
        cause: Cause = "out-of-memory" if "out of memory" in str(error) else "unexpected"
        channel.send(refusal(cause, anonymized(error)))
    else:
        channel.send(None)

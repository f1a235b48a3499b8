"""What follows a worker's crash: which requests are retried, and which fast paths the next worker does without."""

import queue
import random
import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from spanwise.engine.events import Crash, Event, Failed, FastPaths, Finished, Proving, TokenDelta
from spanwise.engine.request import Request
from spanwise.findings import Finding, SpanwiseError, listing, refusal

_MAX_CRASHES = 2  # with one request, which is then taken to be their cause
_FROM_OUTSIDE = {"SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"}  # the OOM killer sends the first
_FAULTS = {"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"}


@dataclass
class Retries:
    """The retry policy: a request that is lost with its worker is sent again, until it seems to be the cause.

    Whoever can take back what the request has produced applies it: the client before the request is accepted,
    `stream_answer` for a text that is being shown, and `batch` for a row.
    """

    crashes: int = 0

    def ending(self, failure: Failed) -> Failed | None:
        """Count a failure of the request. Returns the event that ends it, or None if it is to be sent again."""
        if not failure.lost:
            return failure
        self.crashes += 1
        if self.crashes < _MAX_CRASHES:
            return None
        cause = failure.findings[0].message
        message = f"this request has brought the model's process down {self.crashes} times: {cause}"
        return Failed((Finding("worker-died", message, "make it smaller, or leave it out"),))


def crash_of(status: int | None) -> Crash | None:
    """What a worker's exit status says. None if it was killed."""
    name = next((each.name for each in signal.Signals if -each == status), None)
    return None if name in _FROM_OUTSIDE else "host-fault" if name in _FAULTS else "other"


def describe(paths: FastPaths) -> str:
    names = sorted({name for name, _ in paths})
    return listing(f"{name} on {listing(sorted(at for each, at in paths if each == name))}" for name in names)


class Blame:
    """Decides which fast paths the next worker does without. One stays off if a worker has crashed while proving it.

    A memory fault at another time doesn't say where it came from, so the paths are left out in turn. Each comes back
    if the fault recurs without it. Other crashes, such as a device-side assert, say nothing against any of them.
    """

    def __init__(self) -> None:
        self._crashed: FastPaths = frozenset()
        self._suspected: FastPaths = frozenset()
        self._suspected_before: set[FastPaths] = set()
        self._proving: FastPaths = frozenset()
        self._tried: dict[tuple[str, str], None] = {}  # in the order of their first proofs
        self._host_faults = 0

    @property
    def barred(self) -> FastPaths:
        return self._crashed | self._suspected

    def note(self, event: Proving) -> None:
        self._proving = event.paths
        self._tried |= dict.fromkeys(event.paths)

    def assign(self, crash: Crash | None, has_loaded: bool) -> FastPaths:
        """Call this once for each worker that has ended. Returns the paths that are barred because of it."""
        proving, self._proving = self._proving - self.barred, frozenset()
        if crash and proving:
            self._crashed |= proving
            return proving
        self._host_faults += crash == "host-fault"
        # Any library can cause a segfault, so a model that has run is given a second chance as it is.
        if crash == "gpu-fault" or (crash == "host-fault" and (self._host_faults > 1 or not has_loaded)):
            self._suspected = self._next_suspects()
            self._suspected_before.add(self._suspected)
            return self._suspected
        return frozenset()

    def _next_suspects(self) -> FastPaths:
        """Each path alone, then all together. The weights' kernels, which are proved first and save most, go last."""
        paths = [path for path in reversed(self._tried) if path not in self._crashed]
        turns = [*(frozenset(path for path in paths if path[0] == name) for name, _ in paths), frozenset(paths)]
        return next((turn for turn in turns if turn not in self._suspected_before), frozenset())


def stream_answer(
    submit: Callable[[Request, Callable[[Event], None]], Callable[[], None]],
    request: Request,
    notify: Callable[[Finding], None],
) -> Generator[str | Finished, None, None]:
    """Yield the answer's text as it comes, then `Finished`. Closing the generator cancels the request.

    If the worker is lost, the next one gets the same request and seed, and the text that was shown is skipped. Other
    kernels may round otherwise and write another answer, which is never joined to the first.
    """
    if request.sampling.seed is None:
        request = replace(request, sampling=replace(request.sampling, seed=random.getrandbits(63)))
    shown, retries = "", Retries()
    while True:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel, written = submit(request, events.put), 0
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
        if retries.ending(event):
            raise SpanwiseError(*event.findings)


def _broken_off() -> SpanwiseError:
    message = "the answer is broken off: the model was restarted, and then wrote another one."
    return refusal("worker-died", message, "ask again, or /regenerate")

"""Decides which fast paths the next worker does without, from how the last one ended. Nothing here imports torch."""

import signal

from spanwise.engine.events import Crash, FastPaths, Proving
from spanwise.findings import listing

_FROM_OUTSIDE = {"SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"}  # the OOM killer sends the first
_FAULTS = {"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"}


def crash_of(status: int | None) -> Crash | None:
    """What a worker's exit status says. None if it was killed."""
    name = next((each.name for each in signal.Signals if -each == status), None)
    return None if name in _FROM_OUTSIDE else "host-fault" if name in _FAULTS else "other"


def describe(paths: FastPaths) -> str:
    names = sorted({name for name, _ in paths})
    return listing(f"{name} on {listing(sorted(at for each, at in paths if each == name))}" for name in names)


class Blame:
    """A fast path stays off if a worker has crashed while proving it.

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

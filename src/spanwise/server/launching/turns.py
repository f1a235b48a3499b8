"""When a model that was loaded on demand must give way to one that waits for its memory.

Swapping for every request would spend most of the time on loading, and never swapping would starve a client. So a model
in use gets a turn, which is long beside the time that it took to load.
"""

import time
from dataclasses import dataclass, field

_SHORTEST_TURN, _LOADS_IN_A_TURN, _REQUESTS_IN_A_TURN = 10.0, 3, 3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0


@dataclass
class Usage:
    """Of one load of a model. Times are the monotonic clock's."""

    started: float = field(default_factory=time.monotonic)
    ready: float | None = None
    last_used: float = field(default_factory=time.monotonic)
    open_requests: int = 0
    requests: int = 0  # since it was loaded
    is_draining: bool = False  # new requests wait for its next load

    def turn_is_over(self, wanted_since: float, now: float) -> bool:
        if self.ready is None or self.requests < _REQUESTS_IN_A_TURN:
            return False
        return now - max(wanted_since, self.ready) >= max(_SHORTEST_TURN, _LOADS_IN_A_TURN * self._load_time)

    def can_unload(self, wanted_since: float, now: float) -> bool:
        """One that has been in use since its memory was wanted may only be between two requests of its client."""
        pause = min(max(self._load_time / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        is_done = self.is_draining or self.last_used <= wanted_since or now - self.last_used >= pause
        return is_done and not self.open_requests

    def idle_seconds(self, now: float) -> float:
        """Loading isn't idling: a client that gave up waiting may well try again."""
        return 0 if self.open_requests or self.ready is None else now - max(self.last_used, self.ready)

    @property
    def _load_time(self) -> float:
        return (self.ready or self.started) - self.started

"""The scheduler's record of one request: token ids, and how far they have been computed."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from spanwise.engine.batch import Shift
from spanwise.engine.block_manager import Allocation


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt's, and then the answer's
    max_new_tokens: int
    cache_key: bytes = b""  # what its keys depend on beside its tokens: the request's salt, and its media
    has_media: bool = False
    head: int = 0  # how many of the first tokens must be read in one step, as those up to a picture's end must
    turn_end: int = 0  # the prompt's length without the generation prompt. A follow-up shares that much
    next_to_score: int | None = None  # the first token of the prompt whose log probability is still wanted
    uses_generate: bool = False
    on_start: Callable[[int], None] = lambda cached_tokens: None  # called before its first step
    is_done: bool = False

    arrival: int = field(default=0, init=False)
    allocation: Allocation | None = field(default=None, init=False)  # while it is running
    attempt: int = field(default=0, init=False)
    rows_in_flight: int = field(default=0, init=False)
    last_step: int = field(default=0, init=False)  # the number of the last step that it was in
    position_shift: Shift = field(default=(), init=False)
    snapshots: set[int] = field(default_factory=set, init=False)  # lengths at which its recurrent state is cached
    awaits: tuple["Sequence", int] | None = field(default=None, init=False)  # another, for a prefix of this length
    isolated_until: int = field(default=0, init=False)  # it was in a step that failed: up to here it runs by itself

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._hashes: list[bytes] = []

    def stop(self) -> None:
        """Any thread may call this."""
        self.is_done = True

    def hashes(self) -> list[bytes]:
        """The hash of each prefix of its tokens, by which everything in the prefix cache is found.

        They all depend on the whole head, since that is read at once.
        """
        hashes = self._hashes
        previous = hashes[-1] if hashes else _hash(self.cache_key, self.tokens[: self.head])
        for token in self.tokens[len(hashes) :]:
            hashes.append(previous := _hash(previous, [token]))
        return hashes

    def shared_length(self, other: "Sequence") -> int:
        """How many tokens the two have in common, leaving out this one's last."""
        own, others = self.hashes(), other.hashes()
        return bisect_left(range(min(len(own) - 1, len(others))), True, key=lambda at: own[at] != others[at])

    @property
    def computed(self) -> int:
        return self.allocation.computed if self.allocation else 0

    @property
    def scheduled(self) -> int:
        return self.allocation.scheduled if self.allocation else 0

    @property
    def tokens_to_come(self) -> int:
        return self.max_new_tokens - (len(self.tokens) - self.prompt_length)

    @property
    def at_head(self) -> bool:
        return bool(self.head and not self.scheduled)

    @property
    def is_isolated(self) -> bool:
        return self.scheduled < self.isolated_until

    def schedulable(self, length: int) -> int:
        """How many of `length` tokens its next step may get: up to the next snapshot, and none until that is taken."""
        if self.is_done or (self.scheduled in self.snapshots and self.computed < self.scheduled):
            return 0
        stops = (stop for stop in self.snapshots if stop > self.scheduled)
        return max(min([length, *stops]) - self.scheduled, 0)  # draft tokens go beyond its own


def _hash(before: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()

"""The scheduler's record of one request: token ids, and how far they have been computed."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from spanwise.engine.batch import Shift
from spanwise.engine.block_manager import Allocation
from spanwise.engine.page_pool import Priority


@dataclass(frozen=True)
class Span:
    """Tokens of a prompt that must be prefilled in one step, such as a picture's."""

    start: int
    stop: int
    key: bytes = b""  # what their keys depend on beside the tokens: the picture

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt's, and then the answer's
    max_new_tokens: int
    cache_key: bytes = b""  # what its keys depend on beside its tokens: the request's salt
    has_media: bool = False
    spans: tuple[Span, ...] = ()  # its atomic spans, in order
    finds_shift: bool = False  # its first step tells its `position_shift`
    boundaries: list[int] = field(default_factory=list)  # where the prompt's messages end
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
    snapshots: dict[int, Priority] = field(default_factory=dict, init=False)  # by length, those still to be taken
    branches: set[int] = field(default_factory=set, init=False)  # the lengths of those that other sequences share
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

        Those from the start of an atomic span on depend on the whole span, whose tokens may see each other.
        """
        hashes = self._hashes
        previous = hashes[-1] if hashes else _hash(self.cache_key, [])
        spans = {span.start: span for span in self.spans} if len(hashes) < self.prompt_length else {}
        for position, token in enumerate(self.tokens[len(hashes) :], len(hashes)):
            if span := spans.get(position):
                previous = _hash(_hash(previous + span.key, []), self.tokens[span.start : span.stop])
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
    def next_span(self) -> Span | None:
        """The atomic span with which its next step begins."""
        return next((span for span in self.spans if span.start == self.scheduled), None)

    @property
    def is_isolated(self) -> bool:
        return self.scheduled < self.isolated_until

    def before_span(self, length: int) -> int:
        """`length`, or if that ends within an atomic span, the span's start."""
        return next((span.start for span in self.spans if span.start < length < span.stop), length)

    def schedulable(self, length: int, has_state: bool) -> int:
        """How many of `length` tokens its next step may get: those up to the next atomic span.

        A recurrent state exists only between steps, so it also stops at each snapshot, until that has been taken.
        """
        scheduled, snapshots = self.scheduled, self.snapshots if has_state else ()
        if self.is_done or (scheduled in snapshots and self.computed < scheduled):
            return 0
        stops = (stop for stop in (*snapshots, *(span.start for span in self.spans)) if stop > scheduled)
        return max(min([length, *stops]) - scheduled, 0)  # draft tokens go beyond its own


def _hash(before: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()

"""The scheduler's record of one sequence."""

import hashlib
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field

from spanwise.engine.block_manager import Allocation
from spanwise.frontend.output_processor import Sequence


@dataclass(eq=False)
class Entry:
    sequence: Sequence
    arrival: int
    allocation: Allocation | None = None  # while it is running
    last_step: int = 0  # the number of the last step that it was in
    snapshots: set[int] = field(default_factory=set)  # the lengths at which its recurrent state is to be cached
    awaited: int = 0  # the length of a prefix that it has begun to wait for
    suspect_until: int = 0  # it was in a step that raised, so up to this length it has steps of its own
    _hashes: list[bytes] = field(default_factory=list)

    def hashes(self) -> list[bytes]:
        """The hash of each prefix of its tokens, by which everything in the prefix cache is found."""
        sequence, hashes = self.sequence, self._hashes
        previous = hashes[-1] if hashes else _first_hash(sequence)
        for token in sequence.tokens[len(hashes) :]:
            hashes.append(previous := _hash(previous, [token]))
        return hashes

    def shared_length(self, other: "Entry") -> int:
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
    def pending(self) -> int:
        """The tokens that its next step may read: up to the next snapshot, and none until that has been taken."""
        if self.scheduled in self.snapshots and self.computed < self.scheduled:
            return 0
        stops = [length for length in self.snapshots if length > self.scheduled]
        return max(min([len(self.sequence.tokens), *stops]) - self.scheduled, 0)  # drafts go beyond its tokens

    @property
    def is_scored(self) -> bool:
        """Whether the logits of more of its prompt's tokens are wanted."""
        return self.sequence.next_to_score is not None

    @property
    def at_head(self) -> bool:
        return bool(self.sequence.head and not self.scheduled)

    @property
    def is_suspect(self) -> bool:
        return self.computed < self.suspect_until


def _first_hash(sequence: Sequence) -> bytes:
    """What every prefix depends on: the salt, the pictures, and all of a head, since that is read as a whole."""
    salt = hashlib.sha256(sequence.prompt.cache_salt.encode(errors="surrogatepass")).digest()
    return _hash(salt + sequence.prompt.image_digest, sequence.tokens[: sequence.head])


def _hash(before: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()

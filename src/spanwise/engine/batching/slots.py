"""Allocates the KV cache's slots, and keeps the prefix cache, through which sequences that begin alike share slots."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
TokenIds = NDArray[np.int64]
_MAX_PREFIXES = 32


@dataclass(frozen=True)
class ImageSpan:
    """Which pictures a sequence has, and where. Their placeholder tokens alone wouldn't tell two pictures apart."""

    digests: tuple[bytes, ...] = ()
    end: int = 0  # where the last one's tokens end; -1 until the vision tower has run
    shift: int = 0  # of positions after that, for models that give a picture fewer positions than tokens


@dataclass(eq=False)
class PrefixEntry:
    """A finished or preempted sequence whose keys and values are still in the KV cache."""

    tokens: TokenIds
    slots: Slots
    image_span: ImageSpan


class SlotManager:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = np.zeros(size, dtype=np.int32)
        self._prefixes: deque[PrefixEntry] = deque()  # the oldest first

    def match_prefix(self, tokens: list[int], digests: tuple[bytes, ...]) -> PrefixEntry:
        """The longest cached prefix of `tokens`. It never includes the last token, whose logits are needed."""
        wanted = np.array(tokens[:-1], dtype=np.int64)
        best = PrefixEntry(wanted[:0], wanted[:0], ImageSpan())
        for prefix in self._prefixes:
            known = prefix.image_span.digests
            if known == digests[: len(known)] and (length := _common(prefix.tokens, wanted)) > len(best.tokens):
                best = PrefixEntry(wanted[:length], prefix.slots[:length], prefix.image_span)
        return best

    def allocate(self, shared: Slots, total: int) -> Slots | None:
        """`shared`, then free slots up to `total`. Old prefixes are evicted only if that makes enough; else None."""
        ref_counts, evictions = self._ref_counts.copy(), 0
        ref_counts[shared] += 1
        while len(free := np.flatnonzero(ref_counts == 0)) < total - len(shared):
            if evictions == len(self._prefixes):
                return None
            ref_counts[self._prefixes[evictions].slots] -= 1
            evictions += 1
        for _ in range(evictions):
            self._prefixes.popleft()
        fresh = free[: total - len(shared)]
        ref_counts[fresh] = 1
        self._ref_counts = ref_counts
        return np.concatenate([shared, fresh])

    def release(self, slots: Slots) -> None:
        self._ref_counts[slots] -= 1

    def cache_prefix(self, prefix: PrefixEntry) -> None:
        """Add a sequence to the prefix cache, in place of any entry that it only continues."""
        self._ref_counts[prefix.slots] += 1
        for older in list(self._prefixes):
            continued = older.image_span == prefix.image_span and _common(older.tokens, prefix.tokens) == len(
                older.tokens
            )
            if continued or (len(self._prefixes) >= _MAX_PREFIXES and older is self._prefixes[0]):
                self._prefixes.remove(older)
                self.release(older.slots)
        self._prefixes.append(prefix)


def _common(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

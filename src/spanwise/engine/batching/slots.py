"""Which places of the pool hold which tokens. Sequences that begin alike share theirs."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
_MOST_REMEMBERED = 32


@dataclass(frozen=True)
class Pictures:
    """What a sequence's pictures have done to it, which its token ids don't show."""

    digests: tuple[bytes, ...] = ()
    end: int = 0  # where the last one's tokens end
    shift: int = 0  # of positions after that, for models that give a picture fewer positions than tokens


@dataclass(eq=False)
class Memory:
    """Tokens whose keys and values are in the pool."""

    tokens: Slots
    slots: Slots
    pictures: Pictures


class SlotTable:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = np.zeros(size, dtype=np.int32)
        self._remembered: deque[Memory] = deque()  # the oldest first

    def recall(self, tokens: list[int], digests: tuple[bytes, ...]) -> Memory:
        """The longest beginning of `tokens` that has been computed already. The last token never is."""
        wanted = np.array(tokens[:-1], dtype=np.int64)
        best = Memory(wanted[:0], wanted[:0], Pictures())
        for memory in self._remembered:
            known = memory.pictures.digests
            if known == digests[: len(known)] and (length := _common(memory.tokens, wanted)) > len(best.tokens):
                best = Memory(wanted[:length], memory.slots[:length], memory.pictures)
        return best

    def take(self, shared: Slots, total: int) -> Slots | None:
        """`shared`, then free slots up to `total`. None if running sequences hold too many."""
        self._users[shared] += 1
        while len(free := np.flatnonzero(self._users == 0)) < total - len(shared):
            if not self._remembered:
                self.release(shared)
                return None
            self.release(self._remembered.popleft().slots)
        fresh = free[: total - len(shared)]
        self._users[fresh] = 1
        return np.concatenate([shared, fresh])

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1

    def remember(self, memory: Memory) -> None:
        """Keep a sequence for a later turn, in place of any that it only continues."""
        self._users[memory.slots] += 1
        for older in list(self._remembered):
            continued = older.pictures == memory.pictures and _common(older.tokens, memory.tokens) == len(older.tokens)
            if continued or (len(self._remembered) >= _MOST_REMEMBERED and older is self._remembered[0]):
                self._remembered.remove(older)
                self.release(older.slots)
        self._remembered.append(memory)


def _common(first: Slots, second: Slots) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

"""Guesses that a text goes on as it did where its last tokens came before."""

import weakref
from collections import defaultdict

from spanwise.engine.sequence import Sequence
from spanwise.worker.drafters.drafter import DRAFT_LENGTHS

_SHORTEST, _LONGEST = 2, 8  # matches, in tokens. A longer one is no better a sign
_CANDIDATES = 32  # the latest places of a pair of tokens


class NgramDrafter:
    is_free = True

    def __init__(self) -> None:
        self._indexes: weakref.WeakKeyDictionary[Sequence, _Index] = weakref.WeakKeyDictionary()

    def outlook(self, sequence: Sequence) -> list[int]:
        """A guess's class is the length of the match that it continues."""
        matched, _ = self._match(sequence)
        return [min(matched + ahead, _LONGEST) for ahead in range(max(DRAFT_LENGTHS))] if matched else []

    def propose(self, sequences: list[Sequence], length: int) -> list[list[int]]:
        drafts = []
        for sequence in sequences:
            matched, end = self._match(sequence)
            following = sequence.tokens[end : end + length] if matched else []
            drafts.append((following * length)[:length])  # a match near the end is a pattern that repeats
        return drafts

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        if sequence not in self._indexes:
            self._indexes[sequence] = _Index(sequence.tokens)
        return self._indexes[sequence].longest_match()


class _Index:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` grows."""
        self._tokens, self._indexed = tokens, _SHORTEST
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)

    def longest_match(self) -> tuple[int, int]:
        """The length and the end of the earlier run that is most like the last tokens. Of equals, the latest."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _SHORTEST : end])].append(end)
        self._indexed = max(len(tokens), _SHORTEST)

        def matched(end: int) -> int:
            most = min(_LONGEST, end)
            return next((back for back in range(_SHORTEST, most) if tokens[end - 1 - back] != tokens[-1 - back]), most)

        ends = self._ends.get(tuple(tokens[-_SHORTEST:]), [])[-_CANDIDATES:]
        return max(((matched(end), end) for end in ends), default=(0, 0))

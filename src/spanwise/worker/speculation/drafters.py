"""What proposes draft tokens: n-grams of the text so far, or a smaller model with a KV cache and graphs of its own."""

import operator
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

import torch

from spanwise.engine.batch import CacheLocation
from spanwise.engine.block_manager import Allocation, BlockManager
from spanwise.engine.sequence import Sequence
from spanwise.worker.batching import Batching
from spanwise.worker.cache.access import AttentionMetadata


class Drafter(Protocol):
    depths: tuple[int, ...]  # the numbers of draft tokens that a step may have, ascending. Each has graphs of its own
    is_free: bool  # its drafts cost next to nothing, so they are judged even when they aren't verified

    def confidence_groups(self, sequence: Sequence) -> list[int]:
        """A group for each token that it could draft, whose acceptance rate is tracked. A step may be in flight."""

    def propose(self, sequences: list[Sequence], locations: list[CacheLocation], depth: int) -> list[list[int]]:
        """At most `depth` tokens to follow each sequence, in the step that has these places in the KV cache.

        One that `is_free` is also asked without a step, and so without `locations`.
        """


_SHORTEST, _LONGEST = 2, 8  # matches, in tokens. A longer one is no better a sign
_CANDIDATES = 32  # the latest places of a pair of tokens


class NgramDrafter:
    depths: tuple[int, ...] = (1, 3, 7)
    is_free = True

    def __init__(self) -> None:
        self._indexes: weakref.WeakKeyDictionary[Sequence, _Index] = weakref.WeakKeyDictionary()

    def confidence_groups(self, sequence: Sequence) -> list[int]:
        """A draft token's group is the length of the match that it continues."""
        matched, _ = self._match(sequence)
        return [min(matched + ahead, _LONGEST) for ahead in range(self.depths[-1])] if matched else []

    def propose(self, sequences: list[Sequence], locations: list[CacheLocation], depth: int) -> list[list[int]]:
        drafts = []
        for sequence in sequences:
            matched, end = self._match(sequence)
            following = sequence.tokens[end : end + depth] if matched else []
            drafts.append((following * depth)[:depth])  # a match near the end is a pattern that repeats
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


@dataclass
class _DraftState:
    allocation: Allocation
    unconfirmed: list[int] = field(default_factory=list)  # tokens whose keys are in the cache, after the computed ones


class ModelDrafter:
    depths: tuple[int, ...] = (1, 3, 7)
    is_free = False

    def __init__(self, batching: Batching, vocabulary: int) -> None:
        """`vocabulary` is the size of the target's."""
        self._batching, self._vocabulary, self._limits = batching, vocabulary, batching.budget.limits
        self._cache = BlockManager(batching.budget.size, self._limits.prefill_tokens)
        self._states: dict[Sequence, _DraftState] = {}

    def confidence_groups(self, sequence: Sequence) -> list[int]:
        fits = len(sequence.tokens) + self.depths[-1] < self._batching.context
        return [0] * self.depths[-1] if fits and not sequence.has_media else []

    @torch.inference_mode()
    def propose(self, sequences: list[Sequence], locations: list[CacheLocation], depth: int) -> list[list[int]]:
        ended = [each for each in self._states if each.is_done or each.allocation is None]
        for sequence in filter(self._states.__contains__, [*ended, *sequences]):
            self._keep_accepted(sequence)
        for sequence in ended:
            self._cache.cache_state(allocation := self._states.pop(sequence).allocation)
            self._cache.release(allocation)
        drafts: dict[Sequence, list[int]] = {}
        for sequence in filter(self.confidence_groups, sequences[: self._batching.budget.passes.decode_rows]):
            if self._admit(sequence, [*drafts, sequence], depth):
                self._catch_up(sequence)
                drafts[sequence] = sequence.tokens[-1:]
        room = self._cache.room_for_drafts(self._states[each].allocation for each in drafts)
        for _ in range(min(depth, room // len(drafts)) if drafts else 0):
            lasts = {sequence: tokens[-1:] for sequence, tokens in drafts.items()}
            for tokens, drafted in zip(drafts.values(), self._step(lasts, drafts=1), strict=True):
                tokens.append(drafted)
        for sequence, tokens in drafts.items():
            self._states[sequence].unconfirmed = tokens[:-1]
        return [drafts.get(sequence, [])[1:] for sequence in sequences]

    def _admit(self, sequence: Sequence, together: list[Sequence], depth: int) -> bool:
        hashes = sequence.hashes()
        if sequence not in self._states:
            self._states[sequence] = _DraftState(self._cache.share_prefix(hashes, self._cache.longest_prefix(hashes)))
        growth = [(self._states[each].allocation, len(each.tokens) + depth) for each in together]
        if not (has_room := self._cache.has_room(growth)):
            self._cache.release(self._states.pop(sequence).allocation)
        return has_room

    def _keep_accepted(self, sequence: Sequence) -> None:
        """Keep the keys of the accepted draft tokens, and go back to the recurrent state after the last of them."""
        state = self._states[sequence]
        allocation, drafted, state.unconfirmed = state.allocation, state.unconfirmed, []
        came_true = takewhile(bool, map(operator.eq, drafted, sequence.tokens[allocation.computed : -1]))
        allocation.hashes = sequence.hashes()
        self._cache.commit(allocation, sum(came_true))
        self._cache.rewind(allocation, allocation.computed)

    def _catch_up(self, sequence: Sequence) -> None:
        """Prefill all but the last token. A recurrent state is cached at the turn's end, which a follow-up shares."""
        allocation, last = self._states[sequence].allocation, len(sequence.tokens) - 1
        while (start := allocation.computed) < last:
            end = sequence.turn_end if self._cache.states and start < sequence.turn_end else last
            chunk = sequence.tokens[start : min(start + self._limits.prefill_tokens, end, last)]
            self._step({sequence: chunk})
            self._cache.commit(allocation, len(chunk))
            if allocation.computed == sequence.turn_end:
                self._cache.cache_state(allocation)

    def _step(self, tokens: dict[Sequence, list[int]], drafts: int = 0) -> list[int]:
        """The draft model's likeliest next tokens. Ids are clamped, since the vocabularies' padding may differ."""
        runner, count = self._batching.runner, len(next(iter(tokens.values())))
        allocations = (self._states[sequence].allocation for sequence in tokens)
        rows = tuple(filter(None, (self._cache.extend(each, count, drafts=drafts) for each in allocations)))
        self._cache.end_step()
        assert len(rows) == len(tokens), "the draft model's KV cache had no room"
        metadata = AttentionMetadata(rows, count)
        known = [[min(token, self._batching.trial.vocabulary - 1) for token in row] for row in tokens.values()]
        logits = runner.forward(known, metadata, shape=self._batching.fast.shape_for(metadata))
        return logits[:, : self._vocabulary].argmax(1).tolist()

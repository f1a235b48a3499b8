"""Drafts with a smaller model, which has a KV cache and graphs of its own, and always takes its likeliest token."""

import operator
from dataclasses import dataclass, field
from itertools import takewhile

from spanwise.worker.batching import Batching
from spanwise.engine.block_manager import Allocation, KVCacheManager
from spanwise.engine.sequence import Entry
from spanwise.engine.batch import AttentionMetadata
from spanwise.worker.drafters.drafter import DRAFT_LENGTHS


@dataclass
class _Follower:
    allocation: Allocation
    unconfirmed: list[int] = field(default_factory=list)  # tokens whose keys are in the cache, after the computed ones


class ModelDrafter:
    is_free = False

    def __init__(self, batching: Batching, vocabulary: int) -> None:
        """`vocabulary` is the size of the target's."""
        self._batching, self._vocabulary, self._limits = batching, vocabulary, batching.budget.limits
        self._cache = KVCacheManager(batching.budget.size, self._limits.prefill_tokens)
        self._followers: dict[Entry, _Follower] = {}

    def outlook(self, entry: Entry) -> list[int]:
        fits = len(entry.sequence.tokens) + max(DRAFT_LENGTHS) < self._batching.context
        return [0] * max(DRAFT_LENGTHS) if fits and not entry.sequence.prompt.image_digest else []

    def propose(self, entries: list[Entry], length: int) -> list[list[int]]:
        for ended in [entry for entry in self._followers if entry.allocation is None]:
            self._cache.release(self._followers.pop(ended).allocation)
        drafts: dict[Entry, list[int]] = {}
        for entry in filter(self.outlook, entries[: self._limits.decode_rows]):
            if self._admit(entry, [*drafts, entry], length):
                self._catch_up(entry)
                drafts[entry] = entry.sequence.tokens[-1:]
        for _ in range(length if drafts else 0):
            for tokens, guess in zip(drafts.values(), self._step({e: t[-1:] for e, t in drafts.items()}), strict=True):
                tokens.append(guess)
        for entry, tokens in drafts.items():
            self._followers[entry].unconfirmed = tokens[:-1]
        return [drafts.get(entry, [])[1:] for entry in entries]

    def _admit(self, entry: Entry, together: list[Entry], length: int) -> bool:
        hashes = entry.hashes()
        if entry not in self._followers:
            self._followers[entry] = _Follower(self._cache.share_prefix(hashes, self._cache.longest_prefix(hashes)))
        growth = [(self._followers[each].allocation, len(each.sequence.tokens) + length) for each in together]
        if not (has_room := self._cache.has_room(growth)):
            self._cache.release(self._followers.pop(entry).allocation)
        return has_room

    def _catch_up(self, entry: Entry) -> None:
        """Keep the keys of the drafts that came true, and read the other tokens, but for the last."""
        follower, tokens = self._followers[entry], entry.sequence.tokens[:-1]
        allocation = follower.allocation
        came_true = takewhile(bool, map(operator.eq, follower.unconfirmed, tokens[allocation.computed :]))
        self._cache.commit(allocation, sum(came_true))
        allocation.scheduled = allocation.computed
        while chunk := tokens[allocation.computed : allocation.computed + self._limits.prefill_tokens]:
            self._step({entry: chunk})
            self._cache.commit(allocation, len(chunk))

    def _step(self, tokens: dict[Entry, list[int]]) -> list[int]:
        """Either model's table may have further rows, which are padding."""
        runner, count = self._batching.runner, len(next(iter(tokens.values())))
        rows = tuple(filter(None, (self._cache.extend(self._followers[entry].allocation, count) for entry in tokens)))
        assert len(rows) == len(tokens), "the draft model's KV cache had no room"
        metadata = AttentionMetadata(rows, count)
        known = [[min(token, self._batching.trial.vocabulary - 1) for token in row] for row in tokens.values()]
        logits = runner.forward(known, metadata, shape=self._batching.fast.shape_for(metadata))
        return logits[:, : self._vocabulary].argmax(1).tolist()

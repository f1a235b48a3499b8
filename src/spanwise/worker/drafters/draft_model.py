"""Drafts with a smaller model, which has a KV cache and graphs of its own, and always takes its likeliest token."""

import operator
from dataclasses import dataclass, field
from itertools import takewhile

import torch

from spanwise.engine.block_manager import Allocation, BlockManager
from spanwise.engine.sequence import Sequence
from spanwise.worker.batching import Batching
from spanwise.worker.cache.access import AttentionMetadata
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
        self._cache = BlockManager(batching.budget.size, self._limits.prefill_tokens)
        self._followers: dict[Sequence, _Follower] = {}

    def outlook(self, sequence: Sequence) -> list[int]:
        fits = len(sequence.tokens) + max(DRAFT_LENGTHS) < self._batching.context
        return [0] * max(DRAFT_LENGTHS) if fits and not sequence.has_media else []

    @torch.inference_mode()
    def propose(self, sequences: list[Sequence], length: int) -> list[list[int]]:
        for ended in [each for each in self._followers if each.is_done or each.allocation is None]:
            self._cache.release(self._followers.pop(ended).allocation)
        drafts: dict[Sequence, list[int]] = {}
        for sequence in filter(self.outlook, sequences[: self._batching.budget.passes.decode_rows]):
            if self._admit(sequence, [*drafts, sequence], length):
                self._catch_up(sequence)
                drafts[sequence] = sequence.tokens[-1:]
        for _ in range(length if drafts else 0):
            for tokens, guess in zip(drafts.values(), self._step({e: t[-1:] for e, t in drafts.items()}), strict=True):
                tokens.append(guess)
        for sequence, tokens in drafts.items():
            self._followers[sequence].unconfirmed = tokens[:-1]
        return [drafts.get(sequence, [])[1:] for sequence in sequences]

    def _admit(self, sequence: Sequence, together: list[Sequence], length: int) -> bool:
        hashes = sequence.hashes()
        if sequence not in self._followers:
            self._followers[sequence] = _Follower(self._cache.share_prefix(hashes, self._cache.longest_prefix(hashes)))
        growth = [(self._followers[each].allocation, len(each.tokens) + length) for each in together]
        if not (has_room := self._cache.has_room(growth)):
            self._cache.release(self._followers.pop(sequence).allocation)
        return has_room

    def _catch_up(self, sequence: Sequence) -> None:
        """Keep the keys of the drafts that came true, and read the other tokens, but for the last."""
        follower, tokens = self._followers[sequence], sequence.tokens[:-1]
        allocation = follower.allocation
        came_true = takewhile(bool, map(operator.eq, follower.unconfirmed, tokens[allocation.computed :]))
        self._cache.commit(allocation, sum(came_true))
        allocation.scheduled = allocation.computed
        while chunk := tokens[allocation.computed : allocation.computed + self._limits.prefill_tokens]:
            self._step({sequence: chunk})
            self._cache.commit(allocation, len(chunk))

    def _step(self, tokens: dict[Sequence, list[int]]) -> list[int]:
        """Either model's table may have further rows, which are padding."""
        runner, count = self._batching.runner, len(next(iter(tokens.values())))
        rows = tuple(
            filter(None, (self._cache.extend(self._followers[sequence].allocation, count) for sequence in tokens))
        )
        self._cache.end_step()
        assert len(rows) == len(tokens), "the draft model's KV cache had no room"
        metadata = AttentionMetadata(rows, count)
        known = [[min(token, self._batching.trial.vocabulary - 1) for token in row] for row in tokens.values()]
        logits = runner.forward(known, metadata, shape=self._batching.fast.shape_for(metadata))
        return logits[:, : self._vocabulary].argmax(1).tolist()

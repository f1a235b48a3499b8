"""Runs a step as rectangles, each in a forward pass of its own. It suits any code that takes a padded batch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spanwise.engine.batch import Row
from spanwise.worker.cache.access import AttentionMetadata

_CHEAP_PADDING = 8192  # keys. Gathering about this many takes as long as a pass of their own


@dataclass(frozen=True)
class PassLimits:
    """The largest forward pass that there is memory for. Keys are counted for all rows, padding included."""

    prefill_rows: int
    prefill_keys: int
    decode_rows: int
    decode_keys: int
    mixes: bool = True  # a pass has room for its largest prefill and its largest decode at once


@dataclass(frozen=True)
class Rectangle:
    """Rows with the same query length: a uniform batch. Their cached tokens are padded on the left."""

    rows: tuple[Row, ...]
    scores: bool = False  # prompt logprobs are wanted

    @property
    def metadata(self) -> AttentionMetadata:
        first, slots = self.rows[0], tuple(row.location for row in self.rows)
        return AttentionMetadata(slots, first.count, verifies=bool(first.drafts), scores=self.scores)

    @property
    def decodes(self) -> bool:
        return _decodes(self.rows[0])


def rectangles(rows: Sequence[Row], limits: PassLimits, gathers: bool) -> list[Rectangle]:
    """Those that decode come last. Very unequal rows are kept apart in prefill, and in decode if that `gathers`."""

    def kind(row: Row) -> tuple[bool, int, int, bool]:
        return _decodes(row), row.count, row.drafts, bool(row.location.start)

    alike = itertools.groupby(sorted(rows, key=lambda row: (kind(row), -row.stop)), kind)
    return [Rectangle(part) for _, group in alike for part in _split_by_memory(list(group), limits, gathers)]


def _split_by_memory(longest_first: list[Row], limits: PassLimits, gathers: bool) -> Iterator[tuple[Row, ...]]:
    decodes = _decodes(longest_first[0])
    most_rows = limits.decode_rows if decodes else limits.prefill_rows
    most_keys = limits.decode_keys if decodes else limits.prefill_keys
    part: list[Row] = []
    total = 0
    for row in longest_first:
        keys = (len(part) + 1) * (part or [row])[0].stop
        is_wasteful = (gathers or not decodes) and keys > 2 * (total + row.stop) + _CHEAP_PADDING
        if part and (len(part) == most_rows or keys > most_keys or is_wasteful):
            yield tuple(part)
            part, total = [], 0
        part.append(row)
        total += row.stop
    yield tuple(part)


def _decodes(row: Row) -> bool:
    return bool(row.location.start) and row.count == 1 + row.drafts

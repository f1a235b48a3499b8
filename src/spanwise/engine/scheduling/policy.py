"""Chooses a step's rectangle: its sequences, and the number of tokens that each of them reads."""

import math
from dataclasses import dataclass

from spanwise.engine.sequence import Entry

MAX_SEQUENCES = 64  # in one step
# Prefill tokens in one step: few while other sequences are decoding, more when none is.
PREFILL_CHUNK, IDLE_PREFILL_CHUNK = 256, 1024
_PREFILL_STEPS = 4  # between two decode steps, however short
_FEWEST_SCORED = 8  # tokens in a step
_CHEAP_PADDING = 8192  # keys. Gathering about this many takes as long as a step of their own


@dataclass(frozen=True)
class StepLimits:
    """The largest step that there is memory for. Keys are counted for all rows together, padding included."""

    prefill_tokens: int
    prefill_rows: int
    prefill_keys: int
    decode_rows: int
    decode_keys: int
    head_tokens: int  # in the one step that reads a head
    chunks: bool = True  # if not, a sequence that has begun reads only one token at a time


class StepPolicy:
    """Prefill goes first, since it fills the batch, but for only about a chunk between two decode steps."""

    def __init__(self, limits: StepLimits, depth: int) -> None:
        """`depth` steps may be in flight at once."""
        self._limits, self._depth = limits, depth
        self._prefilled = 0  # tokens since the last decode step

    def choose(self, running: list[Entry]) -> tuple[list[Entry], int]:
        """`running` is in the order of arrival."""
        limits, ready = self._limits, [entry for entry in running if entry.pending]
        decoding = [entry for entry in ready if entry.scheduled and (entry.pending == 1 or not limits.chunks)]
        prefilling = [entry for entry in ready if entry not in decoding]
        if prefilling and (self._prefilled < min(PREFILL_CHUNK, limits.prefill_tokens) or not decoding):
            chunk = PREFILL_CHUNK if decoding or self._depth > 1 else IDLE_PREFILL_CHUNK
            rows, count = _prefill(prefilling, limits, min(chunk, limits.prefill_tokens))
            self._prefilled += max(len(rows) * count, PREFILL_CHUNK // _PREFILL_STEPS)
            return rows, count
        self._prefilled = 0
        share = math.ceil(max(len(running) - len(prefilling), 1) / self._depth)  # for each stage of a pipeline
        decoding.sort(key=lambda entry: entry.last_step)
        return _with_neighbours(decoding, 1, min(share, limits.decode_rows), limits.decode_keys), 1


def _prefill(prefilling: list[Entry], limits: StepLimits, budget: int) -> tuple[list[Entry], int]:
    """The largest rectangle that has the oldest sequence."""
    oldest = prefilling[0]
    if oldest.at_head:
        head = oldest.sequence.head  # a chunk of the prompt may follow in the same step
        with_chunk = min(
            head + budget * limits.chunks, oldest.pending, oldest.sequence.prompt.length, limits.head_tokens
        )
        return [oldest], max(head, with_chunk)
    kind = bool(oldest.scheduled), oldest.is_scored
    alike = [entry for entry in prefilling if (bool(entry.scheduled), entry.is_scored) == kind and not entry.at_head]
    if oldest.is_scored:  # there is room for the logits of a decode step
        budget = min(budget, max(limits.decode_rows, _FEWEST_SCORED))

    def rectangle(count: int) -> tuple[list[Entry], int]:
        long_enough = [entry for entry in alike if entry.pending >= count]
        return _with_neighbours(
            long_enough, count, min(budget // count, limits.prefill_rows), limits.prefill_keys
        ), count

    counts = sorted({min(entry.pending, oldest.pending, budget) for entry in alike}, reverse=True)
    return max(map(rectangle, counts), key=lambda shape: len(shape[0]) * shape[1])


def _with_neighbours(entries: list[Entry], count: int, max_rows: int, max_keys: int) -> list[Entry]:
    """The first entry, and as many others as fit without much padding, in their order."""
    if not entries or entries[0].is_suspect:
        return entries[:1]
    rows, longest, total = entries[:1], entries[0].scheduled + count, entries[0].scheduled + count
    magnitude = entries[0].scheduled.bit_length()
    for entry in sorted(entries[1:], key=lambda entry: abs(entry.scheduled.bit_length() - magnitude)):
        length = entry.scheduled + count
        keys = (len(rows) + 1) * max(longest, length)
        if (
            len(rows) < max_rows
            and keys <= min(max_keys, 2 * (total + length) + _CHEAP_PADDING)
            and not entry.is_suspect
        ):
            rows.append(entry)
            longest, total = max(longest, length), total + length
    return rows

"""Chooses the lengths at which a prompt's snapshots are kept, and how long each stays in the prefix cache.

Full attention can go on from any cached prefix. A recurrent layer needs its state at just that length, and a layer with
a sliding window the pages of that window. Those are a snapshot. It can be as large as thousands of tokens' pages, so a
prompt gets few: where a later one is likely to part from it.

A snapshot's worth is the number of tokens that it would save, or several times that if it is likely to be used. It
outranks new ones until as many other tokens have been prefilled. So short requests don't evict a long conversation's,
and an abandoned one's don't stay for ever.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from spanwise.engine.batch import PAGE_SIZE
from spanwise.engine.block_manager import BlockManager
from spanwise.engine.page_pool import LOWEST, Priority
from spanwise.engine.sequence import Sequence

LEAST_SAVING = 256  # tokens. A snapshot that would save fewer isn't worth a step of its own
MARGINS = 128, 512  # tokens before the end of a long message, which may be a question, or a line that changes
_LIKELY = 4  # the factor on the worth of one that is likely to be used
_REMEMBERED = 1024


class Snapshots:
    def __init__(self, blocks: BlockManager, interval: int) -> None:
        """`interval` is the distance in tokens at which they take about as much memory as the pages between them."""
        self._blocks, self._interval = blocks, interval
        self._taken: OrderedDict[bytes, int] = OrderedDict()  # by hash, the lengths of those that may be thinned out

    def plan(self, sequence: Sequence, known: int) -> None:
        """For a sequence that goes on from `known` tokens: choose its new snapshots, and renew or drop earlier ones."""
        sequence.snapshots.clear()
        if not self._blocks.needs_snapshots:
            return
        hashes, blocks = sequence.hashes(), self._blocks
        earlier = {at for prefix, at in self._taken.items() if at < known and hashes[at - 1] == prefix}
        worths = self._worths(sequence, known, earlier)
        for length in earlier - worths.keys():
            del self._taken[hashes[length - 1]]
            blocks.keep_snapshot(hashes, length, LOWEST)
        for length, worth in worths.items():
            if length > known:
                sequence.snapshots[length] = self._priority(worth)
            else:
                blocks.keep_snapshot(hashes, length, self._priority(worth))
        if (branch := blocks.full_attention_hit(hashes)) >= known + PAGE_SIZE:
            self.add_branch(sequence, branch)  # where two prompts have parted, a third is likely to

    def add_branch(self, sequence: Sequence, length: int) -> None:
        """Plan one for a prefix that another sequence shares. This one's later snapshots won't make it needless."""
        length = sequence.before_span(length)
        is_ahead = length > sequence.computed and (length >= sequence.scheduled or not self._blocks.states)
        if self._blocks.needs_snapshots and is_ahead:
            sequence.snapshots[length] = self._priority(_LIKELY * length)
            sequence.branches.add(length)

    def take_due(self, sequence: Sequence) -> None:
        """After a step, take the planned ones that it has reached."""
        for length in [each for each in sequence.snapshots if each <= sequence.computed]:
            self._take(sequence, length, sequence.snapshots.pop(length))

    def take_last(self, sequence: Sequence) -> None:
        """For a sequence that has ended or is preempted.

        One after an answer saves only the answer, and nothing if the next prompt leaves its reasoning out.
        """
        if self._blocks.needs_snapshots and (length := sequence.computed):
            saving = length - sequence.turn_end if sequence.is_done and length > sequence.turn_end else length
            self._take(sequence, length, self._priority(_LIKELY * saving))

    def _take(self, sequence: Sequence, length: int, priority: Priority) -> None:
        assert sequence.allocation
        hashes = sequence.allocation.hashes
        self._blocks.cache_state(sequence.allocation)
        self._blocks.keep_snapshot(hashes, length, priority)
        self._taken.pop(hashes[length - 1], None)
        if length not in sequence.branches:
            self._taken[hashes[length - 1]] = length
        if len(self._taken) > _REMEMBERED:
            self._taken.popitem(last=False)

    def _priority(self, worth: int) -> Priority:
        return Priority(self._blocks.prefilled + worth, swaps_out=2 * worth >= self._interval)

    def _worths(self, sequence: Sequence, known: int, earlier: set[int]) -> dict[int, int]:
        """By length, for the snapshots to have. `earlier` are those that were taken, of which some may be left out."""

        def placed(length: int) -> int:
            return sequence.before_span(length - length % PAGE_SIZE)

        end = sequence.prompt_length
        likely = {placed(length): worth for length, worth in _likely_branches(sequence.boundaries, end)}
        likely |= {length: length for length in (known, sequence.before_span(sequence.turn_end))}
        required = {*likely, *map(placed, _intervals(end, self._interval))}
        optional = {length for length in map(placed, sequence.boundaries) if length > known} | earlier
        hashes, has_snapshot = sequence.hashes(), self._blocks.has_snapshot
        possible = (at for at in required | optional if at > known or (at and has_snapshot(hashes, at)))
        lengths = itertools.pairwise(_thinned([0, *sorted(possible)], required, end, self._interval))
        return {length: max(length - before, _LIKELY * likely.get(length, 0)) for before, length in lengths}


def _likely_branches(boundaries: list[int], end: int) -> Iterator[tuple[int, int]]:
    """Lengths with their worth: near the end of the system prompt, and of each message that is much of the prompt."""
    is_first = True
    for start, stop in itertools.pairwise([0, *boundaries, end]):
        if stop - start >= (LEAST_SAVING if is_first else max(LEAST_SAVING, end // 8)):
            worth = end if is_first else stop - start
            yield from ((stop - each, worth // 2) for each in MARGINS if stop - each - start >= LEAST_SAVING)
            if is_first and end - stop > MARGINS[0] // 4:  # otherwise the turn ends there
                yield stop, worth
            is_first = False


def _intervals(end: int, least: int) -> Iterator[int]:
    """At most a quarter further each time, so that a prompt which parts anywhere reuses 80% of what it shares."""
    length = least
    while length < end:
        yield length
        length += max(least, 1 << length.bit_length() >> 3)


def _thinned(lengths: list[int], required: set[int], end: int, least: int) -> list[int]:
    """Leave out those whose neighbours are close: within `least`, or twice what an edit there has to prefill anyway."""
    kept = [end]
    for before, length in reversed([*itertools.pairwise(lengths)]):
        if length in required or kept[-1] - before > max(least, 2 * (end - kept[-1])):
            kept.append(length)
    return [0, *reversed(kept[1:])]

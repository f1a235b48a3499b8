"""Decides which sequences run: first come, first served, and as many at once as the KV cache has room for."""

import itertools
from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from spanwise.engine.block_manager import Allocation, KVCacheManager
from spanwise.engine.sequence import Entry
from spanwise.engine.batch import PAGE_SIZE, AttentionMetadata, CacheSize
from spanwise.engine.scheduling.policy import MAX_SEQUENCES, StepLimits, StepPolicy
from spanwise.frontend.output_processor import Sequence

DECODE_RESERVE = 128  # tokens of each answer that there must be room for before another sequence is admitted
_REMEMBERED_HEADS = 4096
_by_arrival = attrgetter("arrival")

Drafts = Callable[[list[Entry]], list[list[int]]]  # guesses at what follows each sequence, all of one length


@dataclass(frozen=True)
class Row:
    entry: Entry
    allocation: Allocation
    stop: int  # the sequence's length in the cache after the step
    tokens: list[int]  # that the step reads

    @property
    def sequence(self) -> Sequence:
        return self.entry.sequence

    @property
    def is_current(self) -> bool:
        """False if the sequence was preempted or has ended while the step was in flight."""
        return self.entry.allocation is self.allocation and not self.sequence.done


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...]
    metadata: AttentionMetadata


class Scheduler:
    def __init__(self, size: CacheSize, limits: StepLimits, depth: int, batches: Callable[[Sequence], bool]) -> None:
        """`depth` steps may be in flight at once. A sequence for which `batches` is false gets the model to itself."""
        self._size, self._limits, self._depth, self._batches = size, limits, depth, batches
        self._arrivals: deque[Sequence] = deque()  # another thread adds to it
        self._clock = itertools.count(1)
        self._policy = StepPolicy(limits, depth)
        self._head_shifts: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()  # by a head's hash
        self.waiting: list[Entry] = []  # both are in the order of arrival
        self.running: list[Entry] = []
        self.empty_cache()

    @property
    def busy(self) -> bool:
        return bool(self._arrivals or self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        self._arrivals.append(sequence)

    def empty_cache(self) -> None:
        assert not self.running
        self.cache = KVCacheManager(self._size, self._limits.prefill_tokens * self._depth)

    def schedule(self, drafts_for: Drafts | None = None) -> Batch | Sequence | None:
        """The next step, or a sequence that is to be generated alone, or None if all have to wait for a step."""
        self._take_stock()
        if self.waiting and not self.running and not self._batches(self.waiting[0].sequence):
            self.waiting[0].sequence.start()
            return self.waiting.pop(0).sequence
        self._admit()
        entries, count = self._policy.choose(self.running)
        drafts = self._drafts(entries, drafts_for) if drafts_for and count == 1 else {}
        count += len(next(iter(drafts.values()), ()))
        rows, placed, step = [], [], next(self._clock)
        for entry in sorted(entries, key=_by_arrival):
            while (allocation := entry.allocation) is not None:
                if metadata := self.cache.extend(allocation, count, entry.sequence.head if entry.at_head else 0):
                    entry.last_step = step
                    tokens = entry.sequence.tokens[metadata.start : allocation.scheduled] + drafts.get(entry, [])
                    rows.append(Row(entry, allocation, allocation.scheduled, tokens))
                    placed.append(metadata)
                    break
                assert self.running != [entry], "the KV cache has no room for one sequence"
                self._preempt(self.running[-1])
        scores = count > 1 and any(row.entry.is_scored for row in rows)
        return (
            Batch(tuple(rows), AttentionMetadata(tuple(placed), count, verifies=bool(drafts), scores=scores))
            if rows
            else None
        )

    def update(self, batch: Batch) -> None:
        """Take note of a step that has run, and whose sequences have been given their tokens."""
        for row in batch.rows:
            entry, sequence = row.entry, row.sequence
            if entry.allocation is not row.allocation or sequence.failed:
                continue
            hashes = entry.hashes()
            count = batch.metadata.count
            if batch.metadata.verifies:  # the keys of drafts that were not accepted will be written over
                row.allocation.scheduled = len(sequence.tokens) - 1
                count = row.allocation.scheduled - row.allocation.computed
            self.cache.commit(row.allocation, count)
            if row.stop in entry.snapshots or sequence.done:
                self.cache.snapshot(row.allocation)
            if sequence.head and not batch.metadata.past:
                self._head_shifts[hashes[sequence.head - 1]] = sequence.position_shift
                if len(self._head_shifts) > _REMEMBERED_HEADS:
                    self._head_shifts.popitem(last=False)
            if sequence.done:
                self._release(entry)

    def abort(self, rows: Iterable[Row], suspect: bool) -> None:
        """Take back a step that raised, or that was in flight behind one. Its sequences go on from the prefix cache.

        Suspects repeat the step one by one, which shows whose error it was.
        """
        for row in rows:
            if suspect:
                row.entry.suspect_until = row.stop
            if row.entry.allocation is row.allocation:
                self._preempt(row.entry)

    def _drafts(self, entries: list[Entry], drafts_for: Drafts) -> dict[Entry, list[int]]:
        """Only for a step in which every sequence reads its last token, and only if that preempts none."""
        if not entries or any(
            each.is_suspect or not 0 < each.computed == len(each.sequence.tokens) - 1 for each in entries
        ):
            return {}
        drafts = dict(zip(entries, drafts_for(entries), strict=True))
        growth = [(each.allocation, each.computed + 1 + len(drafts[each])) for each in entries if each.allocation]
        return drafts if drafts[entries[0]] and self.cache.has_room(growth) else {}

    def _take_stock(self) -> None:
        for entry in [each for each in self.running if each.sequence.done or not self._batches(each.sequence)]:
            self._preempt(entry)
        while self._arrivals:
            self.waiting.append(Entry(self._arrivals.popleft(), next(self._clock)))
        self.waiting = [entry for entry in self.waiting if not entry.sequence.done]

    def _preempt(self, entry: Entry) -> None:
        self._release(entry)
        insort(self.waiting, entry, key=_by_arrival)

    def _release(self, entry: Entry) -> None:
        assert entry.allocation
        self.cache.release(entry.allocation)
        entry.allocation = None
        self.running.remove(entry)

    def _admit(self) -> None:
        for entry in self.waiting[: MAX_SEQUENCES * self._depth - len(self.running)]:
            sequence = entry.sequence
            if not self._batches(sequence):
                return
            known = self._cached_length(entry)
            if not entry.is_scored and self._waits_for_prefix(entry, known):
                continue
            allocation = self.cache.share_prefix(entry.hashes(), known)
            growth = [(each.allocation, _reserved_length(each)) for each in self.running if each.allocation]
            if growth and not self.cache.has_room([*growth, (allocation, _reserved_length(entry))]):
                self.cache.release(allocation)
                return
            entry.allocation = allocation
            self.waiting.remove(entry)
            insort(self.running, entry, key=_by_arrival)
            self._start(entry, known)

    def _start(self, entry: Entry, known: int) -> None:
        sequence = entry.sequence
        if known and sequence.head:
            sequence.position_shift = self._head_shifts[entry.hashes()[sequence.head - 1]]
        self._plan_snapshot(entry, sequence.prompt.turn_end)
        if (branch := self.cache.attended_prefix(entry.hashes())) >= known + PAGE_SIZE:
            self._plan_snapshot(entry, branch)  # where two prompts have parted, a third is likely to
        if not entry.last_step:
            sequence.cached_tokens = known
            sequence.start()

    def _plan_snapshot(self, entry: Entry, length: int) -> None:
        if self.cache.states and length > entry.scheduled and length >= entry.sequence.head:
            entry.snapshots.add(length)

    def _cached_length(self, entry: Entry) -> int:
        hashes, head = entry.hashes(), entry.sequence.head
        known = self.cache.longest_prefix(hashes[: entry.sequence.next_to_score])  # the cache has no logits
        return 0 if head and (known < head or hashes[head - 1] not in self._head_shifts) else known

    def _waits_for_prefix(self, entry: Entry, known: int) -> bool:
        """Whether a running sequence is about to compute a prefix of this one that is worth waiting for."""
        head = entry.sequence.head
        worthwhile = entry.awaited or (head if head and not known else known + PAGE_SIZE)
        for other in self.running:
            if other.computed < other.sequence.prompt.length:
                shared = entry.shared_length(other)
                if shared >= worthwhile and shared > other.computed:
                    entry.awaited = shared
                    self._plan_snapshot(other, shared)
                    return True
        return False


def _reserved_length(entry: Entry) -> int:
    """A sequence's last token is never read, so it takes no room."""
    sequence = entry.sequence
    return len(sequence.tokens) + min(max(sequence.max_new_tokens - sequence.num_generated, 1), DECODE_RESERVE) - 1

"""Decides which sequences run, and how many tokens each gets in a step. It knows nothing of the model.

Sequences are admitted in the order of their arrival, as long as the KV cache has room for them. Every step has each one
that decodes, and a budget of prefill tokens for the others.
"""

import itertools
import math
from bisect import insort
from collections import OrderedDict, deque
from operator import attrgetter
from typing import Protocol

from spanwise.engine.batch import PAGE_SIZE, Batch, CacheLocation, CacheSize, Output, Row, Shift, StepLimits
from spanwise.engine.block_manager import Allocation, BlockManager, HostCache
from spanwise.engine.events import Failed
from spanwise.engine.sequence import Sequence
from spanwise.engine.snapshots import Snapshots

# Prefill tokens in one step: few while other sequences are decoding, more when none is.
PREFILL_CHUNK, IDLE_PREFILL_CHUNK = 256, 1024
DECODE_RESERVE = 128  # tokens of each answer that there must be room for before another sequence is admitted
_REMEMBERED_SHIFTS = 4096
_ADMISSION_PAUSE = 32  # steps after a sequence has found no room, unless another one leaves sooner
_DRAFT_PATIENCE = 4  # steps without drafts before it runs ahead again, which costs the next drafts two steps
_by_arrival = attrgetter("arrival")


class Speculator(Protocol):
    def depth(self, sequences: list[Sequence], most: int) -> int:
        """How many draft tokens a step of these sequences should verify. Their last tokens may not be known yet."""


class Scheduler:
    def __init__(
        self, size: CacheSize, limits: StepLimits, speculator: Speculator | None = None, host: HostCache | None = None
    ) -> None:
        self.limits, self._size, self._speculator, self._host = limits, size, speculator, host
        self._speculates_for = 0  # steps
        self._has_cache = size != CacheSize()  # a model that only pools has none
        self._arrivals: deque[Sequence] = deque()  # other threads add to it
        self._sequences: dict[int, Sequence] = {}  # by id, until they have ended
        self._steps, self._arrival_order = itertools.count(1), itertools.count(1)
        self._next_admission = 0  # the number of a step
        self._shifts: OrderedDict[bytes, Shift] = OrderedDict()  # that first steps have found, by their span's hash
        self._in_generate: Sequence | None = None  # it can't be batched, and has the model to itself
        self.waiting: list[Sequence] = []  # both are in the order of arrival
        self.running: list[Sequence] = []
        self.empty_cache()

    @property
    def busy(self) -> bool:
        return bool(self._arrivals or self._sequences)

    @property
    def steps_in_flight(self) -> int:
        """How many there may be. Drafts follow a sequence's last token, so it doesn't run ahead while they pay."""
        return self.limits.stages + (self.limits.runs_ahead and not self._speculates_for)

    def add(self, sequence: Sequence) -> None:
        """Any thread may call this."""
        self._hashes(sequence)
        self._arrivals.append(sequence)

    def empty_cache(self) -> None:
        """Forget every cached prefix, on the host too."""
        assert not self.running
        self.blocks = BlockManager(self._size, self.limits.prefill_tokens * self.limits.stages, self._host)
        interval = max(self.limits.snapshot_interval, self.limits.prefill_tokens * bool(self.limits.streams_from))
        self._snapshots = Snapshots(self.blocks, interval)  # each ends a chunk

    def schedule(self) -> Batch:
        """The next step. It has no rows if every sequence has to wait for one that is in flight."""
        ended, step = self._add_and_drop_sequences(), next(self._steps)
        self._admit(step)
        if self._in_generate:
            self._in_generate.rows_in_flight += 1
            row = Row(self._in_generate.id, CacheLocation(0, {}), [])
            return Batch((row,), uses_generate=True, ended=ended, swaps=self.blocks.end_step())
        counts = self._token_counts()
        drafts = self._drafts(counts)
        rows = [self._row(each, counts[each], drafts.get(each, 0), step) for each in sorted(counts, key=_by_arrival)]
        swaps = self.blocks.end_step(prefills=any(count > 1 for count in counts.values()))
        return Batch(tuple(filter(None, rows)), ended=ended, swaps=swaps)

    def update(self, batch: Batch, outputs: list[Output]) -> list[Output]:
        """Take a step's outputs, and pass them on. A row that the worker has found needless has none."""
        by_id = {output.id: output for output in outputs}
        for row in batch.rows:
            if sequence := self._sequences.get(row.id):
                sequence.rows_in_flight -= 1
                if row.id in by_id:
                    self._update(sequence, row, by_id[row.id])
        return outputs

    def _update(self, sequence: Sequence, row: Row, output: Output) -> None:
        sequence.tokens += (sample.token for sample in output.samples)
        if sequence.next_to_score:
            scored = sequence.next_to_score + len(output.scores)
            sequence.next_to_score = scored if scored < sequence.prompt_length else None
        sequence.is_done |= output.ending is not None
        sequence.uses_generate |= output.retry == "generate"
        if output.retry == "isolated":
            sequence.isolated_until = row.stop
        if (allocation := sequence.allocation) is None:  # it runs alone, or has been preempted meanwhile
            return
        if output.retry or isinstance(output.ending, Failed):
            self._preempt(sequence, is_sound=False)  # if it hasn't ended, it goes on from the prefix cache
            return
        hashes, stop = self._hashes(sequence), row.stop - row.drafts + max(len(output.samples) - 1, 0)
        self.blocks.commit(allocation, stop - allocation.computed)
        if row.drafts or output.ending:  # the keys of rejected drafts are written over, and a step ahead is dropped
            self.blocks.rewind(allocation, stop)
        self._snapshots.take_due(sequence)
        if row.is_atomic and sequence.finds_shift:
            sequence.position_shift = self._shifts[hashes[0]] = output.position_shift
            if len(self._shifts) > _REMEMBERED_SHIFTS:
                self._shifts.popitem(last=False)

    def _token_counts(self) -> dict[Sequence, int]:
        """How many tokens each sequence gets in this step."""
        ready = {sequence: count for sequence in self.running if (count := self._schedulable(sequence))}
        scored = self.limits.scored_tokens
        for sequence in [each for each in ready if each.next_to_score]:
            ready[sequence] = min(ready[sequence], scored)
            scored -= ready[sequence]
        ready = {sequence: count for sequence, count in ready.items() if count}
        decoding = [each for each, count in ready.items() if each.scheduled and (count == 1 or not self.limits.chunks)]
        prefilling = {each: count for each, count in ready.items() if each not in decoding}
        share = math.ceil((len(self.running) - len(prefilling)) / self.limits.stages)  # of each stage of a pipeline
        decoding = sorted(decoding, key=attrgetter("last_step"))[:share]
        budget = min(self._chunk(bool(decoding)), self.limits.prefill_tokens)
        return dict.fromkeys(decoding, 1) | self._share_prefill(prefilling, budget)

    def _chunk(self, has_decodes: bool) -> int:
        """The prefill tokens that a step should have. A copy of streamed experts takes as long for few as for many."""
        limits = self.limits
        if not self._has_cache or (limits.streams_from and not has_decodes):
            return limits.prefill_tokens
        is_cheap_to_stream = 0 < limits.streams_from <= 2 * PREFILL_CHUNK
        return PREFILL_CHUNK if (has_decodes or limits.stages > 1) and not is_cheap_to_stream else IDLE_PREFILL_CHUNK

    def _schedulable(self, sequence: Sequence) -> int:
        limits, length = self.limits, len(sequence.tokens)
        if sequence.finds_shift and sequence.scheduled and not sequence.computed:
            return 0  # its positions are known after its first step
        if limits.runs_ahead and sequence.scheduled == length < limits.context - 1 and sequence.tokens_to_come > 1:
            length += 1  # the token that is still being sampled
        in_flight = sequence.scheduled - sequence.computed
        room = limits.prefill_tokens * limits.stages - in_flight  # for a window's pages
        if (span := sequence.next_span) and not span.start:
            room = length
        elif span and span.length > room:
            room = 0 if in_flight else span.length
        return max(min(sequence.schedulable(length, bool(self.blocks.states)), room), 0)

    def _share_prefill(self, prefilling: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
        """The prompts with the least left go first, but half of the budget is kept for the oldest."""
        counts: dict[Sequence, int] = {}
        oldest = next(iter(prefilling), None)
        kept = min(prefilling[oldest], -(-budget // 2)) if oldest else 0
        for sequence in sorted(prefilling, key=lambda each: len(each.tokens) - each.scheduled):
            kept *= sequence is not oldest
            count = min(prefilling[sequence], max(budget - kept, 1) if sequence is oldest else budget - kept)
            if count <= 0:
                continue
            if span := sequence.next_span:  # a chunk of the prompt may follow it in the same step
                most = min(prefilling[sequence], sequence.prompt_length - span.start, self.limits.atomic_tokens)
                count = max(span.length, min(span.length + count * self.limits.chunks, most))
            counts[sequence] = count
            budget = max(budget - count, kept)
        return counts

    def _drafts(self, counts: dict[Sequence, int]) -> dict[Sequence, int]:
        """How many draft tokens the sequences that decode get: none if that would preempt one."""
        self._speculates_for = max(self._speculates_for - 1, 0)
        sampled = [each for each, count in counts.items() if each.scheduled + count >= len(each.tokens)]
        if not (self._speculator and sampled):
            return {}
        running = [each.allocation for each in self.running if each.allocation]
        most = self.blocks.room_for_drafts(running, waiting=bool(self.waiting)) // len(sampled)
        if not (depth := self._speculator.depth(sampled, most)):
            return {}
        drafts = dict.fromkeys(filter(_takes_drafts, sampled), depth)
        lengths = {each: each.scheduled + count + drafts.get(each, 0) for each, count in counts.items()}
        if not self.blocks.has_room((each.allocation, length) for each, length in lengths.items() if each.allocation):
            return {}
        self._speculates_for = _DRAFT_PATIENCE
        is_ahead = self.limits.runs_ahead and any(each.rows_in_flight for each in self.running)
        return {} if is_ahead else drafts

    def _row(self, sequence: Sequence, count: int, drafts: int, step: int) -> Row | None:
        """Give a sequence its pages, preempting the newest until there are enough. None if it was preempted itself."""
        span, is_isolated = sequence.next_span, sequence.is_isolated
        atomic = span.length if span and not span.start else 0
        while allocation := sequence.allocation:
            if location := self.blocks.extend(allocation, count + drafts, atomic, drafts):
                sequence.last_step = step
                sequence.rows_in_flight += 1
                tokens = sequence.tokens[location.start : location.start + count]
                tokens += tokens[-1:] * drafts  # padding, until the worker has drafted
                flags = drafts, sequence.attempt, span is not None, is_isolated
                return Row(sequence.id, location, tokens, *flags, sequence.position_shift, padding=drafts)
            assert self.running != [sequence], "the KV cache has no room for one sequence"
            self._preempt(self.running[-1])
        return None

    def _add_and_drop_sequences(self) -> tuple[int, ...]:
        """Queue the arrivals, and drop the sequences that have ended. Returns their ids."""
        while self._arrivals:
            sequence = self._arrivals.popleft()
            sequence.arrival, self._sequences[sequence.id] = next(self._arrival_order), sequence
            self.waiting.append(sequence)
        for sequence in [each for each in self.running if each.is_done or not self._is_batchable(each)]:
            if sequence.allocation and sequence.computed == sequence.scheduled:
                self._preempt(sequence)
        ended = tuple(id for id, sequence in self._sequences.items() if sequence.is_done and not sequence.allocation)
        for id in ended:
            del self._sequences[id]
        if ended:
            self.waiting = [sequence for sequence in self.waiting if sequence.id in self._sequences]
            self._in_generate = None if self._in_generate and self._in_generate.id in ended else self._in_generate
            self._next_admission = 0
        return ended

    def _is_batchable(self, sequence: Sequence) -> bool:
        return not sequence.uses_generate and len(sequence.tokens) < self.limits.context

    def _preempt(self, sequence: Sequence, is_sound: bool = True) -> None:
        """Free its pages, and put it back in the queue. One that has ended is dropped from there."""
        assert sequence.allocation
        if is_sound:  # a step that fails may have written anything to its state
            self._snapshots.take_last(sequence)
        self.blocks.release(sequence.allocation)
        sequence.allocation, self._next_admission = None, 0
        sequence.attempt += 1
        self.running.remove(sequence)
        insort(self.waiting, sequence, key=_by_arrival)

    def _admit(self, step: int) -> None:
        if self._in_generate or step < self._next_admission:
            return
        for sequence in self.waiting[: self.limits.sequences * self.limits.stages - len(self.running)]:
            if sequence.rows_in_flight:  # from before its preemption. They may yet add to its tokens
                return
            if not self._is_batchable(sequence):
                if not self.running:
                    self._in_generate = sequence
                    self._start(sequence, cached_tokens=0)
                    self.blocks.evict_all()  # since it gets their memory
                return
            if not self._has_cache:
                self._run(sequence, self.blocks.share_prefix([], 0))
                continue
            if self._prefix_is_pending(sequence):
                continue
            known = self._cached_length(sequence)
            if not sequence.next_to_score and self._defer_for_shared_prefix(sequence, known):
                continue
            allocation = self.blocks.share_prefix(sequence.hashes(), known)
            growth = [(each.allocation, _reserved_length(each)) for each in self.running if each.allocation]
            if growth and not self.blocks.has_room([*growth, (allocation, _reserved_length(sequence))]):
                self.blocks.release(allocation)
                self._next_admission = step + _ADMISSION_PAUSE
                return
            self.blocks.admit(allocation)
            self._run(sequence, allocation)
            self._snapshots.plan(sequence, known)
            if known and sequence.finds_shift:
                sequence.position_shift = self._shifts[sequence.hashes()[0]]

    def _run(self, sequence: Sequence, allocation: Allocation) -> None:
        sequence.allocation = allocation
        insort(self.running, sequence, key=_by_arrival)
        self._start(sequence, allocation.computed)

    def _start(self, sequence: Sequence, cached_tokens: int) -> None:
        self.waiting.remove(sequence)
        sequence.awaits = None
        if not sequence.attempt:
            sequence.on_start(cached_tokens)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.hashes() if self._has_cache else []

    def _cached_length(self, sequence: Sequence) -> int:
        hashes = sequence.hashes()[: sequence.next_to_score]  # the cache has no logits
        if sequence.finds_shift and hashes[0] not in self._shifts:
            return 0
        return self.blocks.longest_prefix(hashes, lambda length: sequence.before_span(length) == length)

    def _prefix_is_pending(self, sequence: Sequence) -> bool:
        """This looks nothing up, so a sequence that waits adds next to nothing to the cost of a step."""
        other, length = sequence.awaits or (None, 0)
        return bool(other and other.allocation and other.computed < length)

    def _defer_for_shared_prefix(self, sequence: Sequence, known: int) -> bool:
        """Make the sequence wait, if a running one is about to compute enough of its prefix. Returns whether so."""
        worthwhile = next((span.stop for span in sequence.spans if span.start == known), known + PAGE_SIZE)
        worthwhile = sequence.awaits[1] if sequence.awaits else worthwhile
        for other in self.running:
            if other.computed < other.prompt_length:
                shared = sequence.before_span(sequence.shared_length(other))
                if shared >= worthwhile and shared > other.computed:
                    sequence.awaits = other, shared
                    self._snapshots.add_branch(other, shared)
                    return True
        return False


def _takes_drafts(sequence: Sequence) -> bool:
    """Whether its next row is a plain decode, with all its tokens known and no snapshot due."""
    is_decoding = 0 < sequence.computed == sequence.scheduled == len(sequence.tokens) - 1
    return is_decoding and not (sequence.is_isolated or sequence.next_span or sequence.snapshots)


def _reserved_length(sequence: Sequence) -> int:
    """A sequence's last token is never read, so it takes no room."""
    return len(sequence.tokens) + min(max(sequence.tokens_to_come, 1), DECODE_RESERVE) - 1

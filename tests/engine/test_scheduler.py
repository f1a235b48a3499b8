"""The scheduler and the step, with no model: the KV cache holds a hash of each token's prefix in place of its keys."""

import itertools
import random
import subprocess
import sys
from collections import Counter, defaultdict
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial

import pytest

from spanwise.engine import scheduler as scheduling
from spanwise.engine import snapshots
from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheSize, Output, Sample, StepLimits, pages_for
from spanwise.engine.block_manager import BlockManager, HostCache, window_pages
from spanwise.engine.core import EngineCore
from spanwise.engine.events import Failed
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence, Span

CONTEXT, WINDOW, CHUNK, SCORED = 112, 20, 24, 8
LIMITS = StepLimits(CONTEXT, CHUNK, CONTEXT, SCORED)
LONG_LIMITS = StepLimits(32768, 1024, 32768, SCORED)


def token_after(tokens):
    return 1 + hash(tuple(tokens[-3:])) % 2


def continued(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(token_after(tokens))
    return tokens


@dataclass
class Request:
    """The worker's record, with its own tokens."""

    sequence: Sequence
    tokens: list
    length: int  # at which the answer ends
    next_to_score: int | None
    is_done: bool = False
    void_attempt: int | None = None
    garbled_attempt: int | None = None  # whatever it writes after a failure is wrong

    def needs(self, row):
        return not self.is_done and row.attempt != self.void_attempt

    def keys(self, row):
        """For each token up to the row's last, all that its keys and the state after it depend on."""
        tokens = self.tokens[: row.location.start] + row.tokens
        for span in (each for each in self.sequence.spans if each.start < len(tokens)):
            tokens[span.start] = span.key, *self.tokens[span.start : span.stop]
        return list(itertools.accumulate(tokens, lambda *pair: hash(pair), initial=hash(self.sequence.cache_key)))[1:]


class Rig:
    """An executor that runs a step's rows one by one in any order, and checks everything that each reads."""

    def __init__(self, size, limits=LIMITS, speculator=None, seed=0, failures=0, host=None):
        self.size, self.limits, self.chance, self.failures = size, limits, random.Random(seed), failures
        self.scheduler = Scheduler(size, limits, speculator, host)
        self.core = EngineCore(self.scheduler, self)
        self.requests, self.ids, self.running = {}, itertools.count(), None
        self.pages, self.states = defaultdict(lambda: [None] * PAGE_SIZE), {}
        self.host, self.host_size, self.swaps = {}, (host or HostCache()).size, Counter()
        self.steps, self.starts, self.cached, self.endings = [], Counter(), {}, {}

    @property
    def tokens_read(self):
        return sum(map(sum, self.steps))

    @property
    def longest_span(self):
        """Of those after a sequence's start, as far as a window's pages hold it."""
        pages = self.size.pages.get(WINDOW, CONTEXT)
        return max(length for length in range(45) if window_pages(WINDOW, length) <= pages)

    def add(self, tokens, steps=3, spans=(), salt=b"", ends_after=None, **fields):
        """Pictures from the very start are taken for ones whose first step finds the positions after them."""
        has_media = any(span.key for span in spans)
        finds_shift = has_media and not spans[0].start and len(spans) == 1
        sequence = Sequence(next(self.ids), list(tokens), steps, salt, has_media, spans, finds_shift, **fields)
        length = len(tokens) + min(ends_after or steps, steps)
        self.requests[sequence.id] = Request(sequence, list(tokens), length, sequence.next_to_score)
        sequence.on_start = partial(self._note_start, sequence)
        self.scheduler.add(sequence)
        return sequence

    def finish(self):
        for _ in range(5000):
            if not self.core.busy:
                return
            self.core.step()
        raise AssertionError("the engine stays busy")

    def answer(self, *args, **kwargs):
        sequence = self.add(*args, **kwargs)
        self.finish()
        return sequence

    def execute(self, batch):
        if self.running:
            self.running()
        for number in batch.ended:
            self.requests.pop(number).is_done = True
        for swap in batch.swaps:
            self._swap(swap)
        rows = [(row, self.requests[row.id]) for row in batch.rows]
        if batch.uses_generate:
            assert not self.scheduler.running
            return partial(self._step_generate, *rows[0])
        rows = [
            (replace(row, tokens=self._tokens_of(row, request)), request) for row, request in rows if request.needs(row)
        ]
        self._check_size(rows)
        self.steps += [[row.count for row, _ in rows]] if rows else []
        self.chance.shuffle(rows)
        ran = [(row, request, self._run(row, request)) for row, request in rows]
        outputs = cache(lambda: [self._finish(*each) for each in ran if each[1].needs(each[0])])
        self.running = outputs if self.limits.runs_ahead else None
        return outputs

    def _tokens_of(self, row, request):
        """Most draft tokens are right. A drafter reads the scheduler's tokens, which must all have come."""
        if not row.drafts:
            return row.tokens or request.tokens[row.location.start : row.stop]
        assert request.sequence.tokens == request.tokens
        draft = continued(request.tokens, row.drafts)[-row.drafts :]
        return row.tokens[:1] + [token if self.chance.random() < 0.8 else 3 - token for token in draft]

    def _swap(self, swap):
        is_state = swap.group == "states"
        assert max(swap.host_pages) < (self.host_size.states if is_state else self.host_size.pages[swap.group])
        assert swap.to_host or len(set(swap.pages)) == len(swap.pages)
        self.swaps[swap.group, swap.to_host] += len(swap.pages)
        for page, host_page in zip(swap.pages, swap.host_pages, strict=True):
            device, key = (self.states, page) if is_state else (self.pages, (swap.group, page))
            if swap.to_host:
                self.host[swap.group, host_page] = copy(device[key])
            else:
                device[key] = copy(self.host[swap.group, host_page])

    def _note_start(self, sequence, cached_tokens):
        self.starts[sequence] += 1
        self.cached[sequence] = cached_tokens

    def _check_size(self, rows):
        chunks = [row.count for row, _ in rows if row.count > 1 + row.drafts and not row.is_atomic]
        assert sum(chunks) <= self.limits.prefill_tokens
        assert sum(row.count for row, request in rows if request.next_to_score) <= self.limits.scored_tokens
        for row, request in rows:
            spans = [
                span for span in request.sequence.spans if span.start < row.stop and row.location.start < span.stop
            ]
            assert row.stop < self.limits.context
            assert [(span.start, span.stop <= row.stop) for span in spans] == [
                (row.location.start, True)
            ] * row.is_atomic
            assert self.limits.chunks or row.count == 1 or not row.location.start

    def _run(self, row, request):
        """Whether the row fails."""
        slots, own = row.location, row.tokens[: row.count - row.drafts]
        assert own == request.tokens[slots.start : row.stop - row.drafts] != []
        if fails := self.chance.random() < self.failures:
            request.garbled_attempt = row.attempt
        is_garbled = request.garbled_attempt == row.attempt
        keys = [None] * row.stop if is_garbled else request.keys(row)
        for window, table in slots.tables.items():
            if slots.copies:
                source, target = slots.copies[window]
                self.pages[window, target] = self.pages[window, source].copy()
            places = [(table[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(row.stop)]
            for (page, offset), key in zip(places[slots.start :], keys[slots.start :], strict=True):
                self.pages[window, page][offset] = None if page == NO_PAGE else key
            if slots.start and not is_garbled:
                first = max(slots.start - window + 1, 0) if window else 0
                assert [self.pages[window, page][offset] for page, offset in places[first:]] == keys[first:]
        if self.size.states:
            assert is_garbled or not slots.start or self.states[slots.state_from] == keys[slots.start - 1]
            kept = *slots.states_before_drafts, slots.state_to
            self.states |= zip(kept, keys[-1 - row.drafts :], strict=True)
        if request.sequence.finds_shift and slots.start:
            assert row.position_shift == (request.sequence.spans[0].stop,)
        return fails

    def _finish(self, row, request, fails):
        output = Output(row.id, position_shift=(request.sequence.spans[0].stop,) if row.is_atomic else ())
        if fails and row.is_isolated and self.chance.random() < 0.5:
            self._end(request, output, Failed(()))
        elif fails:
            output.retry, request.void_attempt = "generate" if row.is_isolated else "isolated", row.attempt
        else:
            assert not request.next_to_score or row.location.start < request.next_to_score
            self._score(request, output, row.stop)
            for position in range(row.stop - row.drafts, row.stop + 1):
                is_accepted = row.tokens[: position - row.location.start] == request.tokens[row.location.start :]
                if is_accepted and position == len(request.tokens) and not request.is_done:
                    self._sample(request, output)
        return output

    def _step_generate(self, row, request):
        if request.is_done:
            return []
        self.pages.clear()
        self.states.clear()
        self._score(request, output := Output(row.id), len(request.tokens))
        self._sample(request, output)
        return [output]

    def _score(self, request, output, stop):
        if first := request.next_to_score:
            output.scores = [*map(Sample, request.tokens[first : stop + 1])]
            request.next_to_score = first + len(output.scores) if stop + 1 < len(request.tokens) else None

    def _sample(self, request, output):
        if len(request.tokens) < request.length:
            request.tokens.append(token_after(request.tokens))
            output.samples.append(Sample(request.tokens[-1]))
        if len(request.tokens) == request.length:
            self._end(request, output, "stop")

    def _end(self, request, output, ending):
        request.is_done, output.ending, self.endings[request.sequence] = True, ending, (ending, request.length)

    def check_users(self):
        held, blocks = [each.allocation for each in self.scheduler.running], self.scheduler.blocks
        used = {pool: [page for each in held for page in each.tables[window]] for window, pool in blocks.pools.items()}
        if blocks.states:
            used[blocks.states] = [slot for each in held for slot in (each.state, *each.before_drafts.values())]
        for pool, pages in used.items():
            assert pool.users == [pages.count(page) for page in range(len(pool.users))]
            assert pool.free == pool.users.count(0)
            assert pool.host.free == len(pool.host.users)


def size_for(windows, states, further=0, stages=1):
    least = {None: pages_for(CONTEXT), WINDOW: window_pages(WINDOW, CHUNK * stages)}
    return CacheSize({window: least[window] + further for window in windows}, states)


class Depths:
    """A speculator that asks for these depths, one in each step, and then for none."""

    def __init__(self, depths):
        self._depths = iter(depths)

    def depth(self, sequences, most):
        return max(min(next(self._depths, 0), most, CONTEXT - 1 - max(len(each.tokens) for each in sequences)), 0)


def random_depths(chance):
    """With stretches that have no drafts."""
    while True:
        yield from chance.choice([[0], [1], [3], [7], [3, 3], [0] * 8])


def random_rig(chance):
    windows = chance.choice([[None], [None, WINDOW], [WINDOW], []])
    states = chance.choice([0, 0, 0, 1, 3, 12] if windows else [1, 3, 12])
    stages, chunks = chance.choice([1, 1, 2, 3]), chance.random() < 0.9
    speculator = Depths(random_depths(chance)) if chunks and chance.random() < 0.6 else None
    runs_ahead = stages == 1 and chance.random() < 0.7
    limits = replace(LIMITS, chunks=chunks, stages=stages, runs_ahead=runs_ahead, snapshot_interval=32)
    size, room = size_for(windows, states, chance.choice([0, 3, 20]), stages), chance.choice([0, 2, 9, 60, 60])
    host = HostCache(CacheSize(dict.fromkeys(windows, room), room * bool(states)), lambda: chance.random() < 0.9)
    return Rig(size, limits, speculator, chance.random(), chance.choice([0, 0.03]), host)


def random_spans(chance, earlier, length, longest):
    """Those of an earlier sequence, or pictures of one kind: up to the last at once, or each by itself."""
    start = chance.randint(0, 50)
    apart = Span(start, start + chance.choice([1, 7, longest]), b"c"), Span(start + longest, start + longest + 5, b"d")
    spans = chance.choice([(), (), earlier.spans, earlier.spans, (Span(0, 50, b"a"),), (Span(0, 9, b"b"),), apart])
    return tuple(span for span in spans if span.stop <= length)


def add_random_request(rig, chance, sequences):
    earlier = chance.choice(sequences[-chance.choice([8, 99]) :]) if sequences else Sequence(0, [1], 1)
    tokens = earlier.tokens[: chance.choice([0, chance.randint(0, 60), 60, 85])]
    tokens += chance.choices([1, 2], k=chance.choice([not tokens, 1, 5, 20]))
    spans = random_spans(chance, earlier, len(tokens), rig.longest_span)
    spans = spans if rig.limits.chunks else (Span(0, max(len(tokens) - 1, 1), chance.choice([b"", b"a"])),)
    is_scored = not spans and len(tokens) > 1 and chance.random() < 0.15
    fields = {"turn_end": chance.randint(0, len(tokens)), "next_to_score": 1 if is_scored else None}
    fields |= {"uses_generate": chance.random() < 0.02, "ends_after": chance.choice([None, 2, 13])}
    fields |= {"boundaries": [at for at in (21, 40, 77) if at < len(tokens)], "salt": chance.choice([b"", b"", b"x"])}
    sequences.append(rig.add(tokens, chance.choice([0, 1, 4, 30, 30]), spans, **fields))


@pytest.mark.parametrize("seed", range(150))
def test_no_page_is_lost_or_shared_wrongly_and_no_request_starves(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(scheduling, "DECODE_RESERVE", chance.choice([1, 8]))  # so that answers run out of room
    monkeypatch.setattr(snapshots, "LEAST_SAVING", 12)
    monkeypatch.setattr(snapshots, "MARGINS", (4,))
    rig, sequences, stopped, progress, since = random_rig(chance), [], [], None, 0
    for now in range(300):  # more arrive than can be served, so a request that can be passed over will be
        if chance.random() < 0.4:
            add_random_request(rig, chance, sequences)
        if rig.scheduler.running and chance.random() < 0.04:
            stopped.append(chance.choice(chance.choice([sequences, rig.scheduler.running])))
            stopped[-1].stop()
        rig.core.step()
        rig.check_users()
        first = next((each for each in sequences if not each.is_done), None)
        waits_for_all = first and (first.uses_generate or len(first.tokens) >= CONTEXT)
        watched = [first, *rig.scheduler.running] if waits_for_all else [first] if first else []
        if (latest := [(each, len(each.tokens), each.next_to_score) for each in watched]) != progress or not first:
            progress, since = latest, now
        assert now - since < 80
    for sequence in (stopped := stopped + rig.scheduler.waiting[10:]):
        sequence.stop()
    rig.finish()
    rig.check_users()
    assert (rig.requests, rig.scheduler.running, rig.scheduler.waiting) == ({}, [], [])
    assert set(rig.starts.values()) == {1}
    for sequence in sequences:
        prompt = sequence.tokens[: sequence.prompt_length]
        assert sequence.tokens == continued(prompt, len(sequence.tokens) - len(prompt))
        if sequence not in stopped and rig.endings[sequence][0] == "stop":
            assert (len(sequence.tokens), sequence.next_to_score) == (rig.endings[sequence][1], None)


def test_the_step_imports_no_torch():
    code = "import sys, spanwise.engine.core, spanwise.engine.scheduler; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("windows", "states"), [([None], 0), ([None, WINDOW], 0), ([None], 20), ([], 20)])
@pytest.mark.parametrize("spans", [(), (Span(0, 40, b"a"),), (Span(9, 40, b"a"),)])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_sixteen_choices_read_their_prompt_once(windows, states, spans, runs_ahead):
    rig = Rig(size_for(windows, states, further=60), replace(LIMITS, runs_ahead=runs_ahead))
    for _ in range(16):
        rig.add(range(70), 1, spans)
    rig.finish()
    assert rig.tokens_read == 70 + 15


@pytest.mark.parametrize(("windows", "states"), [([None], 0), ([WINDOW], 0), ([None], 20), ([], 20)])
@pytest.mark.parametrize("spans", [(), (Span(0, 9, b"a"),), (Span(3, 9, b"a"),)])
def test_nothing_is_shared_across_salts(windows, states, spans):
    rig = Rig(size_for(windows, states, further=60))
    for salt in (b"", b"x"):
        rig.add(range(40), 1, spans, salt)
    rig.finish()
    rig.answer(range(40), 1, spans, b"y")
    assert rig.tokens_read == 3 * 40
    rig.answer([*range(40), 7], 1, spans, b"x")
    assert rig.tokens_read == 3 * 40 + 1


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_hybrid_reuses_the_last_turn_or_else_the_last_question(runs_ahead):
    rig = Rig(size_for([None], 4, further=9), replace(LIMITS, runs_ahead=runs_ahead))
    first = rig.answer(range(40), steps=9, ends_after=5, turn_end=35)
    with_answer, without = rig.add([*first.tokens, 7, 7]), rig.add([*range(35), 7, 7, 7, 7, 7, 7])
    rig.finish()
    assert (rig.cached[with_answer], rig.cached[without]) == (44, 35)


def test_a_window_keeps_only_its_pages():
    rig, most = Rig(size_for([None, WINDOW], 0, further=9)), 0
    sequence = rig.add([1], steps=100)
    while rig.core.busy:
        rig.core.step()
        most = max(most, sum(rig.scheduler.blocks.pools[WINDOW].users))
    assert (len(sequence.tokens), most) == (101, 3)


def test_a_request_that_has_to_wait_leaves_the_prefix_cache_alone():
    rig = Rig(size_for([None], 0))
    rig.answer([1] * 32, steps=1)
    rig.add([2] * 40, steps=20)
    long = rig.add([3] * 100)
    for _ in range(10):
        rig.core.step()
    long.stop()
    assert (rig.cached[rig.answer([1] * 33)], len(long.tokens)) == (32, 100)


def test_prompts_of_unequal_lengths_are_read_in_one_step_with_the_decoding():
    rig = Rig(size_for([None], 0, further=9))
    rig.add([9] * 3, steps=2)
    rig.core.step()
    for token, length in enumerate([5, 6, 6, 7]):
        rig.add([token] * length, steps=1)
    rig.finish()
    assert rig.steps == [[3], [1, 5, 6, 6, 7]]


def test_a_step_is_scheduled_before_the_last_ones_tokens_are_known():
    rig, known = Rig(size_for([None], 0), replace(LIMITS, runs_ahead=True)), []
    sequence = rig.add([1, 2, 3], steps=4)
    for _ in range(4):
        rig.core.step()
        known.append(len(sequence.tokens))
    assert (rig.steps, known) == ([[3], [1], [1], [1]], [3, 4, 5, 6])


def test_it_runs_ahead_only_while_speculation_has_stepped_aside():
    depths = [0] * 3 + [3] * 3
    rig, in_flight = Rig(size_for([None], 0), replace(LIMITS, runs_ahead=True), Depths(depths)), []
    sequence = rig.add([1, 2, 3], steps=40)
    for _ in range(14):
        rig.core.step()
        in_flight.append(sequence.rows_in_flight)
    assert rig.steps[:8] == [[3], [1], [1], [1], [4], [4], [1], [1]]
    assert in_flight == [1] * 4 + [0] * 6 + [1] * 4


def test_a_short_request_passes_a_long_prompt_which_still_gets_half_of_each_step():
    rig = Rig(CacheSize({None: 4096}), LONG_LIMITS)
    long = rig.add([1] * 20_000, steps=1)
    rig.core.step()
    short = rig.add([2] * 100)
    rig.core.step()
    assert (len(short.tokens), long.computed) == (101, 2 * 1024 - 100)
    for token in range(3, 23):  # more than a step's budget arrives in each
        before = long.computed
        rig.add([token] * 200), rig.add([-token] * 200)
        rig.core.step()
        assert long.computed - before >= scheduling.PREFILL_CHUNK // 2


@pytest.mark.parametrize(("streams_from", "beside_a_decode"), [(300, 1024), (900, 256)])
def test_chunks_are_longer_where_experts_are_streamed(streams_from, beside_a_decode):
    rig = Rig(CacheSize({None: 4096}, 16), replace(LONG_LIMITS, prefill_tokens=4096, streams_from=streams_from))
    first = rig.add([1] * 4096, steps=9)
    while len(first.tokens) == 4096:
        rig.core.step()
    assert max(map(sum, rig.steps)) > 3000
    second = rig.add([2] * 9000)
    rig.core.step()
    assert second.computed == beside_a_decode


@pytest.mark.parametrize("pages", [4096, window_pages(512, 1024)], ids=["for their prefix", "for room"])
def test_waiting_prompts_are_not_looked_up_in_every_step(pages, monkeypatch):
    """Without a layer of full attention, a miss takes a lookup for each token."""
    lookups, is_cached = [], BlockManager._is_cached
    monkeypatch.setattr(BlockManager, "_is_cached", lambda *args: lookups.append(1) or is_cached(*args))
    rig = Rig(CacheSize({512: pages}), replace(LONG_LIMITS, prefill_tokens=256 if pages == 4096 else 1024))
    first, *_ = (rig.add([1 if pages == 4096 else choice] * 8000) for choice in range(16))
    rig.core.step()
    lookups.clear()
    while first.computed < 7000:
        rig.core.step()
    assert (len(rig.scheduler.waiting), lookups) == (15, [])


def test_a_model_without_a_cache_reads_equal_inputs_together():
    rig = Rig(CacheSize(), StepLimits(CONTEXT, 8192, CONTEXT, chunks=False, sequences=256))
    for _ in range(300):
        rig.add([1] * 10, steps=0, spans=(Span(0, 10),))
    rig.finish()
    assert [*map(len, rig.steps)] == [256, 44]


def test_a_sequence_that_is_preempted_with_drafts_in_flight_waits_for_them():
    """Or else it would verify other drafts at the same positions, and keep their keys."""
    rig = Rig(size_for([None], 0, further=9), replace(LIMITS, stages=2), Depths([0, 3, 3]))
    sequence = rig.add([1, 2, 1], steps=12)
    while len(rig.steps) < 2:
        rig.core.step()
    rig.scheduler._preempt(sequence)
    rig.finish()
    assert sequence.tokens == continued([1, 2, 1], 12)


def test_a_prefix_in_use_stays_cached_when_a_copy_of_it_is_evicted():
    blocks = BlockManager(CacheSize({None: 6}), chunk=64)

    def computed(tokens):
        allocation = blocks.share_prefix(Sequence(0, tokens, 1).hashes(), 0)
        blocks.extend(allocation, len(tokens))
        blocks.commit(allocation, len(tokens))
        return allocation

    held = computed([1] * 33)
    blocks.release(computed([1] * 33))
    computed([2] * 33)
    assert blocks.longest_prefix(held.hashes) == 32


def test_text_is_chunked_around_a_picture_and_reused_up_to_another():
    rig = Rig(size_for([None], 0, further=20))
    first, second = Span(30, 60, b"a"), Span(90, 95, b"b")
    rig.answer(range(100), 1, (first, second))
    assert rig.steps == [[24], [6], [30], [24], [6], [10]]
    changed = [(first, replace(second, key=b"c")), (replace(first, key=b"c"), second), ()]
    assert [rig.cached[rig.answer(range(100), 1, spans)] for spans in changed] == [90, 30, 30]


# Layers that need snapshots, on a GPU that holds one context of 8,192 tokens and hardly any snapshot.
TIGHT = {
    "hybrid": CacheSize({None: 512}, states=3),
    "window": CacheSize({None: 512, 128: window_pages(128, 1024)}),
}


def tight_rig(kind, host_pages=2048, snapshots=16):
    size = TIGHT[kind]
    pages = {window: snapshots * 9 if window else host_pages for window in size.pages}
    limits = replace(LONG_LIMITS, context=8192, runs_ahead=True, snapshot_interval=512)
    return Rig(size, limits, host=HostCache(CacheSize(pages, snapshots * bool(size.states))))


def ask(rig, *messages, **fields):
    """Each message is a list of tokens. Returns how many were reused. No later prompt has the answer."""
    ends = list(itertools.accumulate(map(len, messages)))
    return rig.cached[rig.answer([*itertools.chain(*messages), 0, 0], 1, turn_end=ends[-1], boundaries=ends, **fields)]


@pytest.mark.parametrize("kind", TIGHT)
@pytest.mark.parametrize(("document", "question"), [(900, 30), (3000, 300), (7000, 20), (3500, 3000)])
def test_a_second_question_in_the_same_message_reuses_most_of_the_document(kind, document, question):
    rig = tight_rig(kind)
    ask(rig, [3] * 20, [4] * document + [5] * question)
    assert ask(rig, [3] * 20, [4] * document + [6] * question) >= 0.8 * (20 + document)


@pytest.mark.parametrize("kind", TIGHT)
def test_a_system_prompt_is_reused_up_to_a_last_line_that_changes(kind):
    rig = tight_rig(kind)
    reused = [ask(rig, [3] * 1500 + [day] * 12, [4] * 4000) for day in (5, 6, 7)]
    assert (reused[0], reused[1] >= 1512 - 128 - PAGE_SIZE, reused[2]) == (0, True, 1500)


@pytest.mark.parametrize("kind", TIGHT)
def test_an_agents_history_survives_side_requests_an_edit_and_a_compaction(kind):
    rig, history = tight_rig(kind), [[3] * 1200]
    for turn in range(12):
        history.append([10 + turn] * 500)
        assert ask(rig, *history) == (turn and 1200 + 500 * turn)
        for title in range(3):
            ask(rig, [100 + 3 * turn + title] * 300)
    assert ask(rig, *history[:6], [4] * 500, *history[7:]) >= 0.8 * (1200 + 5 * 500)
    assert ask(rig, history[0], [5] * 400) == 1200


@pytest.mark.parametrize("kind", TIGHT)
@pytest.mark.parametrize("host_pages", [0, 2048])
@pytest.mark.parametrize("uses_generate", [False, True])
def test_a_conversation_comes_back_from_the_host(kind, host_pages, uses_generate):
    rig = tight_rig(kind, host_pages)
    ask(rig, [3] * 3000)
    ask(rig, [4] * 8180, uses_generate=uses_generate)
    assert ask(rig, [3] * 3000, [5] * 9, salt=b"x") == 0
    assert ask(rig, [3] * 3000, [5] * 9) == (host_pages and 3000)


def test_without_a_host_cache_short_requests_evict_each_others_snapshots():
    rig = Rig(CacheSize({None: 512}, states=5), LONG_LIMITS)
    ask(rig, [3] * 4000)
    for token in range(10, 30):
        ask(rig, [token] * 40)
    assert ask(rig, [3] * 4000, [4] * 9) == 4000


def test_the_host_cache_takes_no_memory_that_others_need():
    rig = Rig(size_for([None], 0), host=HostCache(CacheSize({None: 64}), may_grow=lambda: False))
    for token in range(3, 6):
        rig.answer([token] * 100)
    assert rig.host == {}


def test_decode_steps_that_evict_pages_copy_none():
    rig = tight_rig("hybrid")
    ask(rig, [3] * 8180)
    sequence = rig.add([4] * 300, steps=600)
    while len(sequence.tokens) == 300:
        rig.core.step()
    before = rig.swaps.copy()
    rig.finish()
    assert rig.swaps == before
    assert ask(rig, [3] * 8180, [5]) == 8180

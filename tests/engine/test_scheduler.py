"""The scheduler and the step, with no model: the KV cache holds a hash of each token's prefix in place of its keys."""

import itertools
import random
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial

import pytest

from spanwise.engine import scheduler as scheduling
from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheSize, Output, Sample, StepLimits, pages_for
from spanwise.engine.block_manager import BlockManager, window_pages
from spanwise.engine.core import EngineCore
from spanwise.engine.events import Failed
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence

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
        origin = hash((self.sequence.cache_key, *self.tokens[: self.sequence.head]))
        tokens = self.tokens[: row.location.start] + row.tokens
        return list(itertools.accumulate(tokens, lambda *pair: hash(pair), initial=origin))[1:]


class Rig:
    """An executor that runs a step's rows one by one in any order, and checks everything that each reads."""

    def __init__(self, size, limits=LIMITS, drafter=None, seed=0, failures=0):
        self.size, self.limits, self.chance, self.failures = size, limits, random.Random(seed), failures
        self.scheduler = Scheduler(size, limits, drafter)
        self.core = EngineCore(self.scheduler, self)
        self.requests, self.ids, self.running = {}, itertools.count(), None
        self.pages, self.states = defaultdict(lambda: [None] * PAGE_SIZE), {}
        self.steps, self.starts, self.cached, self.endings = [], Counter(), {}, {}

    @property
    def tokens_read(self):
        return sum(map(sum, self.steps))

    def add(self, tokens, steps=3, head=0, picture=b"", salt=b"", ends_after=None, **fields):
        sequence = Sequence(next(self.ids), list(tokens), steps, salt + picture, bool(picture), head, **fields)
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
        rows = [(row, self.requests[row.id]) for row in batch.rows]
        if batch.uses_generate:
            assert not self.scheduler.running
            return partial(self._step_generate, *rows[0])
        rows = [
            (replace(row, tokens=row.tokens or request.tokens[row.location.start : row.stop]), request)
            for row, request in rows
            if request.needs(row)
        ]
        self._check_size(rows)
        self.steps += [[row.count for row, _ in rows]] if rows else []
        self.chance.shuffle(rows)
        ran = [(row, request, self._run(row, request)) for row, request in rows]
        outputs = cache(lambda: [self._finish(*each) for each in ran if each[1].needs(each[0])])
        self.running = outputs if self.limits.runs_ahead else None
        return outputs

    def _note_start(self, sequence, cached_tokens):
        self.starts[sequence] += 1
        self.cached[sequence] = cached_tokens

    def _check_size(self, rows):
        chunks = [row.count for row, _ in rows if row.count > 1 + row.drafts and not row.is_head]
        assert sum(chunks) <= self.limits.prefill_tokens
        assert sum(row.count for row, request in rows if request.next_to_score) <= self.limits.scored_tokens
        for row, request in rows:
            assert request.sequence.head <= row.stop < self.limits.context
            assert row.is_head == bool(request.sequence.head and not row.location.start)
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
            self.states[slots.state_to] = keys[-1]
        if request.sequence.has_media and slots.start:
            assert row.position_shift == (request.sequence.head,)
        return fails

    def _finish(self, row, request, fails):
        output = Output(row.id, position_shift=(request.sequence.head,) * row.is_head)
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
            used[blocks.states] = [each.state for each in held]
        for pool, pages in used.items():
            assert pool.users == [pages.count(page) for page in range(len(pool.users))]
            assert pool.free == pool.users.count(0)


def size_for(windows, states, further=0, stages=1):
    least = {None: pages_for(CONTEXT), WINDOW: window_pages(WINDOW, CHUNK * stages)}
    return CacheSize({window: least[window] + further for window in windows}, states)


def random_drafts(chance, sequences):
    """Of one length. Most of their tokens are right."""
    length = min(chance.choice([0, 1, 3, 7]), CONTEXT - 1 - max(len(each.tokens) for each in sequences))
    drafts = (continued(each.tokens, length)[len(each.tokens) :] for each in sequences)
    return [[token if chance.random() < 0.8 else 3 - token for token in draft] for draft in drafts]


def random_rig(chance):
    windows = chance.choice([[None], [None, WINDOW], [WINDOW], []])
    states = chance.choice([0, 0, 0, 1, 3, 12] if windows else [1, 3, 12])
    stages, chunks = chance.choice([1, 1, 2, 3]), chance.random() < 0.9
    drafter = partial(random_drafts, chance) if chunks and not states and chance.random() < 0.6 else None
    runs_ahead = stages == 1 and not drafter and chance.random() < 0.7
    limits = replace(LIMITS, chunks=chunks, stages=stages, runs_ahead=runs_ahead)
    size = size_for(windows, states, chance.choice([0, 3, 20]), stages)
    return Rig(size, limits, drafter, chance.random(), failures=chance.choice([0, 0.03]))


def add_random_request(rig, chance, sequences):
    earlier = chance.choice(sequences) if sequences else Sequence(0, [1], 1)
    tokens = earlier.tokens[: chance.choice([0, chance.randint(0, 60), 60, 85])]
    tokens += chance.choices([1, 2], k=chance.choice([not tokens, 1, 5, 20]))
    head, picture = chance.choice([(0, b""), (0, b""), (earlier.head, earlier.cache_key), (50, b"a"), (9, b"b")])
    head = min(head, len(tokens)) * bool(picture) if rig.limits.chunks else max(len(tokens) - 1, 1)
    is_scored = not head and len(tokens) > 1 and chance.random() < 0.15
    fields = {"turn_end": chance.randint(0, len(tokens)), "next_to_score": 1 if is_scored else None}
    fields |= {"uses_generate": chance.random() < 0.02, "ends_after": chance.choice([None, 2, 13])}
    sequences.append(rig.add(tokens, chance.choice([0, 1, 4, 30, 30]), head, picture, **fields))


@pytest.mark.parametrize("seed", range(150))
def test_no_page_is_lost_or_shared_wrongly_and_no_request_starves(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(scheduling, "DECODE_RESERVE", chance.choice([1, 8]))  # so that answers run out of room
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
@pytest.mark.parametrize(("head", "picture"), [(0, b""), (40, b"a")])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_sixteen_choices_read_their_prompt_once(windows, states, head, picture, runs_ahead):
    rig = Rig(size_for(windows, states, further=60), replace(LIMITS, runs_ahead=runs_ahead))
    for _ in range(16):
        rig.add(range(70), 1, head, picture)
    rig.finish()
    assert rig.tokens_read == 70 + 15


@pytest.mark.parametrize(("windows", "states"), [([None], 0), ([WINDOW], 0), ([None], 20), ([], 20)])
@pytest.mark.parametrize(("head", "picture"), [(0, b""), (9, b"a")])
def test_nothing_is_shared_across_salts(windows, states, head, picture):
    rig = Rig(size_for(windows, states, further=60))
    for salt in (b"", b"x"):
        rig.add(range(40), 1, head, picture, salt)
    rig.finish()
    rig.answer(range(40), 1, head, picture, b"y")
    assert rig.tokens_read == 3 * 40
    rig.answer([*range(40), 7], 1, head, picture, b"x")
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
        rig.add([1] * 10, steps=0, head=10)
    rig.finish()
    assert [*map(len, rig.steps)] == [256, 44]


def test_a_sequence_that_is_preempted_with_drafts_in_flight_waits_for_them():
    """Or else it would verify other drafts at the same positions, and keep their keys."""
    drafts = iter([continued([1, 2, 1], 4)[4:], [7, 7, 7]])
    rig = Rig(size_for([None], 0, further=9), replace(LIMITS, stages=2), lambda sequences: [next(drafts, [])])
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

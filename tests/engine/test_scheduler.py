"""The scheduler, with a KV cache that holds each token's whole prefix in place of its keys, and with no model."""

import random
from collections import deque

import pytest
from spanwise.engine.scheduling.policy import StepLimits

from spanwise.engine import scheduler as scheduling
from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheSize, pages_for
from spanwise.engine.block_manager import window_pages
from spanwise.engine.events import Failed
from spanwise.engine.scheduler import Batch, Scheduler
from spanwise.frontend.prompt import Prompt
from spanwise.worker.sampler import Sample
from support.engines import as_inputs, sequence_of

CONTEXT, WINDOW, CHUNK = 112, 20, 24
ALONE = 77  # a length that can't be batched
LIMITS = StepLimits(CHUNK, 4, 3 * CONTEXT, 6, 4 * CONTEXT, CONTEXT)


def request(tokens, steps=3, head=0, picture=b"", turn_end=0, salt=""):
    sequence = sequence_of(
        Prompt(as_inputs(tokens), turn_end=turn_end, cache_salt=salt), steps, emit=lambda event: None
    )
    sequence.head, sequence.prompt.image_digest = head, picture
    return sequence


def contents(sequence, length):
    """All that the keys of the last of `length` tokens, or the state after them, depend on."""
    return sequence.prompt.image_digest, sequence.head, *sequence.tokens[: max(length, sequence.head)], length


class Rig:
    """Runs steps in the order in which they start, and checks everything that each reads."""

    def __init__(self, size, depth=1, batches=lambda sequence: True):
        self.scheduler, self.size, self.depth = Scheduler(size, LIMITS, depth, batches), size, depth
        self.pages = {window: [[None] * PAGE_SIZE for _ in range(count)] for window, count in size.pages.items()}
        self.states, self.in_flight, self.tokens_read, self.shapes = {}, deque(), 0, []

    def step(self, failing=False):
        batch = self.scheduler.schedule()
        if isinstance(batch, Batch):
            self.in_flight.append((batch, failing))
            self._run(batch, garbled=any(failed for _, failed in self.in_flight))
        elif batch:
            assert not self.scheduler.running
            batch.cancel()
        if self.in_flight and (not isinstance(batch, Batch) or len(self.in_flight) == self.depth):
            self._finish(*self.in_flight.popleft())
        self._check_users()

    def answer(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.busy or self.in_flight:
            self.step()

    def _run(self, batch, garbled):
        rows, count = list(zip(batch.rows, batch.metadata.rows, strict=True)), batch.metadata.count
        assert all(row.sequence.head <= row.stop for row, _ in rows)
        assert len({bool(placed.start) for _, placed in rows}) == 1
        assert len(rows) * count <= CHUNK or (len(rows) == 1 and count <= rows[0][0].sequence.head + CHUNK)
        self.tokens_read += len(rows) * count
        self.shapes.append((len(rows), count))
        for window, pages in self.pages.items():
            copies = [placed.copies[window] for _, placed in rows if placed.copies]
            for target, copy in [(target, pages[source].copy()) for source, target in copies]:
                pages[target] = copy
            for row, placed in rows:
                for at in range(placed.start, row.stop):
                    if (page := placed.tables[window][at // PAGE_SIZE]) != NO_PAGE:
                        pages[page][at % PAGE_SIZE] = None if garbled else contents(row.sequence, at + 1)
            for row, placed in rows if batch.metadata.past and not garbled else ():
                for at in range(max(placed.start - (window or CONTEXT) + 1, 0), row.stop):
                    page = placed.tables[window][at // PAGE_SIZE]
                    assert page != NO_PAGE
                    assert pages[page][at % PAGE_SIZE] == contents(row.sequence, at + 1)
        if self.size.states:
            for row, placed in rows if batch.metadata.past and not garbled else ():
                assert self.states[placed.state_from] == contents(row.sequence, placed.start)
            for row, placed in rows:
                self.states[placed.state_to] = None if garbled else contents(row.sequence, row.stop)

    def _finish(self, batch, failed):
        if failed:
            self.scheduler.abort(batch.rows, suspect=True)
            while self.in_flight:
                self.scheduler.abort(self.in_flight.popleft()[0].rows, suspect=False)
            if len(batch.rows) == 1:
                batch.rows[0].sequence.fail(Failed(()))
            return
        for row in batch.rows:
            if row.is_current and row.stop == len(row.sequence.tokens):
                row.sequence.append(Sample(1 + sum(row.sequence.tokens) % 2))
        self.scheduler.update(batch)

    def _check_users(self):
        held, cache = [entry.allocation for entry in self.scheduler.running], self.scheduler.cache
        used = {pool: [page for each in held for page in each.tables[window]] for window, pool in cache.pools.items()}
        if cache.states:
            used[cache.states] = [each.state for each in held]
        for pool, pages in used.items():
            assert pool.users == [pages.count(page) for page in range(len(pool.users))]
            assert pool.free == pool.users.count(0)


def size_for(windows, states, further=0, depth=1):
    least = {None: pages_for(CONTEXT), WINDOW: window_pages(WINDOW, CHUNK * depth)}
    return CacheSize({window: least[window] + further for window in windows}, states)


@pytest.mark.parametrize("seed", range(60))
def test_no_page_is_lost_or_shared_wrongly_and_no_request_starves(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(scheduling, "DECODE_RESERVE", chance.choice([1, 8]))  # so that answers run out of room
    windows, depth = chance.choice([[None], [None, WINDOW], [WINDOW], []]), chance.choice([1, 1, 3])
    states = chance.choice([1, 3, 12] if not windows else [0, 0, 1, 3, 12])
    rig = Rig(
        size_for(windows, states, chance.choice([0, 3, 20]), depth), depth, lambda each: len(each.tokens) != ALONE
    )
    sequences, oldest, since = [], None, 0
    for now in range(300):  # more arrive than can be served, so a request that can be passed over will be
        if chance.random() < 0.4:
            earlier = chance.choice(sequences) if sequences else request([1])
            tokens = earlier.tokens[: chance.choice([0, chance.randint(0, 60), 60, 60])]
            tokens += chance.choices([1, 2], k=chance.choice([not tokens, 1, 5, 20]))
            head, picture = chance.choice(
                [(0, b""), (earlier.head, earlier.prompt.image_digest), (50, b"a"), (9, b"b")]
            )
            head = min(head, len(tokens))
            sequences.append(request(tokens, chance.choice([1, 4, 30]), head, picture, chance.randint(0, len(tokens))))
            rig.scheduler.add(sequences[-1])
        if sequences and chance.random() < 0.04:
            chance.choice(sequences).cancel()
        rig.step(failing=chance.random() < 0.02)
        first = next((each for each in sequences if not each.done), None)
        length = first and len(first.tokens)
        ahead = [len(entry.sequence.tokens) for entry in rig.scheduler.running if length == ALONE]  # it waits for them
        if (progress := (first, length, ahead)) != oldest or not first:
            oldest, since = progress, now
        assert now - since < 80
    for sequence in sequences[20:]:
        sequence.cancel()
    rig.answer()
    assert all(sequence.done for sequence in sequences)
    assert not any(
        any(pool.users) for pool in [*rig.scheduler.cache.pools.values(), rig.scheduler.cache.states] if pool
    )


@pytest.mark.parametrize(("windows", "states"), [([None], 0), ([None, WINDOW], 0), ([None], 20), ([], 20)])
@pytest.mark.parametrize(("head", "picture"), [(0, b""), (40, b"a")])
def test_sixteen_choices_read_their_prompt_once(windows, states, head, picture):
    rig = Rig(size_for(windows, states, further=60))
    rig.answer(*(request(list(range(70)), 1, head, picture) for _ in range(16)))
    assert rig.tokens_read == 70 + 15


@pytest.mark.parametrize(("windows", "states"), [([None], 0), ([WINDOW], 0), ([None], 20), ([], 20)])
@pytest.mark.parametrize(("head", "picture"), [(0, b""), (9, b"a")])
def test_nothing_is_shared_across_salts(windows, states, head, picture):
    rig, tokens = Rig(size_for(windows, states, further=60)), list(range(40))
    rig.answer(*(request(tokens, 1, head, picture, salt=salt) for salt in ("", "a")))
    rig.answer(request(tokens, 1, head, picture, salt="b"))
    assert rig.tokens_read == 3 * 40
    rig.answer(request([*tokens, 7], 1, head, picture, salt="a"))
    assert rig.tokens_read == 3 * 40 + 1


def test_a_hybrid_reuses_the_last_turn_or_else_the_last_question():
    rig, first = Rig(size_for([None], 4, further=9)), request(list(range(40)), steps=5, turn_end=35)
    rig.answer(first)
    with_answer, without = request([*first.tokens, 7, 7]), request([*range(35), 7, 7, 7, 7, 7, 7])
    rig.answer(with_answer, without)
    assert (with_answer.cached_tokens, without.cached_tokens) == (44, 35)


def test_a_window_keeps_only_its_pages():
    rig, sequence, most = Rig(size_for([None, WINDOW], 0, further=9)), request([1], steps=100), 0
    rig.scheduler.add(sequence)
    while rig.scheduler.busy:
        rig.step()
        most = max(most, sum(rig.scheduler.cache.pools[WINDOW].users))
    assert (len(sequence.tokens), most) == (101, 3)


def test_a_request_that_has_to_wait_leaves_the_prefix_cache_alone():
    rig, long = Rig(size_for([None], 0)), request([3] * 100)
    rig.answer(request([1] * 32, steps=1))
    for sequence in (request([2] * 40, steps=20), long):
        rig.scheduler.add(sequence)
    for _ in range(10):
        rig.step()
    long.cancel()
    rig.answer(again := request([1] * 33))
    assert (long.num_generated, again.cached_tokens) == (0, 32)


def test_prompts_of_unequal_lengths_are_read_together():
    rig = Rig(size_for([None], 0, further=9))
    rig.answer(*(request([token] * length, steps=1) for token, length in enumerate([6, 7, 7, 9])))
    assert rig.shapes == [(4, 6), (2, 1), (1, 3)]

"""Routing and failover, with workers that the test plays."""

import queue
from contextlib import ExitStack
from dataclasses import replace

import pytest

from spanwise import SpanwiseError
from spanwise.config import LoadOptions, SamplingParams
from spanwise.distributed.launch import running_engine
from spanwise.distributed.replicas import routing
from spanwise.engine import client
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Failed, Fingerprint, Finished, ModelInfo, Started
from spanwise.engine.request import Message, PoolingRequest, Request
from spanwise.findings import Finding
from spanwise.planning.plan import Replica

SYSTEM = "You are an agent, with these rules. " * 500
DONE, BROKEN = Finished("stop", 1, 1), Failed((Finding("gpu-missing", "there is no GPU 1."),))


def chat(*turns, system=SYSTEM, **fields):
    messages = [Message.of("system", system), *(Message.of("user", turn * 400) for turn in turns)]
    return Request(tuple(messages), SamplingParams(), **fields)


def text(prompt):
    return Request(prompt, SamplingParams())


class Worker:
    """In place of a child process."""

    def __init__(self, config):
        self.config, self.requests, self._events, self._is_taken = config, {}, queue.Queue(), False

    def say(self, event, request_id=None):
        """Returns when the client has dealt with it."""
        if isinstance(event, Finished):
            del self.requests[request_id]
        self._events.put([(request_id, event)])
        self._events.join()

    def load(self, context=1000, files="same"):
        self.say(Fingerprint(files))
        self.say(ModelInfo(f"float32 on GPU {self.config.options.gpus[0]}", context))

    def finish_all(self):
        for request_id in list(self.requests):
            self.say(DONE, request_id)

    def send(self, message):
        request_id, request = message
        if request:
            self.requests[request_id] = request
        else:
            del self.requests[request_id]

    def receive(self, timeout):
        self._acknowledge()
        if (message := self._events.get()) is None:
            raise EOFError
        self._is_taken = True
        return message

    def stop(self):
        self._events.put(None)
        return -9

    def _acknowledge(self):
        if self._is_taken:
            self._is_taken = False
            self._events.task_done()

    def say_last(self, event):
        """An event after which the client may stop listening."""
        self._events.put([(None, event)])


class Replicas:
    def __init__(self, stack, started, speeds, options):
        dealt = tuple(Replica({"gpus": [gpu]}, speed) for gpu, speed in enumerate(speeds))
        config = EngineConfig("model", LoadOptions.of(replicas=len(speeds), **options), replicas=dealt)
        self._started, self.notes = started, queue.SimpleQueue()
        self.engine = stack.enter_context(running_engine(config, self.notes.put, start=object()))
        self.workers = [started.get() for _ in speeds]

    def ask(self, request):
        """The number of the replica that it went to."""
        before = [len(worker.requests) for worker in self.workers]
        self.engine.submit(request, lambda event: None)
        return next(at for at, worker in enumerate(self.workers) if len(worker.requests) > before[at])

    def kill(self, number):
        """Returns when its next worker has been started."""
        self.workers[number].stop()
        self.workers[number] = self._started.get()


@pytest.fixture
def start(monkeypatch):
    started = queue.SimpleQueue()

    def child(function, config, start):
        started.put(worker := Worker(config))
        return worker

    def start(speeds=(1, 1), loads=True, **options):
        replicas = Replicas(stack, started, speeds, options)
        for worker in replicas.workers * loads:
            worker.load()
        return replicas

    monkeypatch.setattr(client, "ChildProcess", child)
    with ExitStack() as stack:
        yield start


def test_it_is_ready_when_all_are_and_serves_what_all_hold(start):
    replicas = start(loads=False, host_cache="8GiB")
    first, second = replicas.workers
    first.load(context=4000)
    assert not replicas.engine.ready
    second.load(context=3000)
    assert replicas.engine.wait_until_ready().served_context == 3000
    replicas.ask(text("Hi"))
    assert first.requests[0].context == 3000
    assert (second.config.options.host_cache, second.config.host_sharers) == (4 * 2**30, 2)


def test_one_that_does_not_load_fails_the_launch(start):
    replicas = start(loads=False)
    replicas.workers[1].say_last(BROKEN)
    with pytest.raises(SpanwiseError, match="replica 1: there is no GPU 1"):
        replicas.engine.wait_until_ready()


def test_replicas_of_different_files_are_refused(start):
    replicas = start(loads=False)
    replicas.workers[0].load()
    replicas.workers[1].say(Fingerprint("newer"))
    replicas.workers[1].say_last(ModelInfo("float32 on GPU 1", 1000))
    with pytest.raises(SpanwiseError, match="changed while its replicas were loading"):
        replicas.engine.wait_until_ready()


def test_agents_that_share_a_system_prompt_spread_out_and_each_stays_with_its_cache(start):
    replicas = start((1, 1, 1))
    homes = {name: replicas.ask(chat(name)) for name in "abcdefghijkl"}
    assert sorted(homes.values()) == [0] * 4 + [1] * 4 + [2] * 4
    for turns in range(1, 4):
        for worker in replicas.workers:
            for request_id in worker.requests:
                worker.say(Started(), request_id)
        for worker in replicas.workers:
            worker.finish_all()
        assert {name: replicas.ask(chat(name, *"xyz"[:turns])) for name in sorted(homes, key=homes.get)} == homes


@pytest.mark.parametrize(("others", "expected"), [(4, 0), (5, 1)])
def test_a_conversation_leaves_a_replica_that_is_much_busier(start, others, expected):
    replicas = start()
    assert replicas.ask(chat("a")) == 0
    replicas.workers[0].finish_all()
    assert replicas.ask(PoolingRequest(("text",) * others)) == 0
    assert replicas.ask(chat("a", "b")) == expected


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        (chat("a"), chat("a", "b"), chat("a", cache_salt="mine")),
        (chat("a"), chat("b"), chat("a", template_arguments={"tools": [{"name": "tide"}]})),
        (text(SYSTEM), text(SYSTEM + "More."), text("A" + SYSTEM)),
        (text([*range(300)]), text([*range(400)]), text([*range(1, 300)])),
        tuple(
            replace(text(""), prompt=(Message.of("user", question, [picture]),))
            for question, picture in (("What?", b"red"), ("Why?", b"red"), ("What?", b"blue"))
        ),
    ],
    ids=["salt", "tools", "text", "ids", "picture"],
)
def test_what_counts_as_the_same_prefix(start, first, same, other):
    replicas = start()
    assert [replicas.ask(each) for each in (first, same)] == [0, 0]
    replicas.workers[0].finish_all()
    assert [replicas.ask(each) for each in (first, other)] == [0, 1]


def test_the_index_is_bounded_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(routing, "_MOST_BLOCKS", 300)
    index, prompts = routing.PrefixIndex(), [routing.blocks_of(text(letter * 2**22)) for letter in "abc"]
    assert len(prompts[0]) < 200
    for blocks in prompts:
        index.add(blocks)
    oldest, older, newest = (index.match(blocks)[0] for blocks in prompts)
    assert 0 == oldest < older < newest == 2**22


def test_a_faster_replica_gets_more(start):
    replicas = start((1 / 3, 1))
    assert sum(replicas.ask(text(f"{number}")) for number in range(20)) == 15


def test_a_replica_that_runs_out_of_work_takes_what_waits_elsewhere(start):
    replicas = start()
    for number in range(24):
        replicas.ask(text(f"{number}"))
    slow, fast = replicas.workers
    slow.say(Started(), 0)
    while fast.requests:
        fast.finish_all()
    assert list(slow.requests) == [0]


def test_requests_that_had_not_begun_move_over_and_the_replica_comes_back(start):
    replicas, running, waiting = start(), [], []
    replicas.engine.submit(chat("a"), running.append)
    replicas.engine.submit(chat("b"), waiting.append)
    for event, request_id in ((Accepted(), 0), (Accepted(), 1), (Started(), 0)):
        replicas.workers[0].say(event, request_id)
    replicas.kill(0)
    assert running[-1].lost
    assert replicas.notes.get().message.startswith("replica 0: the model's process ended")
    assert (replicas.engine.ready, replicas.engine.restarts) == (True, 1)
    for event in (Accepted(), Started(), DONE):
        replicas.workers[1].say(event, 0)
    assert (waiting, waiting[-1].replica) == ([Accepted(), Started(), DONE], 1)
    replicas.workers[0].load()
    assert [replicas.ask(chat("a", "c")), replicas.ask(text("Hi"))] == [1, 0]  # its prefix cache is gone


def test_requests_wait_while_all_are_down_and_can_be_cancelled(start):
    replicas = start()
    replicas.kill(0)
    replicas.kill(1)
    cancel, _ = (replicas.engine.submit(text(prompt), print) for prompt in "ab")
    assert (replicas.engine.ready, replicas.engine.request_counts()) == (False, (0, 2))
    cancel()
    replicas.workers[1].load()
    assert [each.prompt for each in replicas.workers[1].requests.values()] == ["b"]


def test_a_request_that_kills_two_replicas_is_not_sent_to_a_third(start):
    replicas, events = start((1, 1, 1)), []
    replicas.engine.submit(text("poison"), events.append)
    replicas.kill(0)
    replicas.kill(1)
    assert "this request has brought" in events[0].findings[0].message
    assert not replicas.workers[2].requests


def test_one_that_fails_for_good_is_reported_and_the_last_fails_the_model(start):
    replicas, events = start(), queue.SimpleQueue()
    replicas.engine.submit(text("Hi"), events.put)
    replicas.workers[0].say_last(BROKEN)
    replicas.engine.replicas[0].wait_until_ended()
    assert "replica 0 stays down, which leaves 1 of 2" in replicas.notes.get().message
    assert (replicas.engine.failure, len(replicas.workers[1].requests)) == (None, 1)
    replicas.workers[1].say_last(BROKEN)
    assert events.get() is replicas.engine.failure
    replicas.engine.wait_until_ended()

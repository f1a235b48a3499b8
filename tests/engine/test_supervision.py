"""The client against workers that misbehave. Each is a function here, which a child process runs."""

import os
import queue
import resource
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from spanwise import SpanwiseError
from spanwise.batch.rows import row_of
from spanwise.batch.runner import outcomes
from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine import client
from spanwise.engine.config import EngineConfig, Rank
from spanwise.engine.events import Accepted, Failed, Finished, ModelInfo, Progress, Proving, Started
from spanwise.engine.recovery import Blame
from spanwise.engine.request import Request

PACKED, PAGED_0, PAGED_1 = ("a product", "cuda:0"), ("paged attention", "cuda:0"), ("paged attention", "cuda:1")


def requests_of(channel):
    channel.send([(None, ModelInfo("nowhere", 100, 0, False, False))])
    while True:
        yield channel.receive()


def stuck_in_a_step(channel, config):
    for number, _ in requests_of(channel):
        channel.send([(number, Accepted())])


def stuck_in_loading(channel, config):
    channel.send([(None, Progress("loading"))])
    time.sleep(600)


def dies_as_it_reads(channel, config):
    for number, request in requests_of(channel):
        if request.prompt == "poison":
            os._exit(1)
        channel.send([(number, Accepted()), (number, Finished("stop", 1, 1))])


def dies_in_a_step(channel, config):
    """It has all of the first three rows in one batch."""
    batch = []
    for number, request in requests_of(channel):
        channel.send([(number, Accepted()), (number, Started())])
        batch.append(request.prompt)
        if config.restarted or len(batch) == 3:
            if "poison" in batch:
                os._exit(1)
            channel.send([(number, Finished("stop", 1, 1))])


def proves_and_dies(channel, config):
    """The model's name says when the first worker gets which signal. It has the paths that aren't barred."""
    when, name = config.model.split()
    paths = [path for path in (PACKED, PAGED_0, PAGED_1) if path not in config.barred]

    def die(now):
        if when == now and not (config.barred or config.restarted):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.Signals[name])

    for path in paths:
        channel.send([(None, Proving(frozenset([path])))])
        die(path[1])
        channel.send([(None, Proving(frozenset()))])
    channel.send([(None, ModelInfo("nowhere", 100, 0, False, False, frozenset(paths)))])
    number, _ = channel.receive()
    die("later")
    channel.send([(number, Finished("stop", 1, 1))])
    channel.receive()


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)

    def start(worker, model="model", **settings):
        config = EngineConfig(model, LoadOptions(), worker=f"test_supervision:{worker.__name__}", **settings)
        return closing(client.EngineClient(config, lambda finding: None))

    return start


def test_traffic_does_not_hide_a_stuck_step(start):
    with start(stuck_in_a_step, hang_timeout=1) as engine:
        engine.wait_until_ready()
        for _ in range(100):
            engine.submit(Request("Hi", SamplingParams()), lambda event: None)
            time.sleep(0.1 * (not engine.restarts))
        assert "hung" in engine.notes[0].message


def test_a_rank_that_stands_still_as_it_loads(start, monkeypatch):
    monkeypatch.setattr(client, "RANK_TIMEOUT", 0)
    with (
        start(stuck_in_loading, hang_timeout=0.5, rank=Rank(1, 2, 1, 2, "store")) as engine,
        pytest.raises(SpanwiseError, match="rank 1 hung: its loading"),
    ):
        engine.wait_until_ready()
    engine.follow_progress((told := []).append)  # however late
    assert told == [Progress("loading")]


def test_closing_ends_every_wait(start):
    events = queue.SimpleQueue()
    with start(stuck_in_loading) as engine:
        engine.submit(Request("Early", SamplingParams()), events.put)
    engine.submit(Request("Late", SamplingParams()), events.put)
    assert [events.get_nowait().findings[0].cause for _ in range(2)] == ["model-stopped"] * 2
    for wait in (engine.wait_until_ready, engine.wait_for_fingerprint):
        with pytest.raises(SpanwiseError, match="was closed"):
            wait()
    assert engine.failure is None


def test_a_request_that_kills_two_workers_is_named(start):
    with start(dies_as_it_reads) as engine:
        poison, other = queue.SimpleQueue(), queue.SimpleQueue()
        engine.submit(Request("poison", SamplingParams()), poison.put)
        engine.submit(Request("Hi", SamplingParams()), other.put)
        assert [type(other.get()) for _ in range(2)] == [Accepted, Finished]
        failure = poison.get()
        assert (type(failure), failure.lost, engine.restarts) == (Failed, False, 2)
        assert "this request has brought" in failure.findings[0].message


def test_a_row_that_kills_its_batch_fails_alone(start):
    rows = [row_of(number, prompt) for number, prompt in enumerate(["A", "poison", "B"])]
    with start(dies_in_a_step) as engine:
        results = {row.fields: outcome for row, outcome in outcomes(engine, rows, SamplingParams(), Path())}
    assert {prompt: "error" in outcome for prompt, outcome in results.items()} == {
        "A": False,
        "poison": True,
        "B": False,
    }
    assert "this request has brought" in results["poison"]["error"]["message"]


@pytest.mark.parametrize(
    ("death", "barred"),
    [("cuda:1 SIGSEGV", {PAGED_1}), ("later SIGKILL", set()), ("later SIGTERM", set()), ("later SIGSEGV", set())],
)
def test_the_next_worker_lacks_only_the_path_whose_proof_crashed(start, death, barred):
    with start(proves_and_dies, death) as engine:
        events = queue.SimpleQueue()
        engine.submit(Request("Hi", SamplingParams()), events.put)
        assert isinstance(events.get(), Finished)
        assert (engine.restarts, engine.model_info.fast_paths) == (1, {PACKED, PAGED_0, PAGED_1} - barred)
        assert ("without paged attention on cuda:1" in engine.notes[0].message) == bool(barred)


def test_a_kill_during_a_proof_is_not_the_paths_fault(start):
    with start(proves_and_dies, "cuda:1 SIGKILL") as engine, pytest.raises(SpanwiseError, match="status -9"):
        engine.wait_until_ready()


def after_proofs():
    blame = Blame()
    for paths in ([PACKED], [PAGED_0], [PAGED_1], []):
        blame.note(Proving(frozenset(paths)))
    return blame


def test_after_faults_each_path_is_left_out_in_turn_and_comes_back_if_that_did_not_help():
    blame, barred = after_proofs(), []
    for _ in range(4):
        blame.assign("gpu-fault", has_loaded=True)
        barred.append(blame.barred)
    assert barred == [{PAGED_0, PAGED_1}, {PACKED}, {PACKED, PAGED_0, PAGED_1}, set()]


@pytest.mark.parametrize(
    ("crashes", "has_loaded", "barred"),
    [
        (["other", None] * 3, True, set()),
        (["host-fault"] * 2, True, {PAGED_0, PAGED_1}),
        (["host-fault"], False, {PAGED_0, PAGED_1}),
    ],
)
def test_what_counts_against_a_path_outside_its_proof(crashes, has_loaded, barred):
    blame = after_proofs()
    for crash in crashes:
        blame.assign(crash, has_loaded)
    assert blame.barred == barred

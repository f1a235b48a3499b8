"""Engines in worker processes: a pipeline, and a worker that loses its CUDA context."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from gpu.answers import assert_right, mixed_requests, request_of
from gpu.engines import config_of, fast_path_notes, fast_paths_of
from gpu.workers import FATAL_SEED, REPLAYED, answers_from
from spanwise.engine.client import EngineClient
from spanwise.engine.config import Rank
from spanwise.engine.events import Failed
from spanwise.utils.fork_server import fork_server

pytestmark = pytest.mark.gpu


def test_two_stages_on_one_card(cards, folder_of, best_dtype, tmp_path, monkeypatch, remark):
    """Each rank is told that it is alone on its machine, so both take the card."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config = replace(config_of(folder_of("dense"), dtype=best_dtype), worker="gpu.workers:rank_that_tells_of_replays")
    notes, requests = ([], []), mixed_requests()
    with ExitStack() as stack:
        ranks = [replace(config, rank=Rank(number, 2, 0, 1, str(tmp_path / "store"))) for number in range(2)]
        leader, _ = (
            stack.enter_context(closing(EngineClient(rank, own.append))) for rank, own in zip(ranks, notes, strict=True)
        )
        info = leader.wait_until_ready()
        at_first = [own.count(REPLAYED) for own in notes]
        assert_right(answers_from(leader, requests), folder_of("dense"), best_dtype, remark)
        assert leader.restarts == 0
    assert fast_path_notes([*notes[0], *notes[1]]) == []
    assert fast_paths_of(cards[0]) <= info.fast_paths
    steps = max(request.sampling.max_new_tokens for request in requests) - 1
    assert all(own.count(REPLAYED) - before >= steps for own, before in zip(notes, at_first, strict=True))


def test_recovery_from_a_device_side_assert(folder_of, best_dtype, remark, tmp_path, monkeypatch, capfd):
    """As in a server: both workers are forked, and the second captures most of its graphs among running answers."""
    monkeypatch.setenv("SPANWISE_CACHE", str(tmp_path))
    config, notes = replace(config_of(folder_of("dense"), dtype=best_dtype), worker="gpu.workers:tripping"), []
    with fork_server(["gpu.workers"]) as fork, closing(EngineClient(config, notes.append, fork)) as client:
        fast_paths = client.wait_until_ready().fast_paths
        [lost] = answers_from(client, [request_of(5, 200, seed=FATAL_SEED)])
        assert isinstance(failure := lost.events[-1], Failed)
        assert (failure.findings[0].cause, failure.lost) == ("device-assert", True), failure
        assert_right(answers_from(client, mixed_requests()), folder_of("dense"), best_dtype, remark)
        assert client.restarts == 1, notes
        assert client.model_info.fast_paths == fast_paths  # an assert is no evidence against them
    assert fast_path_notes(notes) == []
    assert "imports them again" not in capfd.readouterr().err

"""Replicas in real processes, on simulated cards."""

import json
import re

import pytest

import spanwise
import tiny
from spanwise.config import SamplingParams
from spanwise.engine.request import Request, within_context
from spanwise.planning.plan import Replica
from spanwise.server.launching.launcher import Launch
from spanwise.server.launching.settings import LaunchSettings
from support.launchers import pretending
from support.llm_engines import answers_to, started
from support.servers import serving, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "llama", tiny.tiny_model(num_hidden_layers=1))


@pytest.mark.slow
def test_a_replica_is_killed_and_the_other_gives_the_same_answers(folder):
    def ask():
        reply = server.client.completions.create(model="model", prompt="The tide. " * 10, max_tokens=4, temperature=0)
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens > 0

    def replicas():
        return server.call("/health").json()["replicas"]

    with serving(folder, "--replicas", "2", "--simulate", "2xT4", "--fault", "peer-zeros", "--enforce-eager") as server:
        assert server.entry("model")["placement"] == "float32 as 2 replicas (on GPU 0; on GPU 1)"
        assert server.call("/v1/models/model").json()["replica"] == 2
        answer, _ = ask()
        assert ask() == (answer, True)
        server.workers[0].kill()
        wait_for(lambda: server.metric("worker_restarts"))
        assert ask() == (answer, False)
        wait_for(lambda: replicas() == ["ready", "ready"])
        assert server.metric('replica_worker_restarts{replica="0"}') == 1
        assert server.metric('replica_answers_total{replica="0"}') >= 2
        assert re.findall(r"status=200 .*replica=(\d)", server.log.read_text())[:2] == ["0", "0"]


def test_a_roomier_replica_keeps_to_the_context_that_all_hold(folder):
    requests = [within_context(Request("a" * length, SamplingParams(None, ignore_eos=True)), 32) for length in (28, 40)]
    cut_off, refused = answers_to(started(str(folder), context=64, enforce_eager=True), requests)
    assert (cut_off.ending.reason, cut_off.ending.new_tokens) == ("context", 4)
    assert "the context holds 32" in refused.ending.findings[0].message


def test_a_launch_claims_the_cards_of_all_its_replicas_and_hands_on_the_deal(folder):
    with spanwise.simulate("3xT4"), pretending(folder.parent) as launcher:
        launcher.try_launch(launcher.catalog.listing("llama"), Launch(LaunchSettings(replicas=2, gpus=[2, 1])))
        assert [bool(gpu["claims"]) for gpu in launcher.gpus()] == [False, True, True]
        config = launcher.launches["llama"].served_model.engine.config
        assert config.replicas == (Replica({"gpus": [2]}), Replica({"gpus": [1]}))
    assert json.loads((folder.parent / "state.json").read_text())["launches"][0]["place"]["gpus"] == [2, 1]

"""The launcher with real plans, and engines that only pretend to run."""

import json
import os
import shutil
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import pytest

import spanwise
from spanwise.config import LoadOptions
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig
from spanwise.findings import refusal
from spanwise.server import launches
from spanwise.server.launching import state
from spanwise.server.launching.budget import claim_of
from spanwise.server.launching.launcher import Launch
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.served_model import ServedModel
from support.launchers import pretending
from support.servers import wait_for


@pytest.fixture
def server(tmp_path, llama_folder):
    """Starts a launcher on two GPUs, each with room for one model."""
    for name in "abc":
        shutil.copytree(llama_folder, tmp_path / name)
    with spanwise.simulate("2xT4"):
        yield partial(pretending, tmp_path, max_memory="600MiB")


def launch(launcher, uid, **settings):
    assert not launcher.try_launch(launcher.catalog.listing(uid), Launch(LaunchSettings(**settings)))


def claims(launcher):
    return {uid: not each.failed and claim_of(each.plan) for uid, each in launcher.launches.items()}


@pytest.mark.parametrize("has_places", [True, False])
def test_what_ran_together_comes_back_together(server, tmp_path, has_places):
    with server() as launcher:
        launch(launcher, "a")
        launch(launcher, "b")
        launcher.stop("a")
        launch(launcher, "c", gpus=[0])
        before = claims(launcher)
    assert {uid: list(claim) for uid, claim in before.items()} == {"b": [1], "c": [0]}
    kept = json.loads((tmp_path / "state.json").read_text())
    for each in kept["launches"]:
        each.pop("settings" if has_places else "place")
        each.setdefault("settings", {})
    (tmp_path / "state.json").write_text(json.dumps(kept))
    with server() as launcher:
        assert claims(launcher) == before


def test_a_stop_on_a_full_disk_is_recorded_later(server, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_RETRY_SECONDS", 0.01)
    with server() as launcher:
        launch(launcher, "a")
        with monkeypatch.context() as disk:
            disk.setattr(state, "write_text", Mock(side_effect=refusal("usage", "No space left on device.")))
            with pytest.raises(spanwise.SpanwiseError, match="No space"):
                launcher.stop("a")
        wait_for(lambda: json.loads((tmp_path / "state.json").read_text())["launches"] == [], seconds=20)


DIES_ONCE = """
from spanwise.engine.events import ModelInfo

def main(channel, config):
    channel.send([(None, ModelInfo("on the CPU", 8, 0, True, False))])
    if config.restarted:
        channel.receive()
"""


def test_a_model_that_has_recovered_no_longer_says_that_it_is_loading(tmp_path, monkeypatch):
    (tmp_path / "dies_once.py").write_text(DIES_ONCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with closing(EngineClient(EngineConfig("", LoadOptions(), worker="dies_once:main"), Mock())) as engine:
        wait_for(lambda: engine.restarts and engine.ready, seconds=60)
        [entry] = launches.models(Mock(launcher=None, registry=[ServedModel(engine, ["a"], 1)]))["models"]
    assert [each["message"].splitlines()[-1] for each in entry["findings"]] == ["The model was restarted."]

"""Where launches go and what they claim, with real plans."""

import json
import shutil

import pytest
import torch

import spanwise
import tiny
from spanwise.server.launching.launcher import Launch
from spanwise.server.launching.placing import ON_DEMAND_CONTEXT
from spanwise.server.launching.settings import LaunchSettings
from support.launchers import pretending


@pytest.fixture
def models(tmp_path, llama_folder):
    for name in "abc":
        shutil.copytree(llama_folder, tmp_path / name)
    return tmp_path


def launch(launcher, uid, on_demand=False, **settings):
    """Returns the models that are in its way."""
    wanted = Launch(LaunchSettings(**settings), on_demand)
    return launcher.try_launch(launcher.catalog.listing(uid), wanted, [*launcher.loaded_on_demand])


def config_of(launcher, uid):
    return launcher.launches[uid].served_model.engine.config


def test_a_model_that_was_launched_by_hand_is_named_where_it_is_in_the_way(models):
    with spanwise.simulate("2xT4"), pretending(models, max_memory="600MiB") as launcher:
        launch(launcher, "a", gpus=[1])
        launch(launcher, "b", on_demand=True)
        plan = launcher.plan("c", LaunchSettings(gpus=[1]))
        [error] = plan["findings"]
        assert "on GPU 1, which has 0 B left" in error["message"]
        assert (error["fix"].split(";")[0], plan["gpus"][0]["available"]) == ("stop a", 0)
        assert plan["remedies"][0]["options"] == {"gpus": [0]}
        assert not any(remedy["new_gpus"] for remedy in plan["remedies"])
        assert launch(launcher, "c") == ["b"]


def test_memory_that_a_model_holds_counts_as_free_once_it_would_be_unloaded(models):
    """The driver's count of free memory drops as a model loads."""
    with spanwise.simulate("T4:8MiB"), pretending(models) as launcher:
        launch(launcher, "a", on_demand=True)
        held = torch.empty(7_200_000, dtype=torch.uint8, device="cuda")
        assert launcher.gpus()[0]["available"] < launcher.launches["a"].plan["gpus"][0]["weights"]
        assert launch(launcher, "b", on_demand=True) == ["a"]
        del held


def test_a_gpu_that_holds_nothing_is_not_claimed(tmp_path):
    tiny.save(tmp_path / "a")
    with spanwise.simulate("12xT4"), pretending(tmp_path) as launcher:
        launch(launcher, "a", gpus="all")
        holders = {gpu["index"] for gpu in launcher.launches["a"].plan["gpus"] if gpu["weights"]}
        assert 0 < len(holders) < 12
        assert {gpu["index"] for gpu in launcher.gpus() if gpu["claims"]} == holders
        assert set(config_of(launcher, "a").options.gpus) == holders


def test_on_demand_a_model_gets_an_agent_s_context_and_keeps_its_dtype(models):
    for name in "ab":
        config = json.loads((models / name / "config.json").read_text())
        config |= {"max_position_embeddings": 100_000, "dtype": "bfloat16"}
        (models / name / "config.json").write_text(json.dumps(config))
    with spanwise.simulate("RTX3090,T4"), pretending(models, max_memory="900MiB") as launcher:
        launch(launcher, "a", on_demand=True)
        assert config_of(launcher, "a").options.requested_context == ON_DEMAND_CONTEXT
        assert launcher.launches["a"].plan["dtype"] == "bfloat16"
        assert launch(launcher, "b", on_demand=True) == ["a"]  # the T4 is free, but would compute in float16


def test_a_launch_takes_the_options_of_serve(models):
    with spanwise.simulate("3xT4"), pretending(models, gpus=[1, 2]) as launcher:
        launch(launcher, "a", speculate="b", attention="eager", enforce_eager=True, hang_timeout=9.0, tokenizer="c")
        config = config_of(launcher, "a")
        assert (config.options.draft_model, config.options.tokenizer) == (str(models / "b"), str(models / "c"))
        assert (config.options.attention, config.options.enforce_eager, config.hang_timeout) == ("eager", True, 9)
        assert launcher.launches["a"].plan["gpus"][0]["draft"]

        launch(launcher, "b", stages=2, speculate="ngram")
        assert (config_of(launcher, "b").stages, config_of(launcher, "b").options.gpus) == (2, [1, 2])
        assert all("b" in gpu["claims"] for gpu in launcher.gpus())

        assert not launcher.plan("c", LaunchSettings(max_memory="100KiB"))["fits"]
        for setting in ("speculate", "adapter", "tokenizer"):
            with pytest.raises(spanwise.SpanwiseError, match=f"{setting} must be the uid"):
                launch(launcher, "c", **{setting: str(models / "a")})


def test_without_gpus_the_host_s_memory_is_shared(models):
    weights = (models / "a" / "model.safetensors").stat().st_size
    with pretending(models, max_memory={"cpu": weights * 5 // 2}) as launcher:
        assert [launch(launcher, uid, on_demand=True) for uid in "abc"] == [[], [], ["a"]]

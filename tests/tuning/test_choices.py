"""When a remembered layout is used."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import spanwise
from spanwise.cli.engine_flags import with_stages
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.server.launching.launcher import Launch
from spanwise.server.launching.settings import LaunchSettings
from spanwise.tuning import choices, survey
from spanwise.tuning.choices import Choice, Layout, choices_for, options_that_matter, remember
from spanwise.tuning.lookup import look_up, with_tuned_layout
from spanwise.utils import memo
from support.launchers import pretending

pytestmark = pytest.mark.usefixtures("store", "no_children")

STAGES = Layout("2 stages", {"tensor_parallel": 1, "replicas": 1}, 2, 1, None)
REPLICAS = Layout("2 replicas", {"tensor_parallel": 1, "replicas": 2, "gpus": [0, 1]}, 1, 2, None)


def config_of(model, **options):
    return EngineConfig(model, LoadOptions.of(**options))


def choose(model, layout=STAGES, users=16, **options):
    survey.identify((sent := []).append, None, config := config_of(model, **options))
    remember(model, Choice(sent[0], options_that_matter(config), users, layout))


def test_a_choice_follows_its_files_and_the_options_that_matter(model, monkeypatch):
    choose(model, dtype="float32")
    monkeypatch.chdir(Path(model).parent)
    tuned = look_up(config_of("./a", dtype="fp32", context=100, images=2), None)
    assert (tuned.config.stages, tuned.config.options.requested_context) == (2, 100)
    assert "other options" in look_up(config_of(model, dtype="float32", quantize="4bit"), None).note.message
    shutil.copy("a/model.safetensors", "copy")
    Path("copy").replace("a/model.safetensors")
    tuned = look_up(config := config_of(model, dtype="float32"), None)
    assert tuned.config == config
    assert "files have changed" in tuned.note.message


def test_a_choice_on_simulated_cards_never_applies_to_real_ones_of_the_same_name(model, monkeypatch):
    with spanwise.simulate("2xT4"):
        with monkeypatch.context() as patch:
            patch.setattr(memo, "_apart", "as a simulation's child process is")
            choose(model)
            assert look_up(config_of(model), None).choice
        assert "other hardware" in look_up(config_of(model), None).note.message
        choose(model)
    with spanwise.simulate("2xA40"):
        assert not look_up(config_of(model), None).choice


@pytest.mark.parametrize("given", [{"tensor_parallel": 1}, {"replicas": 1}, {"stages": 1}, {"stages": 3}])
def test_a_layout_that_the_user_asks_for_comes_first(model, given):
    choose(model)
    config = with_stages(config_of(model), given["stages"]) if "stages" in given else config_of(model, **given)
    assert with_tuned_layout(config, pytest.fail) == config


def test_there_is_a_choice_for_one_user_and_one_for_many(model):
    choose(model, replace(STAGES, stages=3), users=4)
    choose(model, users=16)
    choose(model, replace(STAGES, changes={}, stages=1), users=1)
    stages = [look_up(config_of(model), None, each).config.stages for each in ("many users", "one user", "any")]
    assert (stages, len(choices_for(model))) == ([2, 1, 1], 2)


def test_a_damaged_file_or_one_of_another_version_is_ignored(model, store, monkeypatch):
    choose(model)
    [file] = store.iterdir()
    text = file.read_text()
    for damaged in (text[:-9], text.replace('"stages":2', '"stages":3'), "[]"):
        file.write_text(damaged)
        assert with_tuned_layout(config := config_of(model), pytest.fail) == config
    choose(model)
    assert choices_for(model)
    monkeypatch.setattr(choices, "_VERSION", 2)
    assert not choices_for(model)


def test_a_layout_that_no_longer_fits_gives_way_to_the_default(model):
    with spanwise.simulate("2xT4"):
        choose(model, REPLICAS)
        config = config_of(model, context=64, max_memory={0: "1GiB", 1: "1KiB"})
        assert with_tuned_layout(config, (notes := []).append) == config
    assert "chose 2 replicas, but that isn't used now" in notes[0].message


def test_a_launch_has_the_tuned_layout_unless_that_would_unload_another_model(model, capsys):
    def load(uid, on_demand=True):
        wanted = Launch(LaunchSettings(context=64), on_demand)
        assert not launcher.try_launch(launcher.catalog.listing(uid), wanted, [*launcher.loaded_on_demand])
        return launcher.launches[uid].served_model.engine.config.options.replica_count

    root = shutil.copytree(model, Path(model).with_name("b")).parent
    with spanwise.simulate("2xT4"), pretending(root, max_memory="600MiB") as launcher:
        choose(model, REPLICAS)
        assert load("a", on_demand=False) == 2
        assert "a: using 2 replicas" in capsys.readouterr().err
        launcher.stop("a")
        assert (load("b"), load("a")) == (1, 1)
        assert "it would unload b" in launcher.launches["a"].plan["findings"][-1]["message"]

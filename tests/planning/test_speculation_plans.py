"""What the engine's plans decide about speculation, what they budget for it, and what they say."""

import json
import shutil

import pytest
from rich.console import Console

import spanwise
from spanwise.cli.plan_table import plan_table
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.server.launching.placing import Placement
from spanwise.server.launching.settings import LaunchSettings, default_settings
from spanwise.worker import step_graphs
from support.assistants import saved_pair
from support.mtp import tiny_with_head
from support.tight import engine_plan, read_whole_context

CONTEXT = 256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its embedding is tied, so that no plan makes room by leaving that in host memory."""
    return tiny_with_head(tmp_path_factory.mktemp("mtp"), max_position_embeddings=2**17, tie_word_embeddings=True)


@pytest.fixture
def _one_card():
    with spanwise.simulate("A40"):
        yield


def test_ranks_that_share_the_processor_use_the_head_unasked(folder):
    plan = engine_plan(folder, context=CONTEXT, tensor_parallel=2, device_map="cpu")
    assert (len(plan.ranks), plan.speculation) == (2, "mtp")


@pytest.mark.usefixtures("_one_card")
def test_the_head_is_used_unasked_only_if_the_requested_context_still_fits(folder):
    drafting = engine_plan(folder, context=CONTEXT)
    limit, speed = drafting.gpus[0].needed - 1, drafting.speed
    assert (drafting.speculation, speed.acceptance_rate, speed.speculative_decode > 0) == ("mtp", 0.75, True)
    with (console := Console(width=200)).capture() as table:
        console.print(plan_table(drafting))
    assert "--speculate none turns it off" in table.get()
    assert "estimated likewise, if 75% of the draft tokens are accepted" in table.get()

    plain = engine_plan(folder, context=CONTEXT, max_memory=limit)
    assert (plain.fits, plain.speculation, plain.gpus[0].draft, plain.findings) == (True, None, 0, drafting.findings)
    assert plain.reasons["speculation"].startswith("the MTP head would need 1 B more at 256 tokens")
    placement = Placement(EngineConfig(str(folder), LoadOptions()), json.loads(json.dumps(plain.as_dict())), {})
    assert placement.pinned.options.speculate == "none"


@pytest.mark.usefixtures("_one_card")
def test_a_head_that_was_asked_for_and_doesnt_fit_has_a_remedy(folder):
    options = {"context": 128, "dtype": "bfloat16"}
    limit = engine_plan(folder, speculate="none", **options).gpus[0].needed
    plan = engine_plan(folder, max_memory=limit, speculate="mtp", **options)
    assert (plan.fits, plan.remedies[0].text) == (False, "--speculate none")
    assert "MTP head" in plan.findings[0].message


@pytest.mark.usefixtures("_one_card")
def test_with_no_requested_context_the_head_may_shorten_only_a_long_one(folder):
    [gpu] = engine_plan(folder, context=20_000, speculate="none").gpus
    short, long = (engine_plan(folder, max_memory=times * gpu.needed) for times in (1, 3))
    assert (short.speculation, short.longest_context >= 19_000) == (None, True)
    assert f"would shorten the context from {short.longest_context:,} tokens" in short.reasons["speculation"]
    assert (long.speculation, long.longest_context >= 32_768) == ("mtp", True)
    assert "turns it off, and leaves room for" in long.reasons["speculation"]


def test_without_a_head_it_is_refused_if_asked_for_and_else_explained(folder, llama_folder, tmp_path):
    with pytest.raises(spanwise.SpanwiseError, match="can't draft with an MTP head, because it has no MTP head"):
        engine_plan(llama_folder, speculate="mtp")
    assert "speculation" not in engine_plan(llama_folder).reasons
    config = json.loads((shutil.copytree(llama_folder, tmp_path / "llama") / "config.json").read_text())
    (tmp_path / "llama/config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    plan = engine_plan(tmp_path / "llama")
    assert (plan.speculation, plan.reasons["speculation"].startswith("the MTP head can't be used")) == (None, True)
    assert (engine_plan(folder).speculation, spanwise.plan(folder).speculation) == ("mtp", None)


def test_a_head_drafts_within_its_plan(folder, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1,))
    engine, [(planned, peak)] = read_whole_context(folder, CONTEXT, card="T4", depth=3)
    [gpu], kv_cache = engine.batching.runner.ranks.plan.gpus, engine.batching.runner.kv_cache
    assert peak <= planned
    assert sum(each.nbytes for each in kv_cache.pages.values()) <= gpu.cache
    assert [note.message for note in engine.notes if note.cause != "batching"] == []


@pytest.mark.usefixtures("_one_card")
def test_an_assistant_has_no_kv_cache_of_its_own(tmp_path):
    _, assistant, _ = saved_pair(tmp_path, max_position_embeddings=4096)
    plans = [engine_plan(tmp_path / "target", context=each, speculate=tmp_path / "assistant") for each in (256, 4096)]
    short, long = (plan.gpus[0].draft for plan in plans)
    assert plans[0].speculation == "model"
    assert sum(weight.nbytes for weight in assistant.parameters()) < long <= short
    with pytest.raises(spanwise.SpanwiseError, match="can't answer by itself"):
        engine_plan(tmp_path / "assistant")


def test_a_launch_takes_the_keywords_and_is_told_no_path():
    config = EngineConfig("", LoadOptions(speculate="/models/draft"))
    for keyword in ("mtp", "ngram", "none"):
        assert LaunchSettings(speculate=keyword).applied_to(config, None).options.draft_model is None
    assert default_settings(config)["speculate"] == "draft model"

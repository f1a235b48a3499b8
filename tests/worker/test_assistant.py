"""Gemma 4's assistant drafts what it does in transformers, from the target's own pages, and changes no answer."""

import pytest
import torch
import transformers

import spanwise
from spanwise.config import LoadOptions
from spanwise.engine import scheduler
from spanwise.llm_engine import plan_engine
from spanwise.verify import logits_error
from spanwise.worker import batching, step_graphs
from spanwise.worker.speculation.assistant import AssistantDrafter
from support import shrunken
from support.assistants import SIZES, saved_pair, transformers_draft
from support.engines import TinyEngine, as_inputs, reference, text
from support.mtp_drafts import recorded_drafts, replays_drafts
from support.pictures import illustrated
from support.speculation import fixed_depth

pytestmark = pytest.mark.skipif(not hasattr(transformers, "Gemma4AssistantConfig"), reason="needs transformers 5")
SMALL = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "enable_moe_block": False}
SMALL |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 16)
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4, 16))
    monkeypatch.setattr(batching, "_EAGER_STEPS", 4)
    with fixed_depth(3):
        yield


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    return folder, *saved_pair(folder, is_clustered=True, **SMALL)[:2]


def engine_of(folder, **options):
    return TinyEngine.load(folder / "target", speculate=folder / "assistant", context=128, **options)


def check(engine, target, assistant, prompts, steps=8):
    """Returns the sequences and the drafts, all of which were right."""
    inputs = [getattr(each, "inputs", each) for each in prompts]
    pairs = zip(inputs, reference(target, prompts, steps), strict=True)
    expected = [[*each["input_ids"][0].tolist(), *logits.argmax(-1).tolist()] for each, logits in pairs]
    with recorded_drafts(expected) as drafts:
        sequences = engine.answer(prompts, steps).sequences
    assert ([sequence.tokens for sequence in sequences], engine.notes) == (expected, [])
    by_id = {sequence.id: each for sequence, each in zip(sequences, inputs, strict=True)}
    assert {draft.prompt for draft in drafts} == by_id.keys()
    for draft in drafts:
        tokens, logits = transformers_draft(target, assistant, draft.before, len(draft.tokens), by_id[draft.prompt])
        assert draft.tokens == tokens
        assert logits_error(draft.logits, logits) < 1e-3
    return sequences, drafts


def test_beyond_the_window_and_after_rejections_and_prefix_hits(pair):
    engine = engine_of(pair[0])
    (_, long), _ = check(engine, *pair[1:], text(1, 37))
    follow_ups = [as_inputs(long.tokens), as_inputs([*long.tokens[:-1], 7, 8])]
    assert [each.cached_tokens for each in check(engine, *pair[1:], follow_ups, 4)[0]] == [len(long.tokens) - 1] * 2
    assert replays_drafts(engine.batching)


def test_the_unified_model_has_the_first_draft_of_assisted_generation(tmp_path):
    target, assistant, _ = saved_pair(tmp_path, "gemma4_unified_text", **SMALL | {"num_kv_shared_layers": 0})
    [prompt], steps = text(9), []
    _, drafts = check(engine_of(tmp_path, enforce_eager=True), target, assistant, [prompt], 6)
    assistant.generation_config.num_assistant_tokens = 3
    target.register_forward_pre_hook(lambda _, args, named: steps.append(named["input_ids"][0]), with_kwargs=True)
    target.generate(**prompt, assistant_model=assistant, max_new_tokens=6, do_sample=False)
    assert drafts[0].tokens == steps[1][1:].tolist()


def test_the_query_goes_to_the_gpu_that_has_the_pages(pair, monkeypatch):
    (folder, target, assistant), forward, gathers = pair, AssistantDrafter._forward, []

    def noting_gathers(self, view, *inputs):
        view.access.kv_cache.has_gathered = False
        result = forward(self, view, *inputs)
        gathers.append(view.access.kv_cache.has_gathered)
        return result

    monkeypatch.setattr(AssistantDrafter, "_forward", noting_gathers)
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        engine = engine_of(folder, device_map={"": 0, "model.layers.1": 1, "model.layers.2": 1})
        kv_cache = engine.batching.runner.kv_cache
        assert [kv_cache.pages[layer, "keys"].get_device() for layer in (0, 1)] == [0, 1]
        check(engine, target, assistant, text(23), 10)
        assert (replays_drafts(engine.batching), rig.peer_copies) == (True, 0)
    assert set(gathers[1:]) == {False}  # the first pass compares the kernel with the layers' own attention


def test_with_an_8bit_cache(tmp_path):
    target, assistant, _ = saved_pair(tmp_path, **SMALL, head_dim=32)
    engine = engine_of(tmp_path, kv_cache="8bit")
    with recorded_drafts() as drafts:
        engine.answer(text(23), 4)
    expected = [transformers_draft(target, assistant, draft.before, 1)[1] for draft in drafts]
    first_passes = torch.cat([draft.logits[:1] for draft in drafts])
    assert 1e-4 < logits_error(first_passes, torch.cat(expected)) < 0.2


@pytest.mark.parametrize("is_apart", [True, False])
def test_with_pictures(tmp_path, is_apart):
    target, assistant, picture = saved_pair(tmp_path, "gemma4", use_bidirectional_attention="vision", **SMALL)
    engine = engine_of(tmp_path, picture=picture if is_apart else None)
    assert bool(engine.batching.pictures) == is_apart
    check(engine, target, assistant, [illustrated(target.config.image_token_id, [11, 12], picture, [13])], 5)


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("llama", {}, "shares no keys and values"),
        ("gemma4_text", SMALL | {"hidden_size": 32}, "has a hidden size of 32, not 64"),
        ("gemma4_text", SMALL | {"head_dim": 8}, "KV heads of size 8 for sliding_attention"),
    ],
)
def test_another_model_s_assistant_is_refused(pair, tmp_path, family, changes, why):
    shrunken.tiny_config(family, **SIZES | changes).save_pretrained(tmp_path)
    with pytest.raises(spanwise.SpanwiseError, match=f"is the assistant of another model.*{why}"):
        plan_engine(str(tmp_path), LoadOptions.of(speculate=pair[0] / "assistant"))


def test_an_assistant_by_itself_and_a_dflash_drafter_are_refused(pair, tmp_path):
    with pytest.raises(spanwise.SpanwiseError, match="can't answer by itself"):
        spanwise.Engine(pair[0] / "assistant")
    transformers.AutoConfig.for_model("muse_glimmer_assistant").save_pretrained(tmp_path)
    with pytest.raises(spanwise.SpanwiseError, match="is a DFlash drafter"):
        spanwise.Engine(pair[0] / "target", speculate=tmp_path)

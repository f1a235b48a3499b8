"""The engine's drafts are those of a plain evaluation of the MTP head, and no head changes an answer."""

from dataclasses import replace

import pytest
import torch

import spanwise
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.engine import scheduler
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.verify import logits_error
from spanwise.worker import batching, step_graphs
from spanwise.worker.speculation.speculator import Speculation
from support import shrunken
from support.engines import TinyEngine, as_inputs, reference, text
from support.mtp import save_with_head, tiny_base
from support.mtp_drafts import plain_logits, recorded_drafts, replays_drafts
from support.pictures import illustrated
from support.speculation import fixed_depth
from support.stages import InStages

pytestmark = pytest.mark.skipif(not TRANSFORMERS_5, reason="the families with a head need transformers 5")
STEPS = 8


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 16)
    monkeypatch.setattr(batching, "_EAGER_STEPS", 4)
    with fixed_depth(3):
        yield


def with_head(family="qwen3_5_text", **changes):
    model = tiny_base(family, eos_token_id=None, **changes)
    return model, MtpHead.for_model(model)


def engine_of(family="qwen3_5_text", changes=None, **options):
    """On the CPU. Also the same model and head again, which no engine has touched."""
    model, head = with_head(family, **changes or {})
    return TinyEngine.of(model, speculation=Speculation(head=head), **options), *with_head(family, **changes or {})


def check(engine, model, head, prompts, steps=STEPS, tolerance=1e-3, staggered=True):
    """Returns the sequences, whose answers are right, and each of whose drafts was."""
    inputs = [getattr(each, "inputs", each) for each in prompts]
    pairs = zip(inputs, reference(model, prompts, steps), strict=True)
    expected = [[*each["input_ids"][0].tolist(), *logits.argmax(-1).tolist()] for each, logits in pairs]
    with recorded_drafts(expected) as drafts:
        sequences = engine.answer(prompts, steps, staggered).sequences
    assert ([sequence.tokens for sequence in sequences], engine.notes) == (expected, [])
    by_id = {sequence.id: each for sequence, each in zip(sequences, inputs, strict=True)}
    assert {draft.prompt for draft in drafts} == by_id.keys()
    for draft in drafts:
        assert draft.tokens == draft.logits.argmax(-1).tolist()
        assert logits_error(draft.logits, plain_logits(model, head, draft, by_id[draft.prompt])) < tolerance
    return sequences


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])  # latent attention, in the padded backend
def test_after_chunks_rejections_and_prefix_hits(family):
    engine, model, head = engine_of(family)
    _, long = check(engine, model, head, text(1, 37))
    follow_ups = [as_inputs([*long.tokens[:length], 7]) for length in (len(long.tokens) - 1, 21, 32)]
    hits = [sequence.cached_tokens for sequence in check(engine, model, head, follow_ups, 3)]
    assert hits[0] >= 36
    assert family != "deepseek_v3" or hits == [len(long.tokens) - 1, 21, 32]
    assert family != "qwen3_5_text" or replays_drafts(engine.batching)


@pytest.mark.parametrize("family", ["qwen3_next", "ernie4_5_moe"])  # whose head shares the model's final norm
def test_after_preemption_and_swaps(family, monkeypatch):
    monkeypatch.setattr(scheduler, "DECODE_RESERVE", 1)
    engine, model, head = engine_of(family, host_cache="1MiB")
    budget = replace(engine.batching.budget, size=replace(engine.batching.budget.size, pages={None: 5}))
    engine.worker.batching = small = replace(engine.batching, budget=budget)
    engine.scheduler = engine.worker.new_scheduler()
    engine.core.reset(engine.scheduler)
    sequences = check(engine, model, head, text(30, 31), 8, staggered=False)
    assert any(sequence.attempt > 1 for sequence in sequences)
    assert small.runner.kv_cache.host


@pytest.mark.parametrize("is_apart", [True, False])
def test_with_pictures(is_apart):
    def build():
        model, picture = shrunken.build("qwen3_5")
        torch.manual_seed(0)
        return model, MtpHead.for_model(model), picture

    (own, own_head, picture), (model, head, _) = build(), build()
    engine = TinyEngine.of(own, 256, speculation=Speculation(head=own_head), picture=picture if is_apart else None)
    prompt = illustrated(model.config.image_token_id, [11, 12], picture, [13], picture, [14, 15, 16])
    check(engine, model, head, [prompt], 4)


def test_with_sparse_attention():
    """With fewer heads in its indexer, groups of tokens would tie at a score of 0."""
    check(*engine_of("qwen4_text", {"indexer_budget": 8, "indexer_n_heads": 16}), text(19), 5)


def test_with_an_8bit_cache():
    engine, model, head = engine_of("glm4_moe", kv_cache="8bit")
    with recorded_drafts() as drafts:
        engine.answer(text(20), 4)
    assert 1e-4 < max(logits_error(draft.logits, plain_logits(model, head, draft)) for draft in drafts) < 0.1


def test_a_verifying_step_takes_few_launches_on_two_gpus_with_a_broken_link(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))
    (own, own_head), costs = with_head(), []
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        engine = TinyEngine.of(own, contexts=1, speculation=Speculation(head=own_head.cuda()))
        engine.notes.clear()  # that it has only one answer in a step
        check(engine, *with_head(), text(5), 6)
        sequence = engine.add(*text(6), 40)
        while len(sequence.tokens) < 10:
            before = rig.launches, rig.syncs
            engine.step()
            costs.append((rig.launches - before[0], rig.syncs - before[1]))
        launches, waits = costs[-1]
        assert launches <= 100
        assert waits <= 4  # for the drafts, for each GPU's hidden states, and for the tokens
        assert (replays_drafts(engine.batching), rig.peer_copies) == (True, 0)


def test_in_a_pipeline(tmp_path):
    model, head = with_head("glm4_moe")
    engine = InStages(save_with_head(tmp_path, model, head), 2, context=128, speculate="mtp", enforce_eager=True)
    check(engine, model, head, text(5, 37), 4)


@pytest.mark.parametrize("fault", ["raises at the start", "raises in a step", "raises in a draft", "NaN"])
def test_a_head_that_fails_changes_no_answer(fault):
    def fail(*arguments):
        raise ValueError("it is told to")

    (model, head), prompts = with_head("glm4_moe"), text(5)
    expected = [logits.argmax(-1).tolist() for logits in reference(model, prompts)]
    if fault == "raises at the start":
        head.projection.register_forward_hook(fail)
    engine = TinyEngine.of(model, speculation=Speculation(head=head, is_asked=False))
    if fault == "NaN":
        head.hidden_norm.weight.data.fill_(torch.nan)
    else:
        (head.norm if fault == "raises in a draft" else head.projection).register_forward_hook(fail)
    assert [each.tokens[each.prompt_length :] for each in engine.answer(prompts).sequences] == expected
    [note] = engine.notes
    assert (note.severity, ("NaN" if fault == "NaN" else "told to") in note.message) == ("note", True)
    assert bool(engine.batching.runner.kv_cache.pages.keys() & {(2, "keys")}) == (fault != "raises at the start")

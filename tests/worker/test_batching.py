"""However requests are mixed, chunked and reused, each gets the logits of `generate()`."""

import pytest
import torch
from transformers import PaliGemmaConfig, PaliGemmaForConditionalGeneration

import spanwise
import tiny
from spanwise.engine import scheduler
from spanwise.runtime.recording import is_per_token
from spanwise.worker import step_graphs, trial
from support import shrunken
from support.engines import TinyEngine, as_inputs, other_picture, reference, text


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 13)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 20)


@pytest.fixture
def rig():
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        yield rig
        assert rig.peer_copies == 0


def checked_answers(model, prompts, steps=6, **options):
    expected, engine = reference(model, prompts, steps), TinyEngine.of(model, **options)
    answers = engine.answer(prompts, steps)
    torch.testing.assert_close(answers.logits, expected, rtol=1e-3, atol=1e-3)
    return engine, answers


def with_picture(family, **settings):
    model, inputs = shrunken.build(family, **settings)
    return model, {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs


def mixed_prompts():
    prompts = text(3, 50, 1)
    return [*prompts, as_inputs([*prompts[1]["input_ids"][0, :37].tolist(), 7, 8])]


@pytest.mark.transformers4
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {}), ("bloom", {}), ("mistral", {"sliding_window": 6})]
)
def test_plain_decoders(family, settings, rig):
    engine, answers = checked_answers(tiny.tiny_model(family, num_hidden_layers=4, **settings), mixed_prompts())
    assert (engine.notes, len(answers.batched), answers.sequences[-1].cached_tokens) == ([], 4, 37)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",  # linear attention
        "mamba2",  # states alone
        "gpt_oss",  # sinks
        "llama4_text",  # chunks
        "gemma4_text",  # shared keys
        "qwen4_text",  # sparse attention, with an indexer that pools its keys
    ],
)
def test_other_kinds_of_layer(family, rig):
    engine, answers = checked_answers(shrunken.build(family, "text")[0], mixed_prompts())
    assert (engine.notes, len(answers.batched), answers.sequences[-1].cached_tokens) == ([], 4, 37)
    assert family != "llama4_text" or not engine.batching.runner.is_ragged  # that has no mask for chunks


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gpt_oss", "qwen3_vl"]
)
def test_the_main_families_take_the_ragged_backend(family):
    assert TinyEngine.of(shrunken.build(family)[0]).batching.runner.is_ragged


@pytest.mark.parametrize("family", ["internvl", "qwen3_vl", "gemma3"])
def test_a_picture_is_read_once_and_told_from_another(family, rig):
    model, inputs = with_picture(family)
    engine, answers = checked_answers(model, [*text(9), inputs, other_picture(inputs), inputs])
    assert (engine.notes, len(answers.batched)) == ([], 4)
    *_, other, again = answers.sequences
    assert other.cached_tokens == 0 < again.spans[0].stop <= again.cached_tokens


def test_pictures_that_cannot_be_batched_do_not_end_batching(rig):
    model, inputs = with_picture("mllama")
    engine, answers = checked_answers(model, [inputs, *text(5, 9, 7)])
    assert "requests with pictures one at a time" in engine.notes[0].message
    assert answers.batched == {2, 3}  # the first text had begun before the picture was refused


def test_pictures_go_through_a_models_own_logits_processors(rig, monkeypatch):
    model, inputs = with_picture("internvl")
    usual = type(model)._get_logits_processor

    def with_its_own(*args, **kwargs):
        processors = usual(*args, **kwargs)
        processors.insert(0, lambda input_ids, scores: -scores)
        return processors

    monkeypatch.setattr(type(model), "_get_logits_processor", with_its_own, raising=False)
    assert checked_answers(model, [inputs], steps=2)[1].alone == {0}


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_in_a_full_kv_cache_the_newest_answer_is_preempted_and_goes_on_later(family, rig, monkeypatch):
    preempt, midway = scheduler.Scheduler._preempt, []
    monkeypatch.setattr(scheduler, "DECODE_RESERVE", 1)
    monkeypatch.setattr(
        scheduler.Scheduler,
        "_preempt",
        lambda self, sequence: midway.append(not sequence.is_done) or preempt(self, sequence),
    )
    checked_answers(shrunken.build(family, "text")[0], text(30, 29, 12), context=64, contexts=1)
    assert any(midway)


@pytest.mark.parametrize(("family", "why"), [("bart", "in a padded batch"), ("xlstm", "a cache of its own kind")])
def test_one_at_a_time_with_a_note(family, why, rig):
    engine, _ = checked_answers(shrunken.build(family, "text")[0], text(3, 9))
    assert "one request at a time, because" in engine.notes[0].message
    assert why in engine.notes[0].message


def test_a_temperature_that_16_bits_would_hide_limits_the_batch(rig):
    model = shrunken.build("llama4_text", floor_scale=40, attn_scale=0.001)[0]
    assert TinyEngine.of(model.bfloat16()).batching.context == 39


def test_a_sequence_goes_on_alone_from_where_it_would_change_the_others(rig, monkeypatch):
    """Beyond `floor_scale` tokens, Llama 4 scales its queries by the length of the cache, which includes padding."""
    monkeypatch.setattr(trial, "length_limit", lambda config: None)
    model = shrunken.build("llama4_text", floor_scale=40, attn_scale=1.0)[0]
    engine, answers = checked_answers(model, text(5, 30, 9, 60))
    assert "requests of 32 tokens or more one at a time" in engine.notes[0].message
    assert answers.batched == {0, 1, 2}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.002), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_the_trial_notices_an_error_just_beyond_rounding(dtype, error, rig):
    def skew_batches(module, args, logits):
        return logits * (1 + error) if len(logits) > 1 else logits

    sound, skewed = (tiny.tiny_model(num_hidden_layers=2).to(dtype) for _ in range(2))
    skewed.lm_head.register_forward_hook(skew_batches)
    assert [TinyEngine.of(model).batching is not None for model in (sound, skewed)] == [True, False]


def test_a_checkpoint_with_its_cache_turned_off_batches(rig):
    assert TinyEngine.of(tiny.tiny_model(num_hidden_layers=2, use_cache=False)).notes == []


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_chosen_attention_holds_in_a_batch(attention, llama_folder, monkeypatch):
    engine = TinyEngine.load(llama_folder, attention=attention, gpus=None)
    sdpa, rows = torch.nn.functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, *args, **kwargs: rows.add(len(query)) or sdpa(query, *args, **kwargs),
    )
    assert len(engine.answer(text(5, 5), staggered=False).batched) == 2
    assert rows == ({2} if attention == "sdpa" else set())


@pytest.mark.parametrize(("family", "place"), [("llama", 0), ("llama", 2), ("lfm2", 1)])
@pytest.mark.parametrize(("token", "cause"), [(99, "non-finite"), (999, "token-range")])
def test_a_bad_sequence_fails_alone(family, place, token, cause, rig):
    model, prompts, events = shrunken.build(family, "text")[0], text(5, 9, 5), [[], [], []]
    expected = [logits.argmax(-1).tolist() for logits in reference(model, prompts, 4)]
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, rows: rows.masked_fill(ids[0][..., None] == 99, torch.nan)
    )
    prompts[place] = as_inputs([*prompts[1]["input_ids"][0, :3].tolist(), token, 6])
    engine = TinyEngine.of(model)
    sequences = [engine.add(inputs, 4, seen.append) for inputs, seen in zip(prompts, events, strict=True)]
    engine.finish()
    assert events[place][-1].findings[0].cause == cause
    right = [each.tokens[-4:] == tokens for each, tokens in zip(sequences, expected, strict=True)]
    assert right == [number != place for number in range(3)]


def test_a_request_after_one_that_ran_alone_keeps_its_cache(rig):
    """The last step of `generate()` has another scheduled behind it."""
    model, prompts = tiny.tiny_model(num_hidden_layers=2), text(5, 9)
    expected, engine = reference(model, prompts), TinyEngine.of(model)
    alone, batched = (engine.add(inputs) for inputs in prompts)
    alone.uses_generate = True
    engine.finish()
    assert [alone.tokens[5:], batched.tokens[9:]] == [logits.argmax(-1).tolist() for logits in expected]


def test_a_prompt_is_scored_token_by_token_beside_a_graph_replay(rig, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 1)
    model, (other, inputs) = tiny.tiny_model(num_hidden_layers=2), text(5, 9)
    ids, scores = inputs["input_ids"], []
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    engine = TinyEngine.of(model)
    engine.add(other, 20)
    engine.step()
    engine.add(inputs, 1, echo=True, logprobs=0)
    while engine.core.busy:
        scores += (score.logprob for output in engine.core.step() for score in output.scores)
    assert scores == pytest.approx(expected, abs=1e-3)


def test_an_indexer_that_counts_the_padding_is_not_batched(rig):
    layers = {"layer_types": ["indexed_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
    model = shrunken.build("minimax_m3_vl_text", "text", num_hidden_layers=2, **layers)[0]
    assert "which keys its sparse attention selects" in TinyEngine.of(model).notes[0].message


def test_pixels_with_as_many_rows_as_the_prompt_has_tokens_are_not_cut(rig):
    model, inputs = with_picture("gemma4")
    rows = inputs["image_position_ids"].shape[1]
    longer = torch.arange(rows).clamp(max=inputs["input_ids"].shape[1] - 1)
    inputs = {name: value[:, longer] if is_per_token(name) else value for name, value in inputs.items()}
    assert (
        checked_answers(model, [inputs], steps=2)[1].sequences[0].spans[0].stop == rows == inputs["input_ids"].shape[1]
    )


def test_a_picture_prompt_at_the_limit_of_batching_is_answered(rig):
    model, inputs = with_picture("llama4", floor_scale=40, attn_scale=1.0)
    longer = as_inputs((inputs["input_ids"][0].tolist() + [11] * 39)[:39])
    assert checked_answers(model, [inputs | longer], steps=2, contexts=1)[1].alone == {0}


@pytest.mark.transformers4
def test_a_wrapper_that_attends_both_ways(rig):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    gemma = sizes | {
        "model_type": "gemma",
        "vocab_size": 99,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.2,
    }
    siglip = sizes | {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    config = PaliGemmaConfig(
        text_config=gemma, vision_config=siglip, image_token_index=98, projection_dim=32, hidden_size=32
    )
    checked_answers(PaliGemmaForConditionalGeneration(config).eval(), text(40, 9), steps=2)


@pytest.mark.parametrize(("family", "takes_chunks"), [("zamba", False), ("mamba2", True)])
def test_a_scan_that_starts_afresh_gets_no_chunks(family, takes_chunks, monkeypatch):
    monkeypatch.setattr(trial.Trial, "_agree", lambda *_: True)  # as if rounding hid the error
    assert TinyEngine.of(shrunken.build(family)[0]).batching.budget.limits.chunks == takes_chunks


def test_latent_attention_whose_values_have_no_size():
    engine, answers = checked_answers(shrunken.build("mistral_large4")[0], text(3, 9))
    assert (engine.notes, len(answers.batched)) == ([], 2)

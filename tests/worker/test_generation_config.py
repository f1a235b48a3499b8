"""Each field of a generation config gives `generate()`'s tokens in the engine, or is refused."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import GenerationConfig

import spanwise
import tiny
from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine.events import Failed
from spanwise.engine.request import OutputSpec, Request
from spanwise.findings import Finding, SpanwiseError
from spanwise.llm_engine import LLMEngine
from spanwise.protocol.requests import TextCompletionRequest
from spanwise.runtime import generation_config
from spanwise.runtime.generation_config import check_fields
from spanwise.runtime.loader import Loader
from spanwise.utils.scoped import patched
from spanwise.worker import step_graphs
from spanwise.worker.processors import drop_invalid
from support.llm_engines import answers_to, started, without_batching

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:`do_sample` is set to `False`")]
TOKENIZER, STEPS, SEED = tiny.byte_tokenizer(), 10, 5
FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
PROMPT = [40, 41, 42, 40, 41]
TEXT, SCHEMA = OutputSpec(), OutputSpec({"const": "aaaa"})

# Each makes a config that changes the tokens, from the plain answer. The second value is a config to compare with.
APPLIED = {
    "sequence_bias": lambda plain: ([[plain[:2], -50.0], [[plain[5]], 3.0]], {"repetition_penalty": 1.2}),
    "encoder_repetition_penalty": lambda plain: (5.0, {}),
    "repetition_penalty": lambda plain: (0.2, {}),
    "no_repeat_ngram_size": lambda plain: (2, {"repetition_penalty": 0.05}),
    "encoder_no_repeat_ngram_size": lambda plain: (2, {"encoder_repetition_penalty": 20.0}),
    "bad_words_ids": lambda plain: ([plain[1:3]], {}),
    "suppress_tokens": lambda plain: ([plain[2]], {}),
    "begin_suppress_tokens": lambda plain: ([plain[0]], {}),
    "min_length": lambda plain: (len(PROMPT) + 4, {"eos_token_id": [2, plain[1]]}),
    "min_new_tokens": lambda plain: (4, {"eos_token_id": [2, plain[1]]}),
    "eos_token_id": lambda plain: ([2, plain[3]], {}),
    "forced_bos_token_id": lambda plain: (0, {}),
    "forced_eos_token_id": lambda plain: (2, {}),
    "exponential_decay_length_penalty": lambda plain: ([2, 9.0], {}),
    "watermarking_config": lambda plain: (transformers.WatermarkingConfig(bias=5.0), {}),
    "max_time": lambda plain: (1e-9, {}),
    "stop_strings": lambda plain: (["b"], {"sequence_bias": [[[plain[1], *TOKENIZER.encode("b")], 50.0]]}),
    "do_sample": lambda plain: (True, {}),
    "temperature": lambda plain: (0.3, {"do_sample": True}),
    "top_k": lambda plain: (3, {"do_sample": True}),
    "top_p": lambda plain: (0.2, {"do_sample": True}),
    "min_p": lambda plain: (0.5, {"do_sample": True}),
    "top_h": lambda plain: (0.2, {"do_sample": True, "temperature": 0.8}),
    "typical_p": lambda plain: (0.2, {"do_sample": True, "top_p": 0.9, "temperature": 0.8}),
    "epsilon_cutoff": lambda plain: (0.02, {"do_sample": True}),
    "eta_cutoff": lambda plain: (0.9, {"do_sample": True, "temperature": 0.6}),
}
APPLIED_ALONE = {
    "guidance_scale": lambda plain: (3.0, {}),
    "num_beams": lambda plain: (3, {"no_repeat_ngram_size": 2}),
    "length_penalty": lambda plain: (4.0, {"num_beams": 3, "sequence_bias": [[[2], 3.0]]}),
    "early_stopping": lambda plain: (True, {"num_beams": 2, "sequence_bias": [[[2], 4.0]], "length_penalty": 4.0}),
    "renormalize_logits": lambda plain: (True, {"num_beams": 3, "suppress_tokens": [*range(4, 200)]}),
}
REFUSED = {
    "penalty_alpha": {"penalty_alpha": 0.6},
    "dola_layers": {"dola_layers": "high"},
    "constraints": {"constraints": [[5]]},
    "force_words_ids": {"force_words_ids": [[5]], "num_beams": 2},
    "forced_decoder_ids": {"forced_decoder_ids": [[1, 5]]},
    "num_beam_groups": {"num_beam_groups": 2, "num_beams": 2},
    "diversity_penalty": {"diversity_penalty": 1.0, "num_beam_groups": 2, "num_beams": 2},
    "token_healing": {"token_healing": True},
    "assistant_ensemble_weight": {"assistant_ensemble_weight": 0.5, "prompt_lookup_num_tokens": 2},
    "cache_implementation": {"cache_implementation": "quantized"},
}
SAME_ANSWER = {
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "output_logits"), True),
    **dict.fromkeys(("return_dict_in_generate", "is_assistant", "use_mtp", "low_memory", "disable_compile"), True),
    **dict.fromkeys(("remove_invalid_values", "use_cache", "return_legacy_cache"), True),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size", "max_cache_len"), 2),
    **dict.fromkeys(("num_assistant_tokens", "assistant_lookbehind", "target_lookbehind"), 2),
    **dict.fromkeys(("max_matching_ngram_size", "bos_token_id", "pad_token_id", "decoder_start_token_id"), 3),
    **dict.fromkeys(("cache_config", "continuous_batching_config")),
    **dict.fromkeys(("max_length", "max_new_tokens", "num_return_sequences"), 2),  # the request decides these
    "compile_config": transformers.CompileConfig(),
    "num_assistant_tokens_schedule": "heuristic",
    "assistant_confidence_threshold": 0.9,
    "speculation_type": "dflash",
    "generation_kwargs": {"unused": 1},
    "transformers_version": "4.0.0",
}


def saved(folder, model=None, **settings):
    model = model or tiny.tiny_model(num_hidden_layers=2)
    vars(model.generation_config).update(settings)
    return tiny.save(folder, model)


def answers(core, prompts, output=TEXT, **sampling):
    requests = [
        Request(prompt, SamplingParams(**{"max_new_tokens": STEPS} | sampling), output=output) for prompt in prompts
    ]
    results = answers_to(core, requests)
    assert not [each.ending for each in results if isinstance(each.ending, Failed)]
    return results


def generated(model, prompt, **settings):
    torch.manual_seed(SEED)
    ids = torch.tensor([prompt])
    settings |= {"tokenizer": TOKENIZER} if model.generation_config.stop_strings else {}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=STEPS, **settings)[0].tolist()
    return tokens[1 if model.config.is_encoder_decoder else len(prompt) :]


def configured(core, **settings):
    return patched(core.worker._model.generation_config, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def cores(folder):
    with without_batching():
        alone = started(folder)
    return {"alone": alone, "batched": started(folder), "drafted": started(folder, speculate=folder)}


@pytest.fixture(scope="module")
def plain(cores):
    return generated(cores["alone"].worker._model, PROMPT)


def test_every_field_is_classified():
    assert set(FIELDS) - {*APPLIED, *APPLIED_ALONE, *REFUSED, *SAME_ANSWER} == set()
    assert generation_config._UNCLASSIFIED == {}


@pytest.mark.parametrize("name", [name for name in FIELDS if name in APPLIED | APPLIED_ALONE])
def test_an_applied_field_gives_the_tokens_of_generate(cores, plain, name):
    value, others = (APPLIED | APPLIED_ALONE)[name](plain)
    prompt = [77] if name == "forced_bos_token_id" else PROMPT  # which follows only the very first token
    model, settings = cores["alone"].worker._model, {"top_k": 0} | others
    with configured(cores["alone"], **settings):
        without = generated(model, prompt)
    with configured(cores["alone"], **settings | {name: value}):
        expected = generated(model, prompt)
    assert expected != without
    for path in cores if name in APPLIED else ["alone"]:
        with configured(cores[path], **settings | {name: value}):
            beside = [] if path == "alone" else [[77, 78]]
            assert answers(cores[path], [*beside, prompt], seed=SEED)[-1].tokens == expected, path


@pytest.mark.parametrize("path", ["alone", "batched"])
def test_the_other_fields_change_no_answer(cores, path):
    core, settings = cores[path], {name: value for name, value in SAME_ANSWER.items() if name in FIELDS}
    with configured(core, do_sample=True, top_k=9):
        expected = generated(core.worker._model, PROMPT)
    with configured(core, **settings, do_sample=True, top_k=9, bad_words_ids=[], chat_format="chatml"):
        assert check_fields(core.worker._model.generation_config, LoadOptions()) == []
        assert answers(core, [PROMPT], seed=SEED)[0].tokens == expected


@pytest.mark.parametrize("name", [name for name in REFUSED if name in FIELDS])
def test_a_field_that_cannot_be_applied_is_refused(name):
    vars(config := GenerationConfig()).update(REFUSED[name])
    [finding] = [each for each in check_fields(config, LoadOptions()) if name in each.message]
    assert (finding.cause, finding.severity, "--ignore-unread" in finding.fix) == ("unread", "error", True)


def test_a_field_of_a_later_release_is_refused(monkeypatch):
    monkeypatch.setattr(generation_config, "_UNCLASSIFIED", {"top_z": None})
    assert "top_z" in check_fields(GenerationConfig(top_z=3), LoadOptions())[0].message
    assert check_fields(GenerationConfig(penalty_alpha=0.6, do_sample=True), LoadOptions()) == []


def test_the_refusal_comes_before_the_weights_and_its_override_works(tmp_path):
    expected, seen = generated(tiny.tiny_model(num_hidden_layers=2), PROMPT), []
    saved(tmp_path, penalty_alpha=0.6, token_healing=True, stop_strings=["never"])
    with patched(Loader, load=None), pytest.raises(SpanwiseError, match="sets penalty_alpha"):
        started(tmp_path)
    core = started(tmp_path, seen.append, ignore_unread=True)
    assert [each.severity for each in seen if isinstance(each, Finding) and each.cause == "unread"] == ["warning"] * 2
    assert core.worker.batching
    assert answers(core, [PROMPT])[0].tokens == expected


def test_a_value_that_would_fail_every_request_is_refused():
    model = tiny.tiny_model(num_hidden_layers=1)
    vars(model.generation_config).update(bad_words_ids=[[9999]], no_repeat_ngram_size=2)
    [finding] = drop_invalid(model, 260, LoadOptions())
    assert "bad_words_ids" in finding.message
    assert (model.generation_config.bad_words_ids, model.generation_config.no_repeat_ngram_size) == (None, 2)


def test_settings_hold_in_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (2,))
    model = tiny.tiny_model(num_hidden_layers=2)
    saved(tmp_path, model, no_repeat_ngram_size=2, repetition_penalty=0.2, typical_p=0.5, do_sample=True, top_k=9)
    expected = [generated(model, prompt) for prompt in (PROMPT, [77])]
    with spanwise.simulate("2xA40", ["peer-zeros"]):
        core = started(tmp_path, gpus="all", dtype="float32")
        assert core.worker.batching.runner.graphs
        assert [each.tokens for each in answers(core, [PROMPT, [77]], seed=SEED)] == expected


@pytest.mark.parametrize(("path", "beams"), [("alone", 1), ("alone", 3), ("batched", 1)])
def test_a_schema_is_kept(cores, path, beams):
    banning = {"no_repeat_ngram_size": 2} if beams == 1 else {}
    with configured(cores[path], **banning, num_beams=beams, forced_eos_token_id=2):
        assert answers(cores[path], ["x"], SCHEMA, max_new_tokens=6)[0].text == '"aaaa"'


def test_an_end_that_is_forced_counts_as_the_length(cores):
    with configured(cores["batched"], forced_eos_token_id=2):
        assert answers(cores["batched"], [PROMPT])[0].ending.reason == "length"


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}])
def test_logprobs_are_the_models_own_and_a_bias_holds(cores, settings):
    core = cores["alone"]
    model = core.worker._model
    with configured(core, no_repeat_ngram_size=2, **settings):
        [answer] = answers(core, [PROMPT], logprobs=0, logit_bias={50: 4})
        assert answer.tokens == generated(model, PROMPT, sequence_bias=[[[50], 4.0]]) != generated(model, PROMPT)
    logprobs = model(torch.tensor([PROMPT + answer.tokens])).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    assert answer.logprobs == pytest.approx(logprobs[range(STEPS), answer.tokens].tolist(), abs=1e-4)


def test_an_encoder_decoder_penalizes_its_own_tokens_and_searches_beams(tmp_path):
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    torch.manual_seed(0)
    config = transformers.BartConfig(vocab_size=260, d_model=16, max_position_embeddings=64, init_std=0.5, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    core = started(saved(tmp_path, model, forced_bos_token_id=0, no_repeat_ngram_size=2, min_length=6))
    for settings in (
        {"repetition_penalty": 0.5},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"num_beams": 4, "length_penalty": 2.0},
        {"num_beams": 2, "do_sample": True, "top_k": 9},
    ):
        with configured(core, **settings):
            assert answers(core, [PROMPT], seed=SEED)[0].tokens == generated(model, PROMPT, **settings), settings


@pytest.mark.parametrize("path", ["alone", "batched"])
def test_a_seed_of_minus_one_is_no_seed(cores, path):
    fixed, free = (
        {tuple(each.tokens) for each in answers(cores[path], [PROMPT] * 3, temperature=2, seed=seed)}
        for seed in (-2, -1)
    )
    assert (len(fixed), len(free)) == (1, 3)


def test_a_seed_of_minus_one_gives_no_choice_a_seed():
    request = TextCompletionRequest.model_validate({"prompt": "a", "seed": -1, "n": 3})
    assert [each.seed for each in request.sampling_params(SamplingParams(seed=4))] == [None] * 3


def test_an_encoder_decoders_answer_does_not_continue_its_prompts_text(tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "▁a": 2}, "?"))
    backend.decoder = decoders.Metaspace()
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    core = started(tiny.save(tmp_path, transformers.T5ForConditionalGeneration(config), tokenizer))
    assert answers(core, [[2, 1]], max_new_tokens=2, logit_bias={2: 100})[0].text == "a a"


def test_guidance_turns_batching_off(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=2)
    core = started(saved(tmp_path, model, guidance_scale=3.0))
    assert (core.worker.batching, answers(core, [PROMPT])[0].tokens) == (None, generated(model, PROMPT))


def test_a_pipeline_refuses_beam_search():
    core = SimpleNamespace(_config=SimpleNamespace(rank=SimpleNamespace(count=2), options=LoadOptions()))
    [finding] = LLMEngine._check_generation_config(core, GenerationConfig(num_beams=2))
    assert (finding.severity, "num_beams" in finding.message) == ("error", True)

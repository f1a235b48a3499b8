"""vLLM's and llama.cpp's parameters hold in a batch, with drafts, and in `generate()`."""

import re

import pytest
import torch

import spanwise
import tiny
from spanwise.config import SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.protocol.requests import API_DEFAULTS, TextCompletionRequest
from spanwise.utils.scoped import patched
from spanwise.worker.sampler import SamplingState, penalized, sample
from support.llm_engines import answers_to, started, without_batching

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:`do_sample` is set to `False`")]
TOKENIZER = tiny.byte_tokenizer()
MODEL = ModelInfo("CPU", 64, 0, False, False)
EOS, (A, B) = TOKENIZER.eos_token_id, TOKENIZER.encode("ab", add_special_tokens=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.tiny_model(num_hidden_layers=2))


@pytest.fixture(scope="module")
def cores(folder):
    with without_batching():
        alone = started(folder)
    return {"alone": alone, "batched": started(folder), "drafted": started(folder, speculate=folder)}


@pytest.fixture(params=["alone", "batched", "drafted", "beams"])
def core(cores, request):
    core = cores.get(request.param, cores["alone"])
    with patched(core.worker._model.generation_config, num_beams=2 if request.param == "beams" else 1):
        yield core


def answer(core, **fields):
    """Beside a plain request, which must be left alone."""
    bodies = [{"prompt": "Hi", "max_tokens": 6} | each for each in ({}, fields)]
    requests = [TextCompletionRequest(**body).engine_requests(MODEL, API_DEFAULTS, bytes)[0] for body in bodies]
    plain, result = answers_to(core, requests)
    assert (plain.ending.reason, plain.ending.new_tokens) == ("length", 6)
    return result


def liking(*tokens):
    return {token: 100 - 30 * rank for rank, token in enumerate(tokens)}


def test_ignore_eos_goes_on_after_the_end(core):
    assert answer(core, logit_bias=liking(EOS)).tokens == [EOS]
    result = answer(core, logit_bias=liking(EOS), ignore_eos=True)
    assert (result.tokens, result.text, result.ending.reason) == ([EOS] * 6, "", "length")
    shown = answer(core, logit_bias=liking(EOS), ignore_eos=True, skip_special_tokens=False)
    assert shown.text == TOKENIZER.eos_token * 6


def test_min_tokens_holds_back_every_way_of_stopping(core):
    assert answer(core, logit_bias=liking(EOS, A), min_tokens=3).tokens == [A, A, A, EOS]
    result = answer(core, logit_bias=liking(B, A), min_tokens=2, stop_token_ids=[B])
    assert (result.text, result.ending.reason) == ("aa", "stop")
    result = answer(core, logit_bias=liking(A), min_tokens=3, stop="aa")
    assert (result.text, result.ending.new_tokens) == ("aa", 4)
    assert answer(core, logit_bias=liking(EOS), min_tokens=3, guided_regex="a+").text == "aaa"
    assert answer(core, logit_bias=liking(EOS), min_tokens=3, guided_regex="a").text == "a"


@pytest.mark.parametrize("stop", [{"stop_token_ids": [A]}, {"stop": "a"}], ids=str)
def test_what_stops_an_answer_is_kept_on_request(core, stop):
    for keeps in (False, True):
        result = answer(core, logit_bias=liking(A), ignore_eos=True, include_stop_str_in_output=keeps, **stop)
        assert (result.tokens, result.text, result.ending.reason) == ([A], "a" * keeps, "stop")


def test_the_closing_token_is_shown_only_if_both_are_asked_for(cores):
    for skips, keeps in [(False, False), (True, True), (False, True)]:
        fields = {"skip_special_tokens": skips, "include_stop_str_in_output": keeps}
        text = answer(cores["batched"], logit_bias=liking(EOS), **fields).text
        assert text == TOKENIZER.eos_token * (keeps and not skips)


def test_only_allowed_tokens_are_chosen(core):
    assert set(answer(core, allowed_token_ids=[A, B], logit_bias=liking(EOS)).tokens) <= {A, B}


def test_a_penalty_s_window_runs_from_nothing_to_everything(core):
    plain, whole = answer(core).tokens, answer(core, repetition_penalty=0.05).tokens
    assert plain != whole
    assert answer(core, repeat_penalty=0.05, repeat_last_n=0).tokens == plain
    assert answer(core, repeat_penalty=0.05, repeat_last_n=-1).tokens == whole


@pytest.mark.parametrize("constraint", [{}, {"guided_regex": "(?s).*"}], ids=str)
def test_the_thinking_budget_forces_the_closing_marker(core, constraint):
    fields = {"logit_bias": liking(A), "max_tokens": 14, "thinking_token_budget": 3, **constraint}
    assert answer(core, prompt="Hi<think>", **fields).text == "aaa</think>aaa"
    assert answer(core, prompt="Hi<think></think>", **fields).text == "a" * 14


def test_times_and_progress_are_reported(core):
    result = answer(core, logit_bias=liking(A), stream=True, timings_per_token=True)
    assert result.ending.prefill_seconds > 0
    assert result.ending.decode_seconds > 0
    assert [delta.progress.new_tokens for delta in result.deltas] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["né", 'a"/']}, 'né|a"/'),
        ({"guided_regex": r"\d/[xy]{2}"}, r"\d/[xy]{2}"),
        ({"structured_outputs": {"json": '{"enum": [12]}'}}, "12"),
        ({"json_schema": {"const": "x"}}, '"x"'),
        ({"grammar": '# plural\nroot ::= word "s" "!"\nword ::= [r-s]{1,2}', "logit_bias": liking(B)}, "[rs]{1,2}s!"),
        ({"grammar": r'root ::= "\u00e9\x41\[" [\u00e8] [&&] [\-]'}, r"éA\[è&-"),
        ({"grammar": 'root ::= "(" root ")" | "a"', "logit_bias": liking(A)}, "a"),
        ({"grammar": 'root ::= "(" inner ")"\ninner ::= "a" inner | ""', "logit_bias": {A: -100}}, r"\(\)"),
        ({"grammar": 'root ::= . "a"{0} "b"', "logit_bias": liking(*TOKENIZER.encode("\n")[-1:])}, "\nb"),
    ],
    ids=str,
)
def test_an_answer_matches_its_grammar(cores, fields, pattern):
    for core in cores.values():
        result = answer(core, max_tokens=20, **fields)
        assert re.fullmatch(pattern, result.text)
        assert result.ending.reason == "stop"


@pytest.mark.parametrize("root", ['word "a"', 'word "a" | "(" root ")"'])
def test_the_parts_of_a_rule_may_overlap(cores, root):
    result = answer(cores["batched"], grammar=f"root ::= {root}\nword ::= [a-b]+", logit_bias=liking(EOS, A))
    assert (result.text, result.ending.reason) == ("aa", "stop")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"grammar": 'start ::= "a"'}, "the grammar can't be honoured: it has no rule called root"),
        ({"grammar": "root ::= word"}, "no rule called word"),
        ({"grammar": 'root ::= "a'}, "isn't valid GBNF"),
        ({"grammar": "root ::= " + "(" * 5000}, "nested too deeply"),
        ({"guided_regex": "(a"}, "the grammar can't be honoured"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids has the token"),
        ({"allowed_token_ids": [A], "guided_regex": "a"}, "allowed_token_ids can't be combined"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_can_t_be_applied_is_named(cores, fields, said):
    assert said in answer(cores["batched"], **fields).ending.findings[0].message


def test_every_penalty_looks_at_the_window_and_only_at_that():
    params = SamplingParams(repetition_penalty=2, presence_penalty=1, frequency_penalty=0.5, repeat_last_n=3)
    state = SamplingState(params, None, [0, 1, 2])
    state.add(2)
    assert penalized(torch.ones(1, 4), [state]).tolist() == [[1, -1, -1.5, 1]]


@pytest.mark.parametrize(("is_last", "expected"), [(False, [1, 0, 0]), (True, [0.8, 0.2, 0])])
def test_temperature_last_filters_first(is_last, expected):
    params = SamplingParams(temperature=0.5, top_p=0.7, temperature_last=is_last)
    torch.manual_seed(0)
    drawn = sample(torch.tensor([[0.6, 0.3, 0.1]]).log().repeat(2000, 1), [SamplingState(params, None, ())] * 2000)
    shares = torch.tensor([each.token for each in drawn]).bincount(minlength=3) / 2000
    assert shares.tolist() == pytest.approx(expected, abs=0.03)


def test_graphs_sample_as_the_plain_path_does(cores, folder):
    fields = {"prompt": "Hi<think>", "max_tokens": 16, "thinking_token_budget": 2, "min_tokens": 13, "seed": 3}
    fields |= {"temperature": 0.5, "top_p": 0.8, "temperature_last": True, "repeat_penalty": 1.5}
    fields |= {"allowed_token_ids": [A, B, EOS], "logit_bias": liking(EOS)}
    expected = answer(cores["alone"], **fields)
    assert re.fullmatch("[ab]{2}</think>[ab]{3}", expected.text)
    with spanwise.simulate("RTX4090"):
        core = started(folder, gpus="all", dtype="float32")
        assert core.worker.batching.fast.sampling.in_use
        assert answer(core, **fields).tokens == expected.tokens

"""What other servers' clients send is translated, accepted as asking for nothing, or refused by name."""

import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from spanwise import SpanwiseError
from spanwise.engine.batch import Sample
from spanwise.engine.events import Acceptance, Finished, ModelInfo, TokenDelta, ToolCall
from spanwise.protocol.requests import API_DEFAULTS, ChatCompletionRequest, TextCompletionRequest
from support.answering import QUESTION, Answering
from support.tool_templates import KINDS

MODEL = ModelInfo("CPU", 1000, 0, True, True)
TIDE = {"name": "tide", "parameters": {"type": "object"}}
LLAMA_CPP_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


def chat(**fields):
    return ChatCompletionRequest.model_validate({"messages": QUESTION} | fields)


def requests_of(body):
    return body.engine_requests(MODEL, API_DEFAULTS, bytes)


@pytest.mark.parametrize(
    "fields",
    [
        {"ignore_eos": False, "min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True, "bad_words": []},
        {"use_beam_search": False, "length_penalty": 2, "priority": 3, "structured_outputs": {"regex": None}},
        {"max_tokens": -1, "n_predict": -1, "n_probs": 0, "grammar": "", "json_schema": None, "logit_bias": []},
        {"dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": [":"], "mirostat": 0, "mirostat_tau": 5},
        {"dry_multiplier": 0.8, "dry_penalty_last_n": 0, "xtc_probability": 0.5, "xtc_threshold": 0.6},
        {"typ_p": 1, "top_n_sigma": -1, "adaptive_target": -0.01, "min_keep": 1, "samplers": [], "lora": []},
        {"return_progress": True, "reasoning_control": True, "backend_sampling": False, "thinking_budget_tokens": -1},
        {"functions": [], "function_call": "none", "reasoning": {"effort": None, "summary": "auto"}},
        {"return_hidden_states": False, "stream_reasoning": True, "rid": "7", "no_stop_trim": False, "ebnf": None},
    ],
    ids=str,
)
def test_values_that_ask_for_nothing_change_nothing(fields):
    assert requests_of(chat(**fields)) == requests_of(chat())


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1, "max_tokens": 5}, {"max_tokens": 5}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1.1, "repeat_last_n": 0}),
        ({"repeat_penalty": 1}, {"repetition_penalty": 1}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {5: 1.5, 6: -100}}),
        ({"n_probs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"samplers": LLAMA_CPP_ORDER}, {"temperature_last": True}),
        ({"samplers": ["temperature", "top_p"]}, {"top_k": 0, "min_p": 0, "repeat_last_n": 0}),
        ({"json_schema": '{"const": 1}'}, {"response_format": {"type": "json_schema", "schema": {"const": 1}}}),
        ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
        ({"regex": None, "structured_outputs": {"regex": "a"}}, {"guided_regex": "a"}),
        ({"ebnf": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, {"reasoning_effort": "low", "thinking_token_budget": 9}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ({"reasoning": {"exclude": True}, "reasoning_format": "none"}, {"separate_reasoning": True}),
        ({"reasoning_format": "none"}, {"separate_reasoning": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking": True, "reasoning_budget_tokens": 9}),
        ({"verbosity": "low"}, {"chat_template_kwargs": {"verbosity": "low"}}),
    ],
    ids=str,
)
def test_another_spelling_is_the_same_request(theirs, ours):
    assert requests_of(chat(**theirs)) == requests_of(chat(**ours)) != requests_of(chat())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"dry_base": 1.75, "dry_multiplier": 0.8}, "dry_multiplier"),
        ({"xtc_probability": 0.5}, "xtc_probability"),
        ({"typical_p": 0.9}, "typical_p"),
        ({"top_n_sigma": [1]}, "top_n_sigma"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"return_token_ids": True}, "return_token_ids"),
        ({"do_sample": False}, "do_sample"),
        ({"made_up": False}, "made_up"),
        ({"reasoning": {"depth": 3}}, "reasoning.depth"),
        ({"reasoning_format": ["auto"]}, "reasoning_format"),
        ({"n_predict": 5, "max_tokens": 6}, "n_predict"),
        ({"samplers": ["top_p", "top_k", "temperature"]}, "samplers"),
        ({"samplers": ["top_p", "temperature", "min_p"]}, "samplers"),
        ({"samplers": [{}]}, "samplers"),
        ({"logit_bias": [["word", 1]]}, "logit_bias"),
        ({"guided_json": "{"}, "valid JSON"),
        ({"guided_regex": "a", "regex": "b"}, "regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"guided_choice": ["a" * 2**17]}, "structured_outputs"),
        ({"guided_regex": "a", "functions": [TIDE]}, "tools"),
        ({"functions": [TIDE], "function_call": {"name": "moon"}}, "moon"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_would_change_the_answer_is_refused_by_name(fields, named):
    with pytest.raises((SpanwiseError, ValidationError), match=named):
        requests_of(chat(**fields))


def test_a_front_end_may_send_every_spelling_at_once():
    lengths = dict.fromkeys(("max_tokens", "max_new_tokens", "n_predict", "num_predict"), 30)
    penalty = dict.fromkeys(("repetition_penalty", "rep_pen", "repeat_penalty"), 1.2)
    window = dict.fromkeys(("repeat_last_n", "rep_pen_range", "repetition_penalty_range"), 256)
    off = {"tfs": 1, "top_a": 0, "skew": 0, "banned_strings": [], "custom_token_bans": "", "ban_eos_token": False}
    others = {"stop": ["\n"], "stopping_strings": ["\n"], "add_bos_token": True, "include_reasoning": True}
    [request] = requests_of(TextCompletionRequest(prompt="Hi", **lengths, **penalty, **window, **off, **others))
    settings = {"max_new_tokens": 30, "repetition_penalty": 1.2, "repeat_last_n": 256, "stop": "\n"}
    assert request.sampling == API_DEFAULTS.updated(**settings)


@pytest.mark.parametrize(("fields", "length"), [({}, 16), ({"max_tokens": -1}, None), ({"n_predict": -1}, None)])
def test_minus_one_lifts_a_text_completion_s_limit(fields, length):
    assert requests_of(TextCompletionRequest(prompt="Hi", **fields))[0].sampling.max_new_tokens == length


def test_functions_are_tools_in_the_older_form():
    called = {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": "{}"}}
    history = [*QUESTION, called, {"role": "function", "name": "tide", "content": "At six."}]
    body = chat(messages=history, functions=[TIDE], function_call={"name": "tide"})
    [request] = requests_of(body)
    assert request.template_arguments["tools"] == [{"type": "function", "function": TIDE}]
    assert (request.output.needs_call, request.output.parallel_calls) == (True, False)
    assert request.prompt[2].role == "tool"
    assert request.prompt[2].extras["tool_call_id"] == request.prompt[1].extras["tool_calls"][0]["id"]
    deltas = [TokenDelta(call=ToolCall("1", "tide", "{}"))]
    [choice] = body.formatter("m").whole([deltas], {0: Finished("stop", 5, 5)})["choices"]
    assert (choice["message"], choice["finish_reason"]) == (called, "function_call")


@pytest.mark.parametrize(("fields", "shown"), [({}, "Hm."), ({"reasoning": {"exclude": True}}, None)], ids=str)
def test_reasoning_can_be_left_out_of_a_response(fields, shown):
    deltas = [TokenDelta(reasoning="Hm."), TokenDelta("Six.")]
    message = chat(**fields).formatter("m").whole([deltas], {0: Finished("stop", 5, 5)})["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content"), message.get("reasoning")) == ("Six.", shown, shown)


def test_timings_are_llama_cpp_s():
    finished = Finished("stop", 36, 11, 16, prefill_seconds=0.5, decode_seconds=2)
    expected = {"cache_n": 16, "prompt_n": 20, "prompt_ms": 500, "prompt_per_token_ms": 25, "prompt_per_second": 40}
    expected |= {"predicted_n": 11, "predicted_ms": 2000, "predicted_per_token_ms": 200, "predicted_per_second": 5}
    assert chat().formatter("m").whole([[]], {0: finished})["timings"] == expected
    for options in (None, {"include_usage": True}):
        (formatter := chat(stream_options=options).formatter("m")).opening(1, 36)
        assert "timings" not in next(formatter.events(0, TokenDelta("a")))
        assert next(formatter.events(0, TokenDelta("a", progress=finished)))["timings"] == expected
        assert [*formatter.events(0, finished)][-1]["timings"] == expected
    drafted = chat().formatter("m").whole([[]], {0: replace(finished, acceptance=Acceptance(4, 12, 6))})
    assert drafted["timings"] == expected | {"draft_n": 12, "draft_n_accepted": 6}
    unmeasured = chat().formatter("m").whole([[]], {0: Finished("length", 1, 0)})
    assert json.loads(json.dumps(unmeasured, allow_nan=False))["timings"]["predicted_per_second"] == 0


@pytest.fixture(scope="module", params=["Hermes", "Qwen's XML", "Mistral", "Gemma 4", "gpt-oss"])
def answering(request):
    return Answering(KINDS[request.param].tokenizer())


def test_a_choice_follows_the_reasoning(answering):
    written = answering.rendered({"reasoning_content": "Hm.", "content": "six"}).partition("six")[0] + "six"
    result = answering.given(written, guided_choice=["five", "six"], separate_reasoning=True)
    assert (result.reasoning, result.text) == ("Hm.", "six")


@pytest.mark.parametrize(("budget", "choices"), [(0, None), (5, None), (5, ["six"])], ids=str)
def test_a_budget_closes_the_reasoning_of_every_format(answering, budget, choices):
    markers = answering.inputs.output_format.reasoning
    request, prompt = answering.prepare(thinking_token_budget=budget, guided_choice=choices)
    opening = "" if prompt.reasoning == "open" else markers.opening
    state = answering.state_of(request, prompt)
    wanted = iter(answering.tokenizer.encode(opening + "é" * 20, add_special_tokens=False))
    while state.sampling.budget:
        forced = state.sampling.forced_token(state.sampling.allowed(len(answering.tokenizer)))
        state.append(Sample(next(wanted) if forced is None else forced))
    written = answering.tokenizer.decode(state.tokens[prompt.length :])
    assert written == opening + "é" * -(-budget // 2) + markers.closing  # a character isn't cut in two

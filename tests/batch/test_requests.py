import pytest

from spanwise import SpanwiseError
from spanwise.batch.requests import request_of
from spanwise.batch.rows import read_rows
from spanwise.engine.events import ModelInfo

MODEL = ModelInfo("CPU", served_context=100, max_images=0, has_template=True, takes_tools=True)


@pytest.mark.parametrize(
    "own",
    [
        {"tools": ["hammer"], "functions": ["sin"], "thinking": "Let me see.", "response_format": "short"},
        {"logprobs": [-0.1], "model": 7, "user": 7, "custom_id": "a", "body": {"html": "x"}},
    ],
)
def test_columns_of_the_user_s_own_change_nothing(own):
    assert request_of({"prompt": "Hi"} | own, MODEL) == request_of("Hi", MODEL)


@pytest.mark.parametrize("message", [{}, {"text": "Hi"}, {"content": "", "text": "Hi"}], ids=str)
def test_a_question_is_never_read_as_empty(message):
    with pytest.raises(SpanwiseError, match="content"):
        request_of({"messages": [{"role": "user", **message}]}, MODEL)


def test_columns_that_data_sets_have_are_no_settings():
    own = {"grammar": 'root ::= "a"', "regex": "a", "json_schema": {}, "reasoning": {"effort": "low"}}
    own |= {"verbosity": "low", "min_tokens": "few", "structured_outputs": "yes", "guided_choice": "B"}
    assert request_of({"prompt": "Hi"} | own, MODEL) == request_of("Hi", MODEL)


def test_a_table_s_cells_are_settings_and_keep_their_digest(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text('prompt;min_tokens;ignore_eos;repeat_penalty;guided_choice;top_k\nHi;3;TRUE;1,1;["a"];4\n')
    [row] = read_rows(str(path))
    assert row.digest == "30f4078d1d00"  # as the release that didn't know these columns recorded it
    settings = {"min_tokens": 3, "ignore_eos": True, "repeat_penalty": 1.1, "guided_choice": ["a"], "top_k": 4}
    body = request_of(row.fields, MODEL)
    assert body == request_of({"prompt": "Hi"} | settings, MODEL)
    assert (body.min_tokens, body.repetition_penalty, body.structured_outputs.choice) == (3, 1.1, ["a"])

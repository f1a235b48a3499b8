import pytest

from spanwise import SpanwiseError
from spanwise.batch.requests import request_of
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

import pytest

from spanwise import Finding, SpanwiseError
from spanwise.config import SamplingParams
from spanwise.engine.events import Failed, Finished, TokenDelta
from spanwise.engine.recovery import stream_answer
from spanwise.engine.request import Request

LOST = Failed((Finding("worker-died", "gone"),), lost=True)
END = Finished("stop", 1, 1)


def after_a_crash(*second):
    """The answer of an engine that is lost after "It is n", and then writes these pieces."""
    tries = iter([[TokenDelta("It is"), TokenDelta(" n"), LOST], [*map(TokenDelta, second), END]])

    def submit(request, deliver):
        for event in next(tries):
            deliver(event)
        return lambda: None

    return stream_answer(submit, Request("Time?", SamplingParams()), print)


def test_the_same_answer_goes_on_where_it_broke_off():
    assert list(after_a_crash("It", " is noon", ".")) == ["It is", " n", "oon", ".", END]


@pytest.mark.parametrize("second", [["It is", " midnight."], ["It is"]])
def test_another_answer_is_not_joined_to_it(second):
    shown = []
    with pytest.raises(SpanwiseError, match="broken off"):
        shown.extend(after_a_crash(*second))
    assert shown == ["It is", " n"]

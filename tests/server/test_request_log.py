from spanwise.engine.events import Finished
from spanwise.server.exchange import Exchange
from spanwise.server.request_log import line_for


def test_a_prompt_counts_once_for_its_choices():
    answers = {
        0: Finished("stop", 100, 11, 64, decode_seconds=0.5),
        1: Finished("stop", 100, 31, 96, decode_seconds=1.5),
    }
    exchange = Exchange(arrived=10, status=200, model="a b", first_token=10.25, answers=answers, choices_per_prompt=2)
    said = 'POST /v1/x status=200 model="a b" prompt=100 cached=64 new=42 ttft=0.25s tok/s=20.0 total=2.00s'
    assert line_for("/v1/x", exchange, now=12) == said


def test_a_name_stays_one_field_of_one_line():
    lines = [line_for("/v1/x", Exchange(model=name), 1) for name in ('a"b=c', "a\nb\u2028", "模型")]
    assert [line.split()[3] for line in lines] == [r'model="a\"b=c"', r'model="a\nb\u2028"', "model=模型"]


def test_a_request_without_an_answer_says_why():
    assert line_for("/v1/x", Exchange(arrived=0, status=404, failure="model-missing"), 1).split()[2:] == [
        *("status=404", "error=model-missing", "total=1.00s")
    ]
    assert "status=499" in line_for("/v1/x", Exchange(status=200, is_abandoned=True), 1)

from types import SimpleNamespace

from spanwise.engine.events import Acceptance, Finished
from spanwise.server.exchange import Exchange
from spanwise.server.metrics import Metrics
from spanwise.server.request_log import line_for


def test_a_prompt_counts_once_for_its_choices():
    answers = {
        0: Finished("stop", 100, 11, 64, decode_seconds=0.5),
        1: Finished("stop", 100, 31, 96, decode_seconds=1.5),
    }
    exchange = Exchange(arrived=10, status=200, model="a b", first_token=10.25, answers=answers, choices_per_prompt=2)
    said = 'POST /v1/x status=200 model="a b" prompt=100 cached=64 new=42 ttft=0.25s tok/s=20.0 total=2.00s'
    assert line_for("/v1/x", exchange, now=12) == said


def test_the_log_and_the_metrics_give_the_acceptance():
    answers = dict.fromkeys(range(2), Finished("stop", 9, 21, acceptance=Acceptance(8, 24, 12)))
    assert " new=42 drafted=48 accepted=24 " in line_for("/v1/x", Exchange(answers=answers), 1)
    metrics = Metrics(SimpleNamespace(ready=True, request_counts=lambda: (0, 0), restarts=0))
    metrics.count(answers[0])
    names = (f"spanwise_spec_decode_num_{each}_total" for each in ("drafts", "draft_tokens", "accepted_tokens"))
    assert [*map(metrics.registry.get_sample_value, names)] == [8, 24, 12]


def test_a_name_stays_one_field_of_one_line():
    lines = [line_for("/v1/x", Exchange(model=name), 1) for name in ('a"b=c', "a\nb\u2028", "模型")]
    assert [line.split()[3] for line in lines] == [r'model="a\"b=c"', r'model="a\nb\u2028"', "model=模型"]


def test_a_request_without_an_answer_says_why():
    assert line_for("/v1/x", Exchange(arrived=0, status=404, failure="model-missing"), 1).split()[2:] == [
        *("status=404", "error=model-missing", "total=1.00s")
    ]
    assert "status=499" in line_for("/v1/x", Exchange(status=200, is_abandoned=True), 1)

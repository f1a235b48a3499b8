"""Which layouts are tried, and which is chosen."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import spanwise
from spanwise.cli import app
from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.job import Answer, Workload
from spanwise.diagnostics.bench.report import Comparison, Placement
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError
from spanwise.tuning import survey, trial, tuner
from spanwise.tuning.choices import Identity, Layout, choices_for
from spanwise.tuning.report import Result, Survey
from support.servers import serving

SHORT = Workload(6, 4, timed=True)
SURVEY = Survey(Identity("files", "cards"), LoadOptions(), (), SHORT, Placement("float32", None, ()), [10, 11, 12])
CRASH = Finding("worker-died", "it crashed.")


@pytest.mark.slow
def test_serve_uses_the_layout_that_tune_chose_on_the_same_simulated_cards(model, store, monkeypatch):
    monkeypatch.setattr(tuner, "_WORTHWHILE", 0)  # by the estimates, nothing gains on so small a model
    flags = ["--simulate", "2xRTX3090", "--fault", "peer-zeros", "--enforce-eager", "--context", "64"]
    result = CliRunner().invoke(app, ["tune", model, "--users", "2", "--new-tokens", "4", "--json", *flags])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    default, *others = report["layouts"]
    assert (report["simulated"], default["changes"], default["logits"]["agree"]) == (True, {}, True)
    assert all(each["estimate"] and each["tokens_per_second"] is None for each in report["layouts"])
    [chosen] = [each for each in others if each["chosen"]]
    assert chosen["logits"]["agree"]
    with serving(model, *flags) as server:
        assert f"using {chosen['name']}, which spanwise tune found fastest for 2 users" in server.log.read_text()
        assert len(server.workers) == 2
    assert "Forgot 1 choice" in CliRunner().invoke(app, ["tune", model, "--forget"]).stderr
    assert not [*store.iterdir()]


@pytest.mark.slow
def test_a_timed_layout_whose_logits_are_wrong_is_not_chosen(model, store, no_children, monkeypatch):
    """The second layout gives the first's real answers, ten times as fast, but with their logits scaled."""
    first = []

    def run_trial(*args):
        if not first:
            first.append(trial.run_trial(*args))
            return first[0]
        wrong = [
            replace(answer, logprobs=[{token: 1.5 * value for token, value in row.items()} for row in answer.logprobs])
            for answer in first[0].answers
        ]
        return replace(first[0], layout=args[1], tokens_per_second=10 * first[0].tokens_per_second, answers=wrong)

    monkeypatch.setattr(tuner, "run_trial", run_trial)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    flags = "--device-map cpu --enforce-eager --context 64 --prompt-tokens 4 --new-tokens 4"
    result = CliRunner(env={"COLUMNS": "200"}).invoke(app, ["tune", model, *flags.split()])
    rows = {line.split("  ")[0]: line for line in result.stdout.splitlines()}
    assert "chosen" in rows["one process on the CPU (default)"]
    assert f"{first[0].tokens_per_second:,.1f}" in rows["one process on the CPU (default)"]
    assert "WRONG LOGITS" in rows["tensor parallelism over 2 ranks on the CPU"]
    assert "more replicas than users" in rows["2 replicas on the CPU"]
    assert (result.exit_code, [each.layout.changes for each in choices_for(model)]) == (1, [{}])


@pytest.fixture
def tuned(store, no_children, monkeypatch):
    """Tunes over layouts that are given as (estimate, speed), where no speed is a crash. Each takes 100 seconds."""

    def tune(time_limit=10_000, **given):
        layouts = tuple(Layout(name, {"replicas": 1}, 1, 1, estimate) for name, (estimate, _) in given.items())
        limits = []

        def run_trial(config, layout, survey, users, limit, start):
            limits.append(limit)
            if (speed := given[layout.name][1]) is None:
                return Result(layout, failure=CRASH, seconds=100)
            return Result(layout, tokens_per_second=speed, seconds=100, answers=[Answer([], [], [])])

        def plain(send, meter, job, placement, *answers):
            for _ in answers:
                send(Comparison("plain", 0, 0.1))

        monkeypatch.setattr(tuner, "run_trial", run_trial)
        monkeypatch.setattr(tuner, "monotonic", lambda: 100 * len(limits))
        monkeypatch.setattr(survey, "survey", lambda send, *_: send(replace(SURVEY, layouts=layouts)))
        monkeypatch.setattr("spanwise.diagnostics.bench.plain_side.run", plain)
        return tuner.Tuner(EngineConfig("model", LoadOptions()), SHORT, 1, time_limit, print).tune(), limits

    return tune


def test_the_measured_speed_decides_and_what_cannot_win_is_skipped(tuned):
    report, _ = tuned(default=(50, 40), hopeless=(30, 99), winner=(80, 60), crashing=(100, None), slow=(90, 20))
    assert [each.layout.name for each in report.results] == ["default", "crashing", "slow", "winner", "hopeless"]
    assert [each.layout.name for each in report.results if each.skipped] == ["hopeless"]
    assert report.chosen.layout.name == choices_for("model")[0].layout.name == "winner"
    assert [(each.severity, each.message) for each in report.findings] == [("warning", "crashing failed: it crashed.")]


def test_speeds_beyond_the_roofline_rule_nothing_out(tuned):
    report, _ = tuned(default=(50, 100), other=(48, 120))
    assert report.chosen.layout.name == "other"


def test_the_default_stays_unless_it_is_clearly_slower(tuned):
    assert tuned(default=(50, 40), other=(80, 41))[0].chosen.layout.name == "default"


def test_all_trials_share_the_time_limit_and_none_may_take_far_longer_than_the_others(tuned):
    report, limits = tuned(time_limit=150, default=(50, 40), second=(90, 50), third=(80, 70))
    assert (limits, report.results[2].skipped, report.chosen.layout.name) == ([150, 50], "out of time", "second")
    assert tuned(default=(50, 40), second=(90, 50))[1] == [10_000, 520]


def test_nothing_is_remembered_if_nothing_ran(tuned):
    report, _ = tuned(default=(50, None))
    assert (report.chosen, report.findings[0].severity, choices_for("model")) == (None, "error", [])


def test_a_choice_that_cannot_be_remembered_is_an_error_beside_the_table(tuned, monkeypatch):
    monkeypatch.setenv("SPANWISE_CACHE", "off")
    report, _ = tuned(default=(50, 40))
    assert report.chosen
    assert "SPANWISE_CACHE is off" in report.findings[0].message


def test_a_layout_that_hangs_is_ended():
    processes = []

    def start(function):
        command = [sys.executable, "-S", "-c", "import signal; signal.pause()"]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return processes[-1]

    layout = Layout("stages", {}, 2, 1, None)
    result = trial.run_trial(EngineConfig("model", LoadOptions()), layout, SURVEY, 1, 0, start)
    assert "wasn't done" in result.failure.message
    assert [each.wait() for each in processes] == [-9, -9]


def test_busy_gpus_are_left_alone(model):
    def surveyed(**options):
        config = EngineConfig(model, LoadOptions(requested_context=64, enforce_eager=True, **options))
        survey.survey((sent := []).append, None, config, SHORT, 1)
        return sent

    with spanwise.simulate("T4,RTX4090", faults=["gpu-busy"]):
        _, warning, found = surveyed()
        assert "GPU 1 is left out" in warning.message
        assert (found.options.gpus, len(found.layouts)) == ([0], 1)
        with pytest.raises(SpanwiseError, match="GPU 1 is in use"):
            surveyed(gpus=[1])
        assert "GPU 1" in surveyed(gpus=[1], include_busy=True)[-1].layouts[0].name

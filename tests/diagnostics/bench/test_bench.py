import json
import statistics
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from spanwise.cli.bench_tables import as_markdown
from spanwise.config import LoadOptions
from spanwise.diagnostics.bench import engine_side, measure, random_weights, stock_side
from spanwise.diagnostics.bench.benchmark import benchmark
from spanwise.diagnostics.bench.isolation import Isolation, Outcome
from spanwise.diagnostics.bench.job import Answer, Job, Workload
from spanwise.diagnostics.bench.logits import compare
from spanwise.diagnostics.bench.report import Figures, MixedFigures, Placement
from spanwise.diagnostics.bench.stand_ins import completed
from spanwise.engine.events import ModelInfo
from spanwise.findings import Finding, SpanwiseError
from spanwise.worker.worker import Worker
from support.isolation import InThisProcess

SHORT = Workload(6, 4, timed=True)


@pytest.fixture
def config_alone(tmp_path):
    tiny.tiny_model(num_hidden_layers=2).config.save_pretrained(tmp_path / "shape")
    return tmp_path / "shape"


@pytest.fixture(autouse=True)
def _few_requests(monkeypatch):
    """For the sides that run in this process."""
    for module in (engine_side, measure):
        monkeypatch.setattr(module, "CONCURRENCIES", (1, 2))
    monkeypatch.setattr("gc.freeze", lambda: None)


def bench(model, workload=SHORT, **options):
    return benchmark(Job(str(model), LoadOptions(**options), workload), InThisProcess(print, 1), True, lambda: None)


@pytest.mark.slow
def test_a_broken_link_is_blamed_on_stock_and_a_simulation_has_only_counts(config_alone):
    flags = "--simulate 2xRTX3090 --gpus 0,1 --fault peer-zeros --prompt-tokens 4 --new-tokens 4 --json"
    result = CliRunner().invoke(app, ["bench", str(config_alone), *flags.split()])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["version"], report["simulated"], report["random_weights"]) == (1, 1, True, True)
    assert [(each["reference"], each["agree"]) for each in report["logits"]] == [("stock", False), ("plain", True)]
    assert report["findings"][0]["cause"] == "peer-copy"
    assert "--skip-stock" in result.stderr
    for side in (report["spanwise"], report["stock"]):
        one, many = side["figures"]
        assert (one["requests"], many["requests"], side["placement"]["devices"]) == (1, 16, ["cuda:0", "cuda:1"])
        assert one["tokens_per_second"] is one["first_token_seconds"] is None
        assert 0 < one["syncs"] < one["launches"]
        assert many["launches"] < 2 * one["launches"]
    mixed = report["spanwise"]["mixed"]
    assert (mixed["requests"], mixed["tokens_per_second"], report["stock"]["mixed"]) == (64, None, None)
    assert mixed["share_in_step"] >= 0.95


@pytest.mark.transformers4
def test_both_sides_give_whole_answers_though_every_token_ends_one(tmp_path, monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=2)
    model.generation_config.eos_token_id = list(range(260))
    lengths, generate = [], stock_side.generate
    monkeypatch.setattr(stock_side, "generate", lambda *args: lengths.append((out := generate(*args)).shape[1]) or out)
    report = bench(tiny.save(tmp_path / "private" / "chatty", model))
    assert set(lengths) == {6 + 1, 6 + 4}
    assert (report.spanwise.failure, report.random_weights) == (None, False)
    assert not report.estimates  # for a CPU
    assert [(each.reference, each.agree) for each in report.logits] == [("stock", True)]
    ours, theirs = report.spanwise.figures[0].tokens_per_second, report.stock.figures[0].tokens_per_second
    assert report.as_dict()["ratios"][0]["tokens_per_second"] == ours / theirs
    text = as_markdown(report)
    assert f"| {ours / theirs:.2f} |" in text
    ours, theirs = report.spanwise.mixed.tokens_per_second, report.stock.mixed.tokens_per_second
    assert report.as_dict()["mixed_ratio"] == ours / theirs
    assert f"| {ours / theirs:.2f} |" in text
    assert torch.__version__ in text
    assert "chatty" in text
    assert "private" not in text


def test_quantized_logits_go_beside_the_plain_path_s_and_stock_needs_no_bitsandbytes(config_alone, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    report = bench(config_alone, replace(SHORT, timed=False), quantize="4bit", dtype="bfloat16")
    assert (report.spanwise.placement.quantization, report.stock.placement.quantization) == ("4-bit", None)
    assert [(each.reference, each.agree) for each in report.logits] == [("plain", True)]
    assert any("runs unquantized" in finding.message for finding in report.findings)


def test_an_8bit_cache_is_compared_with_a_full_one_and_its_rounding_is_no_disagreement(config_alone):
    job = Job(str(config_alone), LoadOptions(kv_cache="8bit"), replace(SHORT, timed=False))
    [plain] = benchmark(job, InThisProcess(print, 1), False, lambda: None).logits
    assert (plain.reference, plain.agree, plain.tolerance) == ("plain", True, 0.2)


def test_an_engine_that_a_fast_path_kills_runs_again_without(config_alone, monkeypatch):
    load = engine_side.LLMEngine.load

    def load_or_die(self):
        if not self._config.options.enforce_eager:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return load(self)

    monkeypatch.setattr(engine_side.LLMEngine, "load", load_or_die)
    report = bench(config_alone, replace(SHORT, timed=False))
    assert (report.findings[0].cause, report.findings[0].severity) == ("fast-path", "error")
    assert "illegal memory access" in report.findings[0].message
    assert (report.random_weights, report.logits[0].agree) == (True, True)


def test_fast_paths_are_listed_with_their_cards_and_stock_s_failure_is_a_result(config_alone, monkeypatch):
    def load(self, load=engine_side.LLMEngine.load) -> ModelInfo:
        self._notify(Finding("fast-path", "on cuda:1, a kernel gave wrong numbers.", severity="note"))
        return replace(load(self), fast_paths=frozenset({("a kernel", "cuda:0")}))

    def run_out(*args):
        raise SpanwiseError(Finding("out-of-memory", "it is full."))

    monkeypatch.setattr(engine_side.LLMEngine, "load", load)
    monkeypatch.setattr(stock_side, "_load", run_out)
    with spanwise.simulate("A40,T4"):
        report = bench(config_alone, replace(SHORT, timed=False), gpus=[0])
    text = as_markdown(report)
    assert f"| cuda:0 | {report.cards['cuda:0']} | a kernel |" in text
    assert "on cuda:1 (Tesla T4), a kernel" in text
    one, two = report.as_dict()["estimates"]
    assert one["tokens_per_second"] < two["tokens_per_second"] < 2 * one["tokens_per_second"]
    assert f"| 1 request: tokens a second | - | {one['tokens_per_second']:,.0f}"[:-1] in text
    assert "warning[out-of-memory]: stock transformers failed while loading: it is full." in text
    assert [(each.reference, each.agree) for each in report.logits] == [("plain", True)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_answer_among_many_is_a_disagreement(dtype):
    model = tiny.tiny_model(num_hidden_layers=2)

    def answer(prompt, claimed=None):
        tokens = [7, 8, 9, 10]
        top = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(-1).topk(20)
        logprobs = [
            dict(zip(*pair, strict=True)) for pair in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
        return Answer(claimed or prompt, tokens, logprobs)

    answers = [answer(list(range(start, start + 4 + start % 3))) for start in range(20, 25)]
    wrong = answer([30, 31, 32, 33], claimed=[40, 41, 42, 33])  # as if it had read another sequence's pages
    model, engine = model.to(getattr(torch, dtype)), Placement(dtype, None, ("cpu",))
    assert compare(model, "stock", answers, engine).agree
    assert not compare(model, "stock", [*answers, wrong], engine).agree


def test_counts_leave_out_the_warm_up_and_the_prefill():
    spent, seen, sent = [0, 0], set(), []

    def prepare(sizes):
        requests, new_tokens = len(sizes), sizes[0].new_tokens

        def answer():
            spent[0] += 5000 * (requests not in seen) + 300 * requests + (new_tokens - 1) * (40 + requests)
            spent[1] += 7 + (new_tokens - 1) * 3
            seen.add(requests)

        return answer

    measure.measure(prepare, Workload(8, 6, timed=False), lambda: tuple(spent), sent.append)
    assert Outcome(sent).every(Figures) == [Figures(1, launches=41, syncs=3), Figures(2, launches=42, syncs=3)]


@pytest.mark.transformers4
def test_random_weights_are_whole_and_repeatable(tmp_path, monkeypatch):
    monkeypatch.setattr(random_weights, "_SHARD", 20_000)
    tiny.tiny_model("gemma", num_hidden_layers=2, head_dim=8).config.save_pretrained(tmp_path / "shape")
    states = []
    for name in "ab":
        (tmp_path / name).mkdir()
        job = completed(Job(str(tmp_path / "shape"), LoadOptions(), SHORT), tmp_path / name, lambda message: None)
        model, info = AutoModelForCausalLM.from_pretrained(job.model, output_loading_info=True, **tiny.OFFLINE)
        assert not any(info.values())
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    first, second = (layer.mlp.up_proj.weight for layer in model.model.layers)
    assert not torch.equal(first, second)
    assert not model.model.norm.weight.any()  # Gemma's scale is 1 + weight
    assert [path.name for path in (tmp_path / "shape").iterdir()] == ["config.json"]


def test_nothing_is_written_for_a_model_that_does_not_fit(config_alone, tmp_path):
    job = Job(str(config_alone), LoadOptions(max_memory="1KiB"), SHORT)
    with spanwise.simulate("T4"), pytest.raises(SpanwiseError, match="out-of-memory"):
        completed(job, tmp_path, lambda message: None)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("time.sleep(600)", "no answer in"),
        ("os._exit(7)", "ended with status 7"),
        ("raise MemoryError('CUDA out of memory at /home/someone/x.py')", "MemoryError: CUDA out of memory at x.py"),
    ],
)
def test_a_side_that_hangs_or_crashes_keeps_what_it_has_sent(code, expected, tmp_path, monkeypatch):
    lines = ["import os, time", "from spanwise.diagnostics.bench.job import Stage", "def run(send, meter):"]
    (tmp_path / "doomed.py").write_text("\n".join([*lines, "  send(1)", "  send(Stage('going on'))", f"  {code}"]))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    outcome = Isolation(print, time_limit=1 if "sleep" in code else 600).run("it", "doomed:run")
    assert (outcome.every(int), outcome.stage.title) == ([1], "going on")
    assert expected in outcome.failure[0].message


def test_mixed_lengths_are_log_normal_up_to_the_workload_s_own():
    sizes = Workload(400, 128, True).mixed()
    prompts, answers = zip(*sizes, strict=True)
    assert (len(sizes), max(prompts), max(answers)) == (64, 400, 128)
    assert (statistics.median(prompts), statistics.median(answers), min(prompts), min(answers)) == (100, 32, 25, 8)
    assert abs(statistics.correlation(prompts, answers)) < 0.3
    assert sizes == Workload(400, 128, True).mixed()


def test_a_step_of_several_passes_lowers_the_share(config_alone, monkeypatch):
    def cut(self, batching, rows, cut=Worker._split_into_passes):
        return [each for row in rows for each in cut(self, batching, [row])]

    def share():
        job = Job(str(config_alone), LoadOptions(), replace(SHORT, timed=False))
        engine_side.run((sent := []).append, None, job, config_alone.parent)
        return Outcome(sent).last(MixedFigures)

    assert share() == MixedFigures(64, None, 1)
    monkeypatch.setattr(Worker, "_split_into_passes", cut)
    assert share().share_in_step < 0.05


def test_a_workload_shrinks_to_the_context():
    assert Workload(128, 128, True).within(100) == Workload(50, 50, True)
    assert Workload(8, 128, True).within(100) == Workload(8, 92, True)
    assert Workload(128, 8, True).within(100) == Workload(92, 8, True)


@pytest.mark.parametrize("flags", ["--json --markdown", "--time-limit 0", "--time-limit nan", "--new-tokens 1"])
def test_bad_usage_is_named(flags):
    result = CliRunner().invoke(app, ["bench", "m", *flags.split()])
    assert result.exit_code == 2
    assert flags.split()[0] in result.output

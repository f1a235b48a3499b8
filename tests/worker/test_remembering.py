"""A model that has run before skips its traces, trials and profile, but no proof, and gives the same answers."""

import os
import shutil
from collections import Counter
from dataclasses import replace
from importlib import import_module
from itertools import count

import pytest
import torch

import spanwise
import tiny
from spanwise.checkpoint.memo import memo_of
from spanwise.config import LoadOptions
from spanwise.planning.tracing.tracer import Tracer
from spanwise.runtime.loader import Loader
from spanwise.utils.memo import remembering
from spanwise.worker import cpu_linear, step_graphs
from spanwise.worker.budget import StepProfiler
from spanwise.worker.graphs import sampling
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.sampler import draw
from spanwise.worker.speculation.speculator import Speculation
from spanwise.worker.trial import Trial
from support.engines import TinyEngine, reference, saved, text


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPANWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))
    with remembering():
        yield


@pytest.fixture
def work(monkeypatch):
    """Counts the calls of what is slow."""
    counts = Counter()

    def counting(name, owner, method):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args, **kw: counts.update([name]) or original(*args, **kw))

    counting("traces", Tracer, "measure")
    counting("trials", Trial, "_decodes")
    counting("profiled", StepProfiler, "_measure")
    counting("captures", Trial, "capture")
    counting("proofs", Trial, "decodes_in")
    return counts


def start(folder, **options):
    loader = Loader.prepare(folder, LoadOptions.of(**{"gpus": "all", "context": 128} | options))
    loader.check()
    model, speculation = loader.load(), Speculation(loader.for_draft()) if "speculate" in options else None
    return TinyEngine(model, RankGroup.for_loaded(loader, model), speculation=speculation)


def assert_answers(engine, prompts, expected):
    torch.testing.assert_close(engine.answer(prompts).logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "cards"), [("llama", "2xA40"), ("qwen3_next", "T4")])
def test_a_second_start_measures_nothing_and_captures_graphs_among_running_answers(tmp_path, work, name, cards):
    prompts, expected = saved(name, tmp_path)
    with spanwise.simulate(cards):
        first = start(tmp_path, max_memory="4GiB").batching
        cold, shapes, budget, plan = work.copy(), set(first.runner.graphs), first.budget, first.runner.ranks.plan
        del first
        work.clear()
        engine = start(tmp_path, max_memory="4GiB")
        second = engine.batching
        assert (len(cold), len(shapes), cold["captures"]) == (5, 2, 2)
        assert work == {"captures": 1, "proofs": cold["proofs"] - 1}
        assert (second.budget, second.runner.ranks.plan.gpus) == (budget, plan.gpus)
        assert_answers(engine, prompts, expected)
        assert (set(second.runner.graphs), work["proofs"], engine.notes) == (shapes, cold["proofs"], [])


@pytest.mark.parametrize("is_late", [False, True])
def test_a_graph_that_passed_last_time_must_pass_again(tmp_path, is_late):
    prompts, expected = saved("llama", tmp_path)
    with spanwise.simulate("A40"):
        assert start(tmp_path).notes == []
    with spanwise.simulate("A40", [] if is_late else ["graph-wrong"]) as rig:
        engine = start(tmp_path)
        rig.faults |= {"graph-wrong"} if is_late else set()
        if is_late:  # the one that has been proved would be wrong too
            engine.batching.runner.graphs.clear()
        assert_answers(engine, prompts, expected)
        assert ["gave other logits" in note.message for note in engine.notes] == [True]
        assert not engine.batching.runner.graphs


def test_a_postponed_sampling_graph_proves_itself(llama_folder, monkeypatch):
    def sampled(engine):
        sequences = [engine.add(inputs, temperature=1, seed=1) for inputs in text(9, 9, 9)]
        engine.finish()
        return [sequence.tokens for sequence in sequences], [note.message for note in engine.notes]

    with spanwise.simulate("A40"):
        expected, _ = sampled(start(llama_folder))
        assert sampled(start(llama_folder)) == (expected, [])
        engine, calls = start(llama_folder), count()
        monkeypatch.setattr(sampling, "draw", lambda *args, **kw: draw(*args, **kw) + (next(calls) == 1))  # as captured
        tokens, [note] = sampled(engine)
        assert (tokens, "gave other tokens" in note) == (expected, True)


def test_the_cpus_kernels_are_proved_again(tmp_path, monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=1, intermediate_size=4096, eos_token_id=None).half().float()
    first = start(tiny.save(tmp_path, model), gpus=None, device_map="cpu").batching.fast.in_use
    monkeypatch.setattr(cpu_linear, "check", lambda *_: "gave wrong numbers")
    assert first - start(tmp_path, gpus=None, device_map="cpu").batching.fast.in_use == {(cpu_linear.IN_C.name, "cpu")}


def test_a_draft_model_is_remembered_too(tmp_path, work, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4, 8))
    model = tiny.tiny_model(num_hidden_layers=2, eos_token_id=None)
    folder, draft = tiny.save(tmp_path / "model", model), tiny.save(tmp_path / "draft", model)
    with spanwise.simulate("A40"):
        start(folder, speculate=draft)
        work.clear()
        engine = start(folder, speculate=draft)
        assert (work.keys(), work["captures"]) == ({"captures", "proofs"}, 2)
        answers = engine.answer(prompts := text(5, 40), steps=12)
        torch.testing.assert_close(answers.logits, reference(model, prompts, 12), rtol=1e-3, atol=1e-3)
        assert (work["captures"] > 2, engine.notes) == (True, [])


def test_a_remembered_trace_meets_the_memory_that_is_free_now(llama_folder, work):
    with spanwise.simulate("A40"):
        [gpu] = spanwise.plan(llama_folder, context=128).gpus
        work.clear()
        limited = LoadOptions.of(context=128, max_memory=gpu.weights + gpu.cache)
        assert not Loader.prepare(llama_folder, limited, with_remedies=False).plan.fits
        assert not work


def test_own_code_from_another_folder_is_in_the_key(tmp_path, llama_folder, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "modeling.py").write_text("from . import layers\nclass Model: pass")
    (layers := tmp_path / "elsewhere" / "layers.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = replace(
        Loader.read(llama_folder, LoadOptions()), model_class=import_module("elsewhere.modeling").Model
    )
    before = memo_of(checkpoint)
    layers.write_text("WIDTH = 2")
    assert before
    assert memo_of(checkpoint) != before


def key_of(folder, **options):
    return memo_of(Loader.read(folder, LoadOptions.of(**options))).key


@pytest.mark.parametrize("part", ["model", "adapter", "tokenizer"])
def test_any_file_that_is_written_changes_the_key(tmp_path, llama_folder, part):
    peft = pytest.importorskip("peft")
    for name in ("model", "tokenizer"):
        shutil.copytree(llama_folder, tmp_path / name)
    peft.get_peft_model(tiny.tiny_model(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "tokenizer": tmp_path / "tokenizer"}
    keys = [key_of(tmp_path / "model", **options) for _ in range(2)]
    for path in (paths := [*(tmp_path / part).iterdir()]):
        before = path.stat()
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
        keys.append(key_of(tmp_path / "model", **options))
    assert (keys[0], len(set(keys))) == (keys[1], 1 + len(paths))


def test_options_and_cards_change_the_key(llama_folder):
    changes = [{}, {"batch": 2}, {"quantize": "8bit"}, {"attention": "eager"}, {"num_hidden_layers": 4}]
    keys = [key_of(llama_folder, **options) for options in changes]
    for cards in ("A40", "T4", "2xT4"):
        with spanwise.simulate(cards):
            keys.append(key_of(llama_folder))
    assert len(set(keys) - {""}) == len(keys)
    assert key_of(llama_folder, task="generate", max_memory="1GiB") == keys[0]  # as the server's planner has them

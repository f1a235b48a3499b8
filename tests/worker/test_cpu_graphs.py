"""On the CPU, a common decode step is replayed without the model's Python, and never with another answer."""

import pytest
import torch

import tiny
from spanwise.kernels import cc
from spanwise.worker import batching
from spanwise.worker.graphs.cpu import CpuGraphPool
from spanwise.worker.graphs.recorder import Uncapturable
from support import shrunken
from support.engines import TinyEngine, reference, text

needs_compiler = pytest.mark.skipif(not cc.has_compiler(), reason="the kernels need a C compiler")


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(batching, "_EAGER_STEPS", 2)


def check_answers(engine, model, prompts, steps=8):
    expected = reference(model, prompts, steps)
    torch.testing.assert_close(engine.answer(prompts, steps, False).logits, expected, rtol=1e-3, atol=1e-3)


def batch_sizes(engine):
    return {shape.rows for shape in engine.batching.runner.graphs}


@torch.inference_mode()
def test_a_replay_has_views_writes_and_constants_as_the_code_does():
    weight = torch.randn(6, 6)

    def function(x):
        total = torch.tensor([1.0, 2.0, 3.0]).add_(x[0, :3])
        values, order = (x @ weight).T.reshape(2, 6).sort()
        values[:, :3] += total
        return torch.cat([values.relu_(), x[:, order[0]].unsqueeze_(0)[0] + torch.zeros(6).add_(1)]).double()

    program = CpuGraphPool().record(function, [torch.randn(2, 6)])
    for x in torch.randn(3, 2, 6):
        assert torch.equal(program(x), function(x))


@torch.inference_mode()
def test_memory_is_used_again_once_the_code_has_dropped_it():
    addresses = []

    def function(x):
        first = x + 1
        for _ in range(20):
            addresses.append((x := x.sin()).data_ptr())
        return x + first

    program = CpuGraphPool().record(function, [torch.randn(8)])
    assert len(set(addresses[-20:])) == 2
    assert torch.equal(program(x := torch.randn(8)), function(x))


@torch.inference_mode()
def test_another_branch_than_the_recorded_one_gives_nan():
    program = CpuGraphPool().record(lambda x: x + 1 if x.sum() > 0 else x - 1, [torch.ones(2)])
    assert program(-torch.ones(2)).isnan().all()
    assert program(torch.full([2], 2.0)).tolist() == [3, 3]


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: x * x.tolist()[0], lambda x: x * x.numpy()[0]])
@torch.inference_mode()
def test_code_that_takes_values_out_of_a_tensor_is_refused(function):
    with pytest.raises(Uncapturable):
        CpuGraphPool().record(function, [torch.ones(2)])


@needs_compiler
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_moe", "gemma3_text"])
def test_each_common_batch_size_is_replayed(family):
    engine = TinyEngine.of(model := shrunken.build(family, "text")[0])
    check_answers(engine, model, text(5, 40, 9))
    check_answers(engine, model, text(12))
    assert (engine.notes, batch_sizes(engine)) == ([], {1, 3})
    calls = []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    engine.answer(text(7), 8)
    assert len(calls) == 1  # the prefill


@needs_compiler
def test_a_model_that_cannot_be_recorded_runs_eagerly_with_one_note(monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=2)
    model.model.layers[1].register_forward_hook(lambda block, args, hidden: torch.tensor(hidden.tolist()))
    engine = TinyEngine.of(model)
    check_answers(engine, model, text(5, 9))
    check_answers(engine, model, text(5))
    assert ["graph replay isn't possible" in note.message for note in engine.notes] == [True]
    assert not batch_sizes(engine)


@needs_compiler
def test_a_graph_that_misses_some_of_the_work_is_not_used(monkeypatch):
    monkeypatch.setattr("spanwise.worker.graphs.cpu._Recorder.add_launch", lambda *_: None)
    engine = TinyEngine.of(model := tiny.tiny_model(num_hidden_layers=2))
    check_answers(engine, model, text(5, 9))
    assert ["graph replay gave other logits" in note.message for note in engine.notes] == [True]
    assert not batch_sizes(engine)

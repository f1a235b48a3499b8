"""Where attention is paged, sequences of very different lengths share their steps and keep their graphs."""

import random

import pytest

import spanwise
import tiny
from spanwise.hardware.gpus import describe_gpus
from spanwise.worker import step_graphs
from spanwise.worker.backends.padded import rectangles
from support.engines import TinyEngine, as_inputs, reference, text
from support.stages import InStages

CONTEXT = 4096


@pytest.fixture
def model():
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.tiny_model(num_hidden_layers=2, max_position_embeddings=CONTEXT, **heads)
    model.generation_config.eos_token_id = None
    return model


def passes_of(engine, monkeypatch):
    """A list that gets the rows of each forward pass, with the shape of its graph."""
    runner, passes = engine.batching.runner, []

    def recorded(parts, nans, shape, start=runner.start):
        passes.append(([row for part in parts for row in part.rows], shape))
        return start(parts, nans, shape)

    monkeypatch.setattr(runner, "start", recorded)
    return passes


def test_requests_of_log_normal_lengths_are_all_in_one_pass(model, monkeypatch):
    """To save time the prompts begin alike, so that each has only its last few tokens left to read."""
    monkeypatch.setattr(step_graphs, "ROWS", (1, 64))
    chance, shares, cuts = random.Random(0), [], []
    lengths = [min(int(chance.lognormvariate(6, 1)), CONTEXT - 64) for _ in range(72)]
    common = chance.choices(range(4, 50), k=max(lengths))
    with spanwise.simulate("A40"):
        engine = TinyEngine.of(model, CONTEXT, contexts=16)
        engine.add(as_inputs(common), 1)
        engine.finish()
        passes = passes_of(engine, monkeypatch)
        for length in lengths:  # eight join later, so that prefill and decode meet
            engine.add(as_inputs(common[:length] + chance.choices(range(50, 99), k=5)), chance.randint(8, 30))
        for _ in range(14):
            passes.clear()
            engine.step()
            largest = max((rows for rows, _ in passes), key=len)
            assert len(passes) == 1
            shares.append((len(largest), len(engine.scheduler.running)))
            cuts.append(len(rectangles(largest, engine.batching.budget.passes, gathers=True)))
    assert min(cuts) > 1  # where padding costs
    assert min(running for _, running in shares) > 50
    assert sum(rows for rows, _ in shares) >= 0.95 * sum(running for _, running in shares)


def test_a_pipeline_keeps_its_graphs_past_2048_tokens(model, tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 32))
    folder, prompts = tiny.save(tmp_path, model), text(2200, 5, 9, 20)
    expected = [logits.argmax(-1).tolist() for logits in reference(model, prompts, 24)]
    with spanwise.simulate("2xA40"):
        engine = InStages(folder, gpus=describe_gpus(), context=CONTEXT)
        passes, sequences = passes_of(engine, monkeypatch), [engine.add(inputs, 24) for inputs in prompts]
        engine.finish()
    long = [(len(rows), shape) for rows, shape in passes if any(row.location.start >= 2200 for row in rows)]
    assert all(shape for _, shape in long)
    assert (len(long), max(rows for rows, _ in long)) == (23, 2)
    assert [each.tokens[-24:] for each in sequences] == expected

"""An embedding in host memory changes no answer, and costs a decode step no wait."""

import copy
from dataclasses import replace

import pytest
import torch

import spanwise
import tiny
from spanwise.checkpoint.host_embedding import movable_embedding
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError
from spanwise.hardware.gpus import describe_gpus
from spanwise.planning.pipeline import plan_for_rank
from spanwise.runtime.loader import Loader
from spanwise.worker import step_graphs
from support import stages
from support.engines import TinyEngine, as_inputs, reference, saved, text

TABLE = "model.embed_tokens.weight"
ON_HOST = {"": 0, TABLE: "cpu"}


@pytest.fixture(autouse=True)
def _few_shapes(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (4,))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.tiny_model(num_hidden_layers=2)
    model.generation_config.eos_token_id = None
    return tiny.save(tmp_path_factory.mktemp("untied"), model)


def decode_cost(engine, rig):
    sequence = engine.add(text(9)[0], 99)
    for _ in range(3):
        engine.step()
    before = rig.launches, rig.syncs
    engine.step()
    cost = rig.launches - before[0], rig.syncs - before[1]
    sequence.stop()
    engine.finish()
    return cost


@pytest.mark.transformers4
def test_a_loaded_model_is_on_its_gpu_and_gives_the_same_bits(folder):
    with spanwise.simulate("A40"):
        whole, model = (spanwise.load(folder, device_map=places)[0] for places in ({"": 0}, ON_HOST))
        assert (model.get_input_embeddings().weight.device.type, model.device) == ("cpu", whole.device)
        assert (model.model.device, model.dtype, model.num_parameters()) == (
            whole.device,
            whole.dtype,
            whole.num_parameters(),
        )
        assert spanwise.plan(folder, device_map=ON_HOST).findings == ()
        ids = tiny.prompt_ids().to(model.device)
        assert torch.equal(copy.deepcopy(model)(ids).logits, whole(ids).logits)
        assert torch.equal(model.get_input_embeddings()(ids), whole.get_input_embeddings()(ids))
        with pytest.raises(SpanwiseError, match=r"id 260, but model\.embed_tokens has 260 rows"):
            model(ids.clamp(min=260))


@pytest.mark.transformers4
@pytest.mark.parametrize("options", [{}, {"speculate": "ngram"}], ids=["plain", "speculation"])
def test_the_engine_keeps_its_graphs_and_waits_no_more(folder, options):
    with spanwise.simulate("A40") as rig:
        whole, engine = (TinyEngine.load(folder, device_map=places, **options) for places in ({"": 0}, ON_HOST))
        assert (engine.notes, engine.batching.fast.in_use) == ([], whole.batching.fast.in_use)
        assert engine.batching.runner.graphs.keys() == whole.batching.runner.graphs.keys() != set()
        assert engine.worker.limits.runs_ahead
        if not options:  # whether a step gets drafts depends on its timing
            (launches, waits), (usual_launches, usual_waits) = decode_cost(engine, rig), decode_cost(whole, rig)
            assert (launches, waits) == (usual_launches + 1, usual_waits)
        prompts = [*text(5, 40), as_inputs([5, 6, 7] * 4)]
        for own, usual in zip(engine.answer(prompts).logits, whole.answer(prompts).logits, strict=True):
            assert torch.equal(own.argmax(-1), usual.argmax(-1)) if options else torch.equal(own, usual)


def test_a_hybrid_with_pictures(tmp_path):
    prompts, expected = saved("qwen3_5", tmp_path, "vision", tie_word_embeddings=False)
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(tmp_path, device_map={"": 0, "model.language_model.embed_tokens.weight": "cpu"})
        assert (engine.notes, bool(engine.batching.runner.graphs)) == ([], True)
        torch.testing.assert_close(engine.answer(prompts[-3:-1]).logits, expected[-3:-1], rtol=1e-3, atol=1e-3)


def test_the_first_stage_of_a_pipeline_has_it(folder, monkeypatch):
    def with_host_embedding(plan, *rest):
        return plan_for_rank(replace(plan, device_map=plan.device_map | {TABLE: "cpu"}), *rest)

    prompts = text(5, 40)
    expected = reference(spanwise.load(folder, device_map="cpu")[0], prompts)
    monkeypatch.setattr(stages, "plan_for_rank", with_host_embedding)
    with spanwise.simulate("2xA40", ["peer-zeros"]):
        engine = stages.InStages(folder, gpus=describe_gpus(), context=128)
        assert [model.get_parameter(TABLE).device.type for model in (engine.model, *engine.others)] == ["cpu", "meta"]
        torch.testing.assert_close(engine.answer(prompts).logits, expected, rtol=1e-3, atol=1e-3)
        assert (engine.notes, bool(engine.batching.runner.graphs)) == ([], True)


def test_a_graph_gives_no_answer_from_rows_that_the_model_did_not_ask_for(folder, monkeypatch):
    """Some models replace a placeholder's id before the lookup."""
    kind = type(tiny.tiny_model(num_hidden_layers=1).model)
    forward = kind.forward

    def replacing(model, input_ids=None, **kwargs):
        return forward(model, input_ids.clamp(max=60), **kwargs)

    monkeypatch.setattr(kind, "forward", replacing)
    with spanwise.simulate("A40"):
        engines = [TinyEngine.load(folder, device_map=places) for places in ({"": 0}, ON_HOST)]
        assert engines[1].batching.runner.graphs
        sequences = [engine.add(text(5)[0], 12) for engine in engines]
        for engine in engines:
            engine.finish()
        assert sequences[0].tokens == sequences[1].tokens
        assert not engines[1].batching.runner.graphs


@pytest.mark.parametrize(("tied", "name"), [(False, TABLE), (True, None)])
def test_only_an_untied_embedding_may_move(tied, name, tmp_path):
    checkpoint = Loader.read(tiny.save(tmp_path, tiny.tiny_model(tie_word_embeddings=tied)), LoadOptions())
    assert movable_embedding(checkpoint, checkpoint.skeleton("float32")) == name

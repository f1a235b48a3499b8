"""Packed embeddings, the heads that are tied to them, and layers whose rows have several types."""

import copy
import pickle

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch import nn
from transformers import AutoModelForCausalLM

import spanwise
import tiny
from checkpoint.test_gguf import IDS, model_of, write
from ggml_blocks import random_rows, reference
from packings import PACKINGS, random_packed
from spanwise.checkpoint.headers import StoredTensor
from spanwise.checkpoint.weights import WeightMatch
from spanwise.kernels.packed.layout import Packed, in_tiles
from spanwise.quantization.formats import ggml
from spanwise.quantization.formats.base import StoredMatrix
from spanwise.quantization.layers.experts import unpack_experts
from spanwise.quantization.layers.linear import JoinedLinear
from spanwise.quantization.loading import PackedLoading
from spanwise.quantization.recipe import Recipe, assign
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker import step_graphs
from support.engines import TinyEngine, text
from support.engines import reference as logits_of

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:a quantized layer's weight")]
CPU = torch.device("cpu")


def load(path):
    return spanwise.load(path, device_map="cpu", dtype="float32", enforce_eager=True)[0]


def assert_same(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A file, and the model that it holds. In transformers 5, Gemma's embedding has a class of its own."""
    model = model_of("gemma2", head_dim=8, query_pre_attn_scalar=8)
    return write(tmp_path_factory.mktemp("tied"), model, types=[Type.Q5_0, Type.Q8_0]), model


def test_a_tied_head_shares_the_codes_in_copies_too(tied):
    path, original = tied
    loaded = load(path)
    for model in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        model.tie_weights()
        assert isinstance(model.model.embed_tokens, type(original.model.embed_tokens))
        assert model.lm_head.codes is model.model.embed_tokens.codes
        assert_same(model, original)


def test_a_lookup_expands_only_its_rows(tied, monkeypatch):
    model, expand, rows = load(tied[0]), Packed.expand, []
    monkeypatch.setattr(Packed, "expand", lambda matrix, dtype: rows.append(matrix.rows) or expand(matrix, dtype))
    table, original = model.model.embed_tokens, tied[1].model.embed_tokens
    assert torch.equal(table(IDS[:, :5]), original(IDS[:, :5]))
    assert torch.equal(table.weight[-2, :], original.weight[-2])
    assert rows == [5, 1]
    with pytest.raises(RuntimeError, match="Inplace update"):
        table.weight[3].zero_()
    with pytest.raises(spanwise.SpanwiseError, match=r"id 260, but model\.embed_tokens has 260 rows"):
        model(IDS.clamp(min=260))


def test_new_tokens_expand_the_embedding_and_its_head(tied):
    model = load(tied[0])
    model.resize_token_embeddings(270, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model(IDS).logits[..., :260], tied[1](IDS).logits, rtol=1e-4, atol=1e-4)


def test_rows_are_taken_from_tiles_and_from_blocks_of_scales():
    rows = torch.tensor([95, 0, 17, 48, 17])
    nibbles, blocks = (random_packed(PACKINGS[name], (96, 96)) for name in ("4bit", "fp8-blocks"))
    for matrix in (nibbles._replace(codes=in_tiles(nibbles.codes, 32)), blocks):
        assert torch.equal(matrix.take(rows).expand(torch.float32), matrix.expand(torch.float32)[rows])


def test_a_model_of_types_that_safetensors_lack_is_saved_at_full_size(tied, tmp_path):
    model = load(tied[0])
    with pytest.warns(UserWarning, match="saved at full size"):
        model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), tied[1])
    assert model.lm_head.codes is model.model.embed_tokens.codes


def test_other_types_are_saved_packed(tmp_path):
    original = model_of(tie_word_embeddings=True)
    load(write(tmp_path, original, types=[Type.Q8_0])).save_pretrained(tmp_path / "saved")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "saved")
    assert_same(again := load(tmp_path / "saved"), original)
    assert again.model.layers[0].mlp.up_proj.packing == ggml.PACKINGS["Q8_0"]


def test_the_engine_looks_it_up_in_graphs_and_in_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (4,))
    original, prompts = model_of(), text(5, 20)
    original.generation_config.eos_token_id = None
    path = write(tmp_path, original, types=[Type.Q5_1, *[Type.F32] * 20])
    expected = logits_of(original, prompts)
    with spanwise.simulate("A40"):
        for place in (0, "cpu"):
            engine = TinyEngine.load(path, device_map={"": 0, "model.embed_tokens": place}, dtype="float32", context=64)
            assert engine.model.model.embed_tokens.codes.is_cpu == (place == "cpu")
            torch.testing.assert_close(engine.answer(prompts).logits, expected, rtol=1e-3, atol=1e-3)
            assert (engine.notes, bool(engine.batching.runner.graphs)) == ([], True)


def packed_from_parts(model, name, parts):
    """Load a layer from random blocks: a weight's name, a type, a shape and its rows for each part. Also returns the
    weights of each."""
    pairs, values = [], []
    for leaf, kind, shape, rows in parts:
        data, weight = random_rows(kind, shape), f"{name}.{leaf}"
        matrix = ggml.read_blocks(kind, data)
        stored = StoredMatrix(weight, shape, matrix.packing, {}, lambda *_, matrix=matrix: matrix, rows=tuple(rows))
        pairs.append((WeightMatch(weight, StoredTensor(shape, "float32", 0), (weight,)), stored))
        values.append(reference(kind, data))
    recipe = Recipe(assign({name: model.get_submodule(name)}, pairs))
    loading = PackedLoading(lambda *_: recipe, lambda _: CPU, CPU)
    loading.divert(model, {})
    loading.finish(model, {})
    return values


def assert_near(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4 * second.abs().max().item())


@pytest.mark.parametrize("rows", [(range(4, 6), range(4)), ([4, 1], [0, 2, 3, 5])])
def test_a_linear_layer_of_two_types(rows):
    model, inputs, weight = nn.Sequential(nn.Linear(256, 6)), torch.randn(2, 3, 256), torch.empty(6, 256)
    parts = [("weight", kind, (len(own), 256), own) for kind, own in zip(("Q6_K", "IQ2_S"), rows, strict=True)]
    weight[list(rows[0])], weight[list(rows[1])] = packed_from_parts(model, "0", parts)
    assert isinstance(model[0], JoinedLinear)
    assert_near(model(inputs), inputs @ weight.T + model[0].bias)
    model[0].weight.mul_(2)
    assert (type(model[0]), list(model.state_dict())) == (nn.Linear, ["0.bias", "0.weight"])
    assert torch.equal(model[0].weight, 2 * weight)


@pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no gpt-oss")
@torch.no_grad()
def test_interleaved_experts_whose_gate_and_up_projection_differ():
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    model, name = tiny.tiny_model("gpt_oss", head_dim=8, **sizes), "model.layers.0.mlp.experts"
    parts = [("gate_up_proj", kind, (4, 32, 32), range(n, 64, 2)) for n, kind in enumerate(("Q5_0", "Q8_0"))]
    gate, up, _ = packed_from_parts(model, name, [*parts, ("down_proj", "Q4_1", (4, 32, 32), ())])
    experts, routed = model.get_submodule(name), (torch.randn(2, 32) / 1e4, torch.tensor([[0, 3], [2, 0]]))
    output = experts(*routed, torch.ones(2, 2))
    unpack_experts(experts)
    assert torch.equal(experts.gate_up_proj[..., ::2], gate.mT)
    assert torch.equal(experts.gate_up_proj[..., 1::2], up.mT)
    assert_near(output, experts(*routed, torch.ones(2, 2)))

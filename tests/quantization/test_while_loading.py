"""`quantize`, and what a program may do with the packed model."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.falcon.modeling_falcon import FalconLinear

import spanwise
import tiny
from spanwise.kernels.packed import cpu_product
from spanwise.kernels.packed.plain import expand_whole
from spanwise.quantization.layers.experts import is_experts, unpack_experts
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.quantization.linear import is_linear
from spanwise.quantization.rounding import PACKINGS, round_into
from spanwise.utils.versions import TRANSFORMERS_5
from support import peaks, shrunken

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:a quantized layer's weight")]
IDS = torch.tensor([[11, 42, 23, 34, 15]])
fused_experts = pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no fused experts")


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def unpacked(model):
    """A copy that the model's own code runs, with the expanded weights."""
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if isinstance(module, PackedLinear):
            module.unpack()
        elif is_experts(module):
            unpack_experts(module)
    return model


@pytest.mark.parametrize(("bits", "most"), [("4bit", 0.085), ("8bit", 0.008)])
def test_the_rounding_error(bits, most):
    weights = torch.randn(64, 200, generator=torch.Generator().manual_seed(0))
    weights[1], weights[2], weights[3] = 0, 5, weights[3].abs()
    matrix = PACKINGS[bits].empty(weights.shape, weights.device)
    round_into(matrix, weights, weights.device)
    errors = expand_whole(matrix, torch.float32) - weights
    assert errors.norm() < most * weights[3:].norm()
    assert not errors[1].any()
    weights[5, 7] = torch.nan
    round_into(matrix, weights, weights.device)
    assert expand_whole(matrix, torch.float32)[5].isnan().any()  # damage isn't rounded away


@pytest.mark.parametrize(
    ("architecture", "bits"),
    [("gpt2", "8bit"), ("mixtral", "4bit"), ("mamba", "8bit")]
    + [pytest.param(name, "4bit", marks=fused_experts) for name in ("gpt_oss", "qwen3_next", "nemotron_h")],
)
def test_a_model_is_its_rounded_weights(architecture, bits, tmp_path):
    original = shrunken.build(architecture, "text")[0]
    original.save_pretrained(tmp_path / "original")
    model, _ = spanwise.load(tmp_path / "original", device_map="cpu", quantize=bits)
    expanded, weights = unpacked(model), dict(original.named_parameters())
    assert sum(weight.nbytes for weight in model.parameters()) < 0.9 * sum(each.nbytes for each in weights.values())
    for name, weight in expanded.named_parameters():
        wanted = weights[name].T if architecture == "gpt2" and ".c_" in name and weight.dim() == 2 else weights[name]
        assert (weight - wanted).norm() <= 0.1 * wanted.norm(), name
    torch.testing.assert_close(logits(model), logits(expanded), rtol=1e-4, atol=1e-4)

    with spanwise.simulate("T4,RTX3090", ["peer-zeros"]):
        split, _ = spanwise.load(tmp_path / "original", gpus="all", quantize=bits)
        split.save_pretrained(tmp_path / "packed")
        torch.testing.assert_close(logits(split), logits(model), rtol=1e-4, atol=1e-4)
    assert torch.equal(logits(spanwise.load(tmp_path / "packed", device_map="cpu")[0]), logits(model))
    _, pairs = peaks.compare(tmp_path / "original", 40, hardware="T4,RTX3090", quantize=bits)
    assert all(peak <= planned for planned, peak in pairs)


@fused_experts
def test_saved_experts_survive_a_model_s_renaming_of_old_files(tmp_path):
    original, inputs = shrunken.build("deepseek_ocr2", "vision")
    original.save_pretrained(tmp_path / "original")
    model, _ = spanwise.load(tmp_path / "original", quantize="4bit", images=0)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(spanwise.load(tmp_path / "packed", images=0)[0](**inputs).logits, model(**inputs).logits)


def test_on_the_machine(machine, llama_folder):
    model, _ = spanwise.load(llama_folder, gpus="all", quantize="4bit")
    assert isinstance(model.model.layers[0].mlp.up_proj, PackedLinear)
    assert model.lm_head.packing.bits == 8
    machine.assert_same(logits(model), logits(unpacked(model)))


@pytest.mark.parametrize("has_headers", [True, False])
def test_pickled_shards(llama_folder, tmp_path, has_headers):
    tensors = tiny.tiny_model().state_dict()
    files = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=has_headers)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (tmp_path / "config.json").write_bytes((llama_folder / "config.json").read_bytes())
    first, second = (logits(spanwise.load(each, quantize="4bit")[0]) for each in (tmp_path, llama_folder))
    assert torch.equal(first, second)


@pytest.fixture
def packed(llama_folder):
    return spanwise.load(llama_folder, device_map="cpu", quantize="4bit")[0]


def with_lora(model, targets=("q_proj", "down_proj")):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=list(targets), init_lora_weights=False))


def test_a_lora_trains_saves_and_merges(packed, llama_folder, tmp_path):
    expected, tuned = with_lora(unpacked(packed)), with_lora(packed)
    for model in (expected, tuned):
        model(IDS, labels=IDS).loss.backward()
    gradients = [[each.grad for each in model.parameters() if each.requires_grad] for model in (tuned, expected)]
    torch.testing.assert_close(*gradients)
    tuned.save_pretrained(tmp_path)
    with spanwise.simulate("T4,RTX3090", ["peer-zeros"]):
        again, _ = spanwise.load(llama_folder, gpus="all", quantize="4bit", adapter=tmp_path)
        torch.testing.assert_close(logits(again), logits(expected))
    with pytest.warns(match="expanded to full size"):
        merged = tuned.merge_and_unload()
    torch.testing.assert_close(logits(merged), logits(expected), rtol=1e-4, atol=1e-4)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(spanwise.load(tmp_path / "merged", device_map="cpu")[0]), logits(merged))


@fused_experts
def test_an_adapter_of_experts_gets_them_at_full_size(tmp_path):
    shrunken.build("qwen3_moe", "text")[0].save_pretrained(tmp_path / "original")
    model, _ = spanwise.load(tmp_path / "original", device_map="cpu", quantize="8bit")
    model.save_pretrained(tmp_path / "packed")
    config = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False)
    tuned = get_peft_model(unpacked(model), config)
    tuned.save_pretrained(tmp_path / "adapter")
    plan, pairs = peaks.compare(tmp_path / "packed", 16, hardware="T4", adapter=tmp_path / "adapter")
    assert "changes the experts" in plan.findings[0].message
    assert pairs[0][1] <= pairs[0][0]
    again, _ = spanwise.load(tmp_path / "packed", device_map="cpu", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(again), logits(tuned))
    with pytest.warns(match="changes quantized experts"):
        by_peft = PeftModel.from_pretrained(model, tmp_path / "adapter")
    torch.testing.assert_close(logits(by_peft), logits(tuned))


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.data.zero_(),
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight.__setitem__(slice(None), 0),
        lambda layer: setattr(layer.weight, "data", torch.zeros(64, 32)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(64, 32))),
    ],
)
@torch.no_grad()
def test_an_edit_of_a_weight_takes_effect(packed, edit):
    layer = packed.model.layers[0].mlp.up_proj
    assert torch.equal(layer(torch.eye(32)), layer.weight.T)
    assert (layer.weight.shape, layer.weight.dtype, type(layer)) == ((64, 32), torch.float32, PackedLinear)
    edit(layer)
    assert not layer(torch.eye(32)).any()


def test_it_can_be_copied_cast_and_unpacked_for_transformers(packed, tmp_path):
    expected = logits(packed)
    assert torch.equal(logits(pickle.loads(pickle.dumps(packed))), expected)
    unpacked(packed).save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, **tiny.OFFLINE)), expected)
    assert next(packed.model.layers[0].parameters()).dtype == torch.float32  # whatever the scales have
    assert packed.half().model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    torch.testing.assert_close(logits(packed).float(), expected, rtol=0, atol=0.1)


def test_the_smallest_layers_stay_in_8_bits(tmp_path):
    model, _ = spanwise.load(tiny.save(tmp_path, tiny.tiny_model(intermediate_size=256)), quantize="4bit")
    layers = model.model.layers[0].named_modules()
    finer = [name for name, layer in layers if isinstance(layer, PackedLinear) and layer.packing.bits == 8]
    assert finer == ["self_attn.k_proj", "self_attn.v_proj"]
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(spanwise.load(tmp_path / "packed")[0]), logits(model))


def test_an_adapter_beside_the_packed_weights(packed, tmp_path):
    packed.save_pretrained(tmp_path)
    (tuned := with_lora(spanwise.load(tmp_path, device_map="cpu")[0])).save_pretrained(tmp_path)
    torch.testing.assert_close(logits(spanwise.load(tmp_path, device_map="cpu")[0]), logits(tuned))


@pytest.mark.parametrize("compiler", ["", "no-such-compiler"])
def test_the_cpu_kernel_s_layout_is_planned_and_can_be_exchanged(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    cpu_product._compiled.cache_clear()
    folder = tiny.save(tmp_path, tiny.tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=2))
    options = {"device_map": "cpu", "quantize": "4bit"}
    fast, plain = (spanwise.load(folder, enforce_eager=eager, **options)[0] for eager in (False, True))
    tables = [module.packed.table for module in fast.modules() if isinstance(module, PackedLinear)]
    held = sum(tensor.nbytes for tensor in (*fast.parameters(), *tables) if tensor is not None)
    assert held <= spanwise.plan(folder, **options).cpu_weights
    expected = logits(plain)
    assert (logits(fast) - expected).abs().max() < 0.1 * expected.abs().max()
    plain.load_state_dict(fast.state_dict())
    torch.testing.assert_close(logits(plain), expected)


def test_layers_that_have_no_packed_form_are_named(tmp_path):
    tiny.tiny_model("jetmoe", num_hidden_layers=2, kv_channels=8).save_pretrained(tmp_path)
    assert "have no packed form" in spanwise.plan(tmp_path, quantize="4bit").findings[0].message


@pytest.mark.parametrize(
    ("forward", "is_packed"),
    [
        (FalconLinear.forward, True),
        (lambda layer, x: x @ layer.weight.T, False),
        (lambda layer, x: FalconLinear.forward(layer, x).float(), False),
        (lambda layer, x: FalconLinear.forward(layer, x).clamp(-65504, 65504), False),
        (lambda layer, x: FalconLinear.forward(layer, x) * layer.scale, False),
    ],
)
def test_a_subclass_of_linear_counts_by_what_it_computes(forward, is_packed):
    assert is_linear(type("Own", (torch.nn.Linear,), {"forward": forward})(4, 4)) == is_packed

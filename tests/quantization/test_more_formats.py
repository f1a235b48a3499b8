"""ModelOpt's and AutoRound's settings, quantizers' layouts for experts, and formats that have no reader."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import spanwise
import tiny
from quantized_checkpoints import CHECKPOINTS, IDS, ON_THE_CPU, adding, altered, assert_reference, config_of, dropping
from spanwise.quantization.formats.modelopt import ModelOpt
from spanwise.quantization.formats.nvfp4 import NVFP4
from support.hub import Hub

pytestmark = pytest.mark.transformers4
MLX = {"bits": 4, "group_size": 64}
GPT_OSS, LLAMA_4, MIXED = "ct-w4a16-gptoss", "modelopt-fp8nvfp4-llama4", "modelopt-mixed-moe"


def load(folder, **options):
    return spanwise.load(folder, device_map="cpu", dtype="float32", enforce_eager=True, **options)[0]


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({name: each for name, each in config.items() if each is not None}))
    return folder


@pytest.mark.parametrize("name", ON_THE_CPU)
@torch.no_grad()
def test_it_stays_packed_and_is_saved_so(name, tmp_path):
    config_of(CHECKPOINTS / name)
    model = load(CHECKPOINTS / name)
    assert_reference(logits := model(IDS).logits, CHECKPOINTS / name)
    full_size = [name for name, weight in model.named_parameters() if re.search(r"(up|down)_proj(\.weight)?$", name)]
    assert not full_size
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(IDS).logits, logits)


@pytest.mark.parametrize("on_the_hub", [False, True])
@torch.no_grad()
def test_modelopt_s_own_file_is_enough_even_for_a_protected_script(on_the_hub, tmp_path, tmp_path_factory, monkeypatch):
    with_config(altered(tmp_path, MIXED), quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text((CHECKPOINTS / MIXED / "hf_quant_config.json").read_text())
    with closing(Hub()) as hub, spanwise.protect(dtype="float32", enforce_eager=True):
        hub.stand_in(monkeypatch, cache := tmp_path_factory.mktemp("cache"))
        name = hub.add("org/model", tmp_path) if on_the_hub else tmp_path
        assert_reference(AutoModelForCausalLM.from_pretrained(name, cache_dir=cache)(IDS).logits, CHECKPOINTS / MIXED)


def test_a_protected_script_refuses_scales_that_nothing_describes(tmp_path):
    """As when the cache lacks hf_quant_config.json, because transformers has filled it."""
    tiny.save(tmp_path)
    tensors, layer = load_file(file := tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj"
    codes = {f"{layer}.weight": tensors[f"{layer}.weight"].to(torch.float8_e4m3fn)}
    save_file(tensors | codes | {f"{layer}.weight_scale": torch.tensor(2.0)}, file, {"format": "pt"})
    with spanwise.protect(), pytest.raises(spanwise.SpanwiseError, match="weight_scale"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@torch.no_grad()
def test_modelopt_without_a_quant_method_and_with_an_affine_cache(tmp_path):
    folder = altered(tmp_path, MIXED, {"quant_method": None}, adding("model.layers.0.self_attn.k_proj.k_bias", 32))
    assert_reference(load(folder)(IDS).logits, CHECKPOINTS / MIXED)


def test_modelopt_s_exclusions_are_wildcards_for_any_nesting():
    excluded = ["language_model.model.layers.0*", "*.self_attn"]
    reader = ModelOpt({"quant_algo": "NVFP4", "group_size": 32, "exclude_modules": excluded})
    layers = "0.mlp.up_proj", "1.self_attn.q_proj", "1.mlp.up_proj"
    packings = [reader.expected(f"model.language_model.layers.{layer}") for layer in layers]
    assert packings == [None, None, replace(NVFP4, group=32)]


@torch.no_grad()
def test_experts_in_a_nested_list_and_partly_full_size(tmp_path):
    """As llm-compressor 0.10 names them. One square matrix is left unquantized, so the layer is put together."""
    config_of(CHECKPOINTS / GPT_OSS)
    expanded = load(CHECKPOINTS / GPT_OSS, quantization_config={"dequantize": True})
    down_proj = expanded.model.layers[1].mlp.experts.down_proj

    def change(tensors):
        dropping("1.mlp.experts.2.down_proj.weight")(tensors)
        tensors["model.layers.1.mlp.experts.2.down_proj.weight"] = down_proj[2].T.contiguous()
        for name in list(tensors):
            tensors[name.replace(".experts.", ".experts.experts.")] = tensors.pop(name)

    model = load(altered(tmp_path, GPT_OSS, {"version": "0.14.0"}, change))
    assert [hasattr(block.mlp.experts, "stacks") for block in model.model.layers] == [True, False]
    assert_reference(model(IDS).logits, CHECKPOINTS / GPT_OSS)


@torch.no_grad()
def test_a_stack_that_is_expanded_is_turned_as_the_model_holds_it(tmp_path):
    name, stack = "ct-nvfp4repacked-gptoss", "model.layers.0.mlp.experts.gate_up_proj"
    config_of(CHECKPOINTS / name)
    weight = load(CHECKPOINTS / name, quantization_config={"dequantize": True}).get_parameter(stack)

    def change(tensors):
        dropping(f"{stack}.")(tensors)
        tensors[stack] = weight

    assert_reference(load(altered(tmp_path, name, change=change))(IDS).logits, CHECKPOINTS / name)


@torch.no_grad()
def test_tensors_that_repack_moe_leaves_under_each_expert_s_weight(tmp_path):
    def change(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name.replace(".weight_", ".weight.weight_")] = tensors.pop(name)

    assert_reference(load(altered(tmp_path, "ct-w4a16-moe", change=change))(IDS).logits, CHECKPOINTS / "ct-w4a16-moe")


def test_llama_4_s_experts_take_an_adapter_beside_them_or_on_them():
    peft = pytest.importorskip("peft")
    config_of(CHECKPOINTS / LLAMA_4)
    model = peft.get_peft_model(load(CHECKPOINTS / LLAMA_4), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)
    settings = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.warns(UserWarning, match="expanded to full size"):
        model = peft.get_peft_model(load(CHECKPOINTS / LLAMA_4), settings)
    assert_reference(model(IDS).logits, CHECKPOINTS / LLAMA_4)


@pytest.mark.parametrize(
    ("name", "settings", "change", "words"),
    [
        (MIXED, {"quant_algo": "W4A16_AWQ"}, None, "quantization.*ModelOpt with the algorithm W4A16_AWQ"),
        (MIXED, None, adding("model.layers.1.self_attn.o_proj.pre_quant_scale", 64), "quantization.*pre_quant_scale"),
        (MIXED, None, dropping("0.mlp.experts.1.up_proj.weight_scale_2"), "no file has.*weight_scale_2"),
        (MIXED, {"quant_algo": "FP8", "quantized_layers": {}}, None, "which its settings don't call for"),
        ("autoround-gptq-moe", {"packing_format": "auto_round"}, None, "zero points.*packing_format"),
        ("autoround-gptq-moe", {"packing_format": "auto_round:llm_compressor"}, None, "llm_compressor layout"),
        ("autoround-awq-dense", {"rotation_config": {"block_size": 32}}, None, "unread.*rotation_config"),
        (GPT_OSS, {"version": "0.18.0"}, None, "quantization.*llm-compressor 0.12 and 0.13"),
        (GPT_OSS, None, dropping("1.mlp.experts.3.up_proj.bias"), "left random.*gate_up_proj_bias"),
        (GPT_OSS, None, adding("model.layers.0.mlp.experts.down_proj_scale", 4, 64, 1), "quantization.*repack_moe"),
    ],
)
def test_what_can_t_be_read_rightly_is_refused(tmp_path, name, settings, change, words):
    with pytest.raises(spanwise.SpanwiseError, match=words):
        load(altered(tmp_path, name, settings, change))


@pytest.mark.parametrize(
    ("title", "config", "leaves", "file"),
    [
        ("MLX", {"quantization": MLX, "quantization_config": MLX}, [], "model"),
        ("MLX", {}, ["biases"], "model"),
        ("EXL3", {"quantization_config": {"quant_method": "exl3", "bits": 4.5}}, ["trellis"], "model"),
        ("EXL2", {}, ["q_invperm"], "output"),
    ],
)
def test_a_format_without_a_reader_is_named(tmp_path, title, config, leaves, file):
    with_config(altered(tmp_path, "awq-gemm-dense"), **{"quantization_config": None} | config)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    tensors |= {f"model.layers.0.mlp.up_proj.{leaf}": torch.ones(4) for leaf in leaves}
    save_file(tensors, tmp_path / f"{file}.safetensors")
    with pytest.raises(spanwise.SpanwiseError, match=f"is in {title}") as caught:
        spanwise.plan(tmp_path)
    assert [finding.cause for finding in caught.value.findings] == ["quantization"]

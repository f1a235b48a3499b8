"""Checkpoints that each format's own library wrote, against the logits of that library's expansion."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import spanwise
from quantized_checkpoints import (
    CHECKPOINTS,
    IDS,
    NAMES,
    ON_THE_CPU,
    adding,
    altered,
    assert_reference,
    config_of,
    dropping,
)
from support import engines, peaks

pytestmark = pytest.mark.transformers4


def one_block_each(folder):
    """The first block on GPU 0, with the embeddings, and the second on GPU 1."""
    blocks = [name for gpu in spanwise.plan(folder, gpus=[0]).gpus for name in gpu.blocks]
    return {"": 0, blocks[-1]: 1}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ON_THE_CPU])
@torch.no_grad()
def test_it_stays_packed_on_mixed_cards(name, tmp_path):
    folder = CHECKPOINTS / name
    config_of(folder)
    with spanwise.simulate("T4,RTX3090", ["peer-zeros"]) as rig:
        options = {"device_map": one_block_each(folder), "dtype": "float32", "context": 100, "images": 0}
        plan = spanwise.plan(folder, **options)
        assert {finding.severity for finding in plan.findings} <= {"note"}
        model, _ = spanwise.load(folder, **options)
        logits = model(IDS).logits
        assert_reference(logits, folder)
        for length in (64, 98):  # experts take a short prompt token by token
            model.generate(torch.arange(3, 3 + length)[None], max_new_tokens=2, do_sample=False, eos_token_id=None)
        assert all(0 < rig.peak_memory[gpu.index] <= gpu.needed for gpu in plan.gpus)
        model.save_pretrained(tmp_path)
        assert torch.equal(spanwise.load(tmp_path, **options)[0](IDS).logits, logits)
        assert rig.peer_copies == 0
    in_16_bits = sum(weight.nbytes for weight in spanwise.load(folder, device_map="cpu")[0].parameters())
    assert in_16_bits <= 1.05 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", [name for name in NAMES if "vision" not in name])
def test_a_config_alone_gives_the_same_sizes(name, tmp_path):
    config_of(CHECKPOINTS / name)
    shutil.copy(CHECKPOINTS / name / "config.json", tmp_path)
    with spanwise.simulate("A40"):
        whole, alone = (spanwise.plan(each, context=8).gpus[0].weights for each in (CHECKPOINTS / name, tmp_path))
    assert alone == pytest.approx(whole, rel=0.03)


@pytest.mark.parametrize(
    "name", ["gptq-4asymact-dense", "awq-gemm-moe", "ct-w8a16-moe", "fp8-block-moe", "mxfp4-random-gptoss"]
)
def test_it_batches(name):
    folder, prompts = CHECKPOINTS / name, engines.text(5, 50, 9)
    config_of(folder)
    expected = engines.reference(spanwise.load(folder, device_map="cpu", dtype="float32")[0], prompts)
    with spanwise.simulate("T4,RTX3090", ["peer-zeros"]):
        engine = engines.TinyEngine.load(folder, device_map=one_block_each(folder), dtype="float32")
        answers = engine.answer(prompts)
    assert answers.batched
    assert not answers.alone
    torch.testing.assert_close(answers.logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("dtype", "context"), [("float16", 200), ("bfloat16", 9)])
def test_in_16_bits_the_peak_is_within_the_plan(dtype, context):
    _, pairs = peaks.compare(CHECKPOINTS / "gptq-4asymact-dense", context, batch=2, hardware="T4,RTX3090", dtype=dtype)
    assert all(peak <= planned for planned, peak in pairs)


@pytest.mark.parametrize(
    ("name", "settings", "change", "words"),
    [
        ("gptq-4sym-dense", {"bits": 3}, None, "doesn't read GPTQ with 3-bit codes"),
        ("gptq-4sym-dense", {"checkpoint_format": "marlin"}, None, "the marlin layout"),
        ("gptq-4sym-dense", {"group_size": 64}, None, "scales is stored as"),
        ("gptq-4sym-dense", {"dynamic": 3}, None, "isn't as gptq writes it"),
        ("gptq-4sym-dense", None, dropping("1.mlp.up_proj.qzeros"), "no file has model.layers.1.mlp.up_proj.qzeros"),
        ("gptq-4sym-dense", {"dynamic": {"-:(": {}}}, None, "isn't as gptq writes it"),
        ("autoround-gptq-moe", {"bits": 2}, None, "AutoRound with 2-bit codes.*auto-round"),
        ("gptq-4asymact-dense", None, dropping("g_idx"), "no file has"),
        ("gptq-4sym-dense", None, dropping("1.mlp.up_proj"), "would be left random"),
        ("gptq-4asymact-dense", {"desc_act": False}, None, "g_idx"),
        ("gptq-4sym-moe", None, dropping("1.mlp.experts.2."), "3 experts"),
        ("gptq-4sym-dense", None, adding("model.layers.0.mlp.up_proj.bias", 128, value=0.1), "unread.*up_proj.bias"),
        ("awq-gemm-dense", {"online_hadamard": True}, None, "unread.*online_hadamard"),
        ("fp8-block-moe", None, adding("model.layers.0.self_attn.q_proj.smoothing", 64), "unread.*smoothing"),
        ("awq-gemm-dense", {"version": "gemv"}, None, "the gemv layout"),
        ("awq-gemm-dense", None, adding("model.layers.0.mlp.act.scales", 128), "such as model.layers.0.mlp.act.scales"),
        ("ct-w4a16-dense", None, adding("model.layers.0.mlp.up_proj.weight_global_scale", 1), "weight_global_scale"),
        ("ct-w4a16-dense", {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse weights"),
        ("ct-w8a8-dense", None, dropping("0.mlp.up_proj.weight_scale"), "no file has"),
        (
            "ct-w4a16-dense",
            {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            None,
            "rotates activations",
        ),
    ],
)
def test_a_variant_or_damage_is_a_finding(tmp_path, name, settings, change, words):
    with pytest.raises(spanwise.SpanwiseError, match=words):
        spanwise.load(altered(tmp_path, name, settings, change), device_map="cpu")


@torch.no_grad()
def test_the_zero_biases_of_older_gptq_files_are_passed_over(tmp_path):
    folder = altered(tmp_path, "gptq-4sym-dense", change=adding("model.layers.0.mlp.up_proj.bias", 128))
    assert not [each for each in spanwise.plan(folder).findings if each.severity != "note"]
    assert_reference(spanwise.load(folder, dtype="float32")[0](IDS).logits, CHECKPOINTS / "gptq-4sym-dense", 1e-3)


def test_a_matrix_that_the_model_does_not_use_is_passed_over(tmp_path):
    def add_head(tensors):
        tensors |= {
            name.replace("model.layers.0", "mtp"): each.clone() for name, each in tensors.items() if ".0." in name
        }

    assert "quantization" not in {
        each.cause for each in spanwise.plan(altered(tmp_path, "fp8-block-dense", change=add_head)).findings
    }
    assert spanwise.load(tmp_path)[0](IDS).logits.isfinite().all()


@torch.no_grad()
def test_experts_that_are_only_partly_quantized_are_expanded(tmp_path):
    expert = "model.layers.1.mlp.experts.2.down_proj"

    def expand(tensors):
        scales = tensors.pop(f"{expert}.weight_scale_inv").repeat_interleave(32, 0).repeat_interleave(32, 1)
        tensors[f"{expert}.weight"] = tensors[f"{expert}.weight"].float() * scales

    folder = altered(tmp_path, "fp8-block-moe", change=expand)
    plan, pairs = peaks.compare(folder, 16, hardware="T4", dtype="float32")
    assert "expanded to full size" in plan.findings[0].message
    assert all(peak <= planned for planned, peak in pairs)
    assert_reference(spanwise.load(folder, dtype="float32")[0](IDS).logits, CHECKPOINTS / "fp8-block-moe", 1e-3)


@pytest.mark.parametrize("name", ["gptq-4asymact-dense", "fp8-block-moe", "mxfp4-random-gptoss"])
def test_expanding_on_request_is_planned_so_on_any_cards(name):
    config_of(CHECKPOINTS / name)
    plan, pairs = peaks.compare(
        CHECKPOINTS / name, 16, hardware="RTX4090,RTX3090", quantization_config={"dequantize": True}
    )
    assert plan.quantization is None
    model, _ = spanwise.load(CHECKPOINTS / name, dtype="float32", quantization_config={"dequantize": True})
    assert all(weight.is_floating_point() for weight in model.parameters())
    assert_reference(model(IDS).logits, CHECKPOINTS / name)
    assert all(peak <= planned for planned, peak in pairs)


@torch.no_grad()
def test_nvfp4(tmp_path):
    """The codes of a 4-bit checkpoint, taken for FP4 ones, against weights that are expanded here."""
    expanded, fp4 = {}, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def as_nvfp4(tensors):
        for layer in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
            codes = tensors[f"{layer}_packed"].view(torch.uint8)
            scales = (torch.rand(len(codes), codes.shape[1] // 8) * 400).to(torch.float8_e4m3fn)
            tensors |= {
                f"{layer}_packed": codes,
                f"{layer}_scale": scales,
                f"{layer}_global_scale": torch.tensor([8e3]),
            }
            values = fp4[torch.stack((codes & 15, codes >> 4), -1).flatten(1).long()]
            expanded[layer] = values * scales.float().repeat_interleave(16, 1) / 8e3

    scheme = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}}
    settings = {"format": "nvfp4-pack-quantized", "config_groups": {"group_0": scheme}}
    model, _ = spanwise.load(altered(tmp_path, "ct-w4a16-dense", settings, as_nvfp4), dtype="float32")
    for name, weight in expanded.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        torch.testing.assert_close(layer.weight.clone(), weight, rtol=1e-3, atol=1e-6)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(spanwise.load(tmp_path / "saved", dtype="float32")[0](IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("key", ["compression_config", "no_config"])
def test_codes_are_never_taken_for_weights(tmp_path, key):
    config = altered(tmp_path, "ct-w8a8-dense") / "config.json"
    config.write_text(config.read_text().replace("quantization_config", key))
    if key == "no_config":
        assert "config.json doesn't describe" in spanwise.plan(tmp_path).findings[0].message
    else:
        assert_reference(spanwise.load(tmp_path, dtype="float32")[0](IDS).logits, CHECKPOINTS / "ct-w8a8-dense")


def test_a_protected_script_needs_no_device_map():
    with spanwise.simulate("2xRTX3090", ["peer-zeros"]), spanwise.protect(dtype="float32"), torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "gptq-4sym-dense").to("cuda:1")
        assert model.model.layers[0].mlp.up_proj.fast_path.device == torch.device("cuda:1")
        assert_reference(model(IDS).logits, CHECKPOINTS / "gptq-4sym-dense")


def test_a_variant_that_goes_to_transformers_is_planned_and_checked(tmp_path):
    folder = altered(tmp_path, "fp8-block-moe", change=adding("model.layers.0.self_attn.q_proj.smoothing", 64))
    plan, pairs = peaks.compare(folder, 16, hardware="RTX4090,RTX3090", ignore_unread=True)
    assert (plan.quantization, "expands it to full size" in plan.findings[1].message) == (None, True)
    assert plan.findings[0].cause == "unread"
    assert all(peak <= planned for planned, peak in pairs)

    tensors = load_file(folder / "model.safetensors")  # under names that transformers has no rule for
    save_file(
        {name.replace(".down_proj", ".down") if ".experts." in name else name: each for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.raises(spanwise.SpanwiseError, match="random"):
        spanwise.load(folder, ignore_unread=True)

"""Plans for real sizes, from a config alone."""

import json
import re

import pytest
from typer.testing import CliRunner

import spanwise
from spanwise.cli import app
from spanwise.utils.units import GiB

LLAMA_13B = {
    "model_type": "llama",
    "torch_dtype": "float16",
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "max_position_embeddings": 2048,
}
INTERNVL_78B = {
    "model_type": "internvl",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen2",
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 151674,
    },
    "vision_config": {
        "hidden_size": 3200,
        "intermediate_size": 12800,
        "num_hidden_layers": 45,
        "num_attention_heads": 25,
        "norm_type": "rms_norm",
        "use_qk_norm": True,
    },
}

COMPRESSED_INT8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"}}},
}


@pytest.fixture
def plan(tmp_path):
    def plan(config, hardware, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with spanwise.simulate(hardware) as rig:
            made = spanwise.plan(tmp_path, **options)
            assert not any(rig.peak_memory.values())
            return made

    return plan


def total(plan, part):
    return round(sum(getattr(gpu, part) for gpu in plan.gpus) / GiB, 1)


def test_internvl_78b_fits_on_four_a40s(plan):
    made = plan(INTERNVL_78B, "4xA40", context=8192)
    assert (made.fits, total(made, "weights"), total(made, "cache")) == (True, 146.0, 2.5)
    assert all(1.5 * GiB < gpu.activations < 2.5 * GiB for gpu in made.gpus)


def test_a_vision_tower_is_not_quantized(plan):
    packed = 70.2e9 + 151674 * 8192  # the blocks and the head
    language, rest = packed / GiB, 146.0 - 2 * packed / GiB
    assert total(plan(INTERNVL_78B, "4xA40", context=64, quantize="8bit"), "weights") == pytest.approx(
        language + rest, abs=0.2
    )


@pytest.mark.parametrize(
    ("hardware", "options", "used"),
    [("2xRTX4090", {}, [0, 1]), ("2xRTX4090", {"quantize": "8bit"}, [0]), ("RTX3060,A40,RTX3060", {}, [1])],
)
def test_the_fewest_gpus_are_chosen(plan, hardware, options, used):
    made = plan(LLAMA_13B, hardware, **options)
    assert (made.fits, made.context, [gpu.index for gpu in made.gpus]) == (True, 2048, used)


def test_unequal_cards_end_up_equally_full(plan):
    small, large = (gpu.needed / gpu.available for gpu in plan(LLAMA_13B, "RTX3060,RTX4090", gpus="all").gpus)
    assert small == pytest.approx(large, abs=0.05)


def test_each_remedy_works(plan):
    def refused(hardware, **options):
        made = plan(LLAMA_13B, hardware, **options)
        assert not made.fits
        assert "GiB too large" in made.findings[0].message
        return made.findings[0].fix

    fix = refused("RTX4090")
    assert "--context" not in fix
    for remedy, hardware, options in [
        ("--quantize 8bit", "RTX4090", {"quantize": "8bit"}),
        ("--quantize 4bit", "RTX4090", {"quantize": "4bit"}),
        ("1 more GPU", "2xRTX4090", {}),
        ("--offload", "RTX4090", {"offload": True}),
    ]:
        assert remedy in fix
        assert plan(LLAMA_13B, hardware, **options).fits
    assert "--gpus 1,0" in refused("2xRTX4090", gpus=[1])
    assert "--quantize 8bit" not in map(str.strip, refused("RTX3060").splitlines())
    shorter = int(re.search(r"--context (\d+)", refused("RTX5090", batch=8))[1])
    assert plan(LLAMA_13B, "RTX5090", batch=8, context=shorter).fits


def test_the_longest_context_is_the_longest(plan):
    config = LLAMA_13B | {"max_position_embeddings": 131072}
    made = plan(config, "2xRTX4090")
    assert made.context == 4096 < made.longest_context
    assert plan(config, "2xRTX4090", context=made.longest_context, device_map=made.device_map).fits
    assert not plan(config, "2xRTX4090", context=made.longest_context + 256).fits


def test_a_sliding_window_and_shared_heads_shrink_the_cache(plan):
    full = plan(LLAMA_13B, "A100").gpus[0].cache
    assert full == 2 * 40 * 2048 * 5120 * 2
    windowed = LLAMA_13B | {"model_type": "mistral", "num_key_value_heads": 10, "sliding_window": 512}
    assert plan(windowed, "A100").gpus[0].cache == pytest.approx(full / 16, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "words", "weights"),
    [
        ({"quant_method": "awq", "bits": 4}, "no weights", 6.8),
        ({"quant_method": "gptq", "bits": 8}, "no weights", 12.7),
        ({"quant_method": "gptq", "bits": 3}, "pip install optimum", 5.3),
        ({"quant_method": "fp8"}, "no weights", 12.4),
        (COMPRESSED_INT8, "no weights", 12.4),
        (COMPRESSED_INT8 | {"ignore": ["re:.*mlp.*"]}, "no weights", 20.3),
        (COMPRESSED_INT8 | {"format": "marlin-24"}, "pip install compressed-tensors", 24.2),
    ],
)
def test_checkpoints_that_are_already_quantized(plan, settings, words, weights):
    made = plan(LLAMA_13B | {"quantization_config": settings}, "T4,A40", context=64)
    assert total(made, "weights") == weights
    assert words in str(made.findings[0])


QWEN3_30B = {  # the other defaults are its own
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "head_dim": 128,
}
QWEN3_NEXT_80B = {"model_type": "qwen3_next", "torch_dtype": "bfloat16"}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}


@pytest.mark.parametrize(
    ("config", "hardware", "options", "weights", "on_cpu"),
    [
        (QWEN3_30B, "RTX3090", {"quantize": "4bit"}, 16.9, 0),
        (QWEN3_30B | {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "2xT4", {}, 15.8, 0),
        (QWEN3_30B | {"quantization_config": {"quant_method": "fp8"}}, "2xRTX3090", {}, 29.0, 0),
        (QWEN3_NEXT_80B, "RTX3090", {"quantize": "4bit", "offload": True}, 21.1, 23),
        (GPT_OSS_20B, "RTX3090", {"context": 32768}, 12.8, 0),
    ],
)
def test_experts_fit_when_packed(plan, config, hardware, options, weights, on_cpu):
    made = plan(config, hardware, **{"context": 4096} | options)
    assert (made.fits, total(made, "weights"), round(made.cpu_weights / GiB)) == (True, weights, on_cpu)


def test_the_command_plans_on_any_build_of_pytorch(tmp_path, monkeypatch):
    def run(*flags):
        return CliRunner().invoke(app, ["plan", str(tmp_path), *flags])

    monkeypatch.setattr("torch.version.cuda", None)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_13B))
    table = run("--simulate", "2xRTX4090")
    assert table.exit_code == 0
    for words in ("fits", "█", "model.layers.19-39", "reserve", "the fewest"):
        assert words in " ".join(table.stdout.split())
    refused = run("--simulate", "RTX4090", "--json")
    report = json.loads(refused.stdout)
    assert (refused.exit_code, report["fits"], report["dtype"], report["device_map"]["lm_head"]) == (
        1,
        False,
        "float16",
        0,
    )
    assert [finding["cause"] for finding in report["findings"]] == ["out-of-memory", "weights-missing"]
    assert report["gpus"][0].keys() >= {"index", "name", "weights", "cache", "activations", "available"}
    with pytest.raises(spanwise.SpanwiseError, match="has no weights"), monkeypatch.context():
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_13B | {"num_hidden_layers": 1}))
        spanwise.load(tmp_path)


MIXTRAL = {"model_type": "mixtral", "torch_dtype": "bfloat16"}  # the defaults are 8x7B's


def test_mixtral_has_no_room_to_merge_its_experts_on_four_4090s(plan):
    assert not plan(MIXTRAL, "4xRTX4090", context=2048).fits
    assert plan(MIXTRAL, "5xRTX4090", context=2048).fits


def test_bitsandbytes_in_8_bits_is_warned_of_for_a_model_that_overflows_float16(plan):
    gemma = {"model_type": "gemma2", "torch_dtype": "bfloat16"}
    assert plan(gemma, "A100", load_in_8bit=True).findings[0].cause == "fp16-overflow"
    assert plan(gemma, "A100", quantize="8bit").findings[0].cause == "weights-missing"


def test_unified_memory(plan):
    llama_52b = LLAMA_13B | {"num_hidden_layers": 160}
    assert plan(llama_52b, "GB10").fits  # although the page cache has half of the memory
    assert not plan(LLAMA_13B | {"num_hidden_layers": 220}, "GB10", offload=True).fits  # the CPU has none of its own

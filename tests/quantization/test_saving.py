"""A packed folder that Spanwise saves opens whole in Spanwise. transformers reads it rightly, or raises."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import spanwise
import tiny
from spanwise.utils.versions import TRANSFORMERS_5, installed
from support import shrunken

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:a quantized layer's weight")]
CHECKPOINTS, IDS = Path(__file__).with_name("checkpoints"), torch.tensor([[11, 42, 23, 34, 15]])
STATUSES = ("initialized", "calibration", "frozen", "compressed", "decompressed")  # compressed-tensors takes no other


def load(folder, **options):
    return spanwise.load(folder, device_map="cpu", dtype="float32", **options)[0]


def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32, **tiny.OFFLINE)(IDS).logits


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("name", "is_readable"),
    [(name, False) for name in ("mixtral", "gpt2", "gptq-4asymact-dense")]
    + [(name, True) for name in ("llama", "awq-gemm-dense", "fp8-block-dense")],
)
@torch.no_grad()
def test_transformers_is_refused_what_it_would_misread(tmp_path, name, is_readable):
    if (CHECKPOINTS / name).is_dir():
        model = load(CHECKPOINTS / name)
    else:
        shrunken.build(name, "text")[0].save_pretrained(tmp_path / "original")
        model = load(tmp_path / "original", quantize="4bit")
    model.save_pretrained(tmp_path)
    settings, logits = settings_in(tmp_path), model(IDS).logits
    assert (settings["quantization_status"] in STATUSES, settings["spanwise_format"]) == (is_readable, 1)
    assert torch.equal(load(tmp_path)(IDS).logits, logits)
    if is_readable and installed("compressed-tensors"):
        torch.testing.assert_close(in_transformers(tmp_path), logits, rtol=1e-2, atol=1e-2)
    else:
        with pytest.raises((ImportError, ValueError), match=r"compressed.tensors|only Spanwise"):
            in_transformers(tmp_path)


@pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no gpt-oss")
@torch.no_grad()
def test_gpt_oss_is_saved_as_it_is_released(tmp_path):
    model = load(CHECKPOINTS / "mxfp4-random-gptoss")
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(in_transformers(tmp_path), model(IDS).logits, rtol=1e-4, atol=1e-4)

    experts = model.model.layers[0].mlp.experts
    second = experts.stacks[1].packed
    experts.down_proj = torch.nn.Parameter(torch.zeros(len(second.codes), second.columns, second.rows))
    model.save_pretrained(tmp_path / "changed")
    assert settings_in(tmp_path / "changed")["quantization_status"] not in STATUSES
    assert torch.equal(load(tmp_path / "changed")(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_gpt2_s_layers_are_saved_in_their_own_orientation_once_unpacked(tmp_path):
    shrunken.build("gpt2", "text")[0].save_pretrained(tmp_path / "original")
    model = load(tmp_path / "original", quantize="8bit")
    model.transformer.h[0].attn.c_proj.weight[0].add_(1)  # a square one, whose shape wouldn't tell
    model.save_pretrained(tmp_path / "packed")
    torch.testing.assert_close(load(tmp_path / "packed")(IDS).logits, model(IDS).logits)
    load(tmp_path / "packed", quantization_config={"dequantize": True}).save_pretrained(tmp_path / "expanded")
    torch.testing.assert_close(in_transformers(tmp_path / "expanded"), model(IDS).logits)


def test_a_later_format_is_refused(tmp_path):
    load(CHECKPOINTS / "gptq-8sym-dense").save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace('"spanwise_format": 1', '"spanwise_format": 2'))
    with pytest.raises(spanwise.SpanwiseError, match="newer Spanwise"):
        load(tmp_path)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
@torch.no_grad()
def test_a_width_that_is_no_whole_number_of_words(tmp_path, quantize):
    tiny.tiny_model(num_hidden_layers=1, intermediate_size=70).save_pretrained(tmp_path / "original")
    (model := load(tmp_path / "original", quantize=quantize)).save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(IDS).logits, model(IDS).logits)

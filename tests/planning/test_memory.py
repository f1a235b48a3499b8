"""The simulator's peak never exceeds the plan, and the plan is within 15% of it."""

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import spanwise
import tiny
from support import peaks


def assert_close_above(plan, sizes):
    assert "estimate" not in {finding.cause for finding in plan.findings}
    for planned, peak in sizes:
        assert peak <= planned <= 1.15 * peak


@pytest.mark.parametrize("architecture", peaks.ARCHITECTURES)
def test_at_full_context(architecture, tmp_path):
    assert_close_above(*peaks.compare(peaks.save_tiny(architecture, tmp_path, 512), 512))


@pytest.mark.transformers4
@pytest.mark.parametrize("options", [{"batch": 4}, {"hardware": "A40,T4", "dtype": "bfloat16"}], ids=str)
def test_with_padding_or_a_card_that_has_only_the_math_kernel(options, llama_folder):
    assert_close_above(*peaks.compare(llama_folder, 256, **options))


@pytest.mark.slow
def test_with_a_picture(tmp_path):
    config = AutoConfig.from_pretrained(tiny.SMOLVLM)
    narrow = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 3}
    config.vision_config.update(narrow)
    config.text_config.update(narrow | {"head_dim": 8})
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(tiny.SMOLVLM).save_pretrained(tmp_path)

    def prompt(processor):
        return processor(text=["<image>Hi"], images=[[Image.new("RGB", (900, 900), "red")]], return_tensors="pt")

    assert_close_above(*peaks.compare(tmp_path, 1200, hardware="2xA40", prompt=prompt))


def test_code_that_cannot_be_traced_gets_an_estimate(llama_folder, monkeypatch):
    monkeypatch.setattr("transformers.LlamaModel.forward", lambda *_, **__: 1 / 0)
    with spanwise.simulate("A40"):
        plan = spanwise.plan(llama_folder)
    assert "ZeroDivisionError" in plan.findings[0].message
    assert plan.gpus[0].cache == 2 * 8 * 256 * 16 * 4


def test_memory_that_is_in_use_is_not_counted_on(llama_folder):
    with spanwise.simulate("2xT4:8MiB"):
        taken = torch.empty(7 << 20, dtype=torch.uint8, device="cuda:0")
        assert spanwise.plan(llama_folder).device_map == {"": 1 - taken.device.index}


def test_planning_leaves_the_random_state_alone(llama_folder):
    before = torch.get_rng_state()
    with spanwise.simulate("T4"):
        spanwise.plan(llama_folder)
    assert torch.equal(torch.get_rng_state(), before)


def test_with_a_mask_whose_rows_are_not_aligned(llama_folder):
    query, mask = torch.ones(1, 4, 250, 8), torch.zeros(1, 1, 250, 250)
    with spanwise.simulate("A40") as rig:
        query, mask = query.cuda(), mask.cuda()
        before = rig.live_memory[0]
        torch.nn.functional.scaled_dot_product_attention(query, query, query, mask)
        assert rig.peak_memory[0] - before >= 250 * 256 * 4
    assert_close_above(*peaks.compare(llama_folder, 254, batch=4))


def test_while_experts_are_merged(tmp_path):
    tiny.save(tmp_path, tiny.tiny_model("mixtral", intermediate_size=1024, num_hidden_layers=3))
    assert_close_above(*peaks.compare(tmp_path, 8))


def test_running_out_while_experts_are_merged_is_called_that(tmp_path, monkeypatch):
    tiny.save(tmp_path, tiny.tiny_model("mixtral", intermediate_size=1024, num_hidden_layers=1))
    monkeypatch.setattr("spanwise.planning.memory_needs.largest_merged_weight", lambda *_: 0)
    with spanwise.simulate("T4:4MiB"), pytest.raises(spanwise.SpanwiseError, match="ran out of memory while"):
        spanwise.load(tmp_path, context=8)

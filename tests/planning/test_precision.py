import importlib

import pytest
import torch
from transformers import modeling_flash_attention_utils

import spanwise
import tiny
from spanwise.hardware.builds import has_kernels

pytestmark = pytest.mark.transformers4


@pytest.mark.parametrize(
    ("family", "hardware", "asked", "dtype", "causes"),
    [
        ("llama", "A100,RTX3060", "auto", "bfloat16", []),
        ("llama", "A100,T4", "auto", "float16", []),
        ("llama", "T4", "bfloat16", "bfloat16", ["dtype-unsupported"]),
        ("qwen2", "T4", "auto", "float16", ["fp16-overflow"]),
        ("gemma2", "A100", "auto", "bfloat16", []),
        ("gemma2", "A100,T4", "auto", "float32", ["fp16-overflow"]),
        ("gemma2", "A100", torch.float16, "float16", ["fp16-overflow"]),
    ],
)
def test_the_dtype_follows_the_gpus(tmp_path, family, hardware, asked, dtype, causes):
    tiny.save(tmp_path, tiny.tiny_model(family, head_dim=8).bfloat16())
    with spanwise.simulate(hardware):
        plan = spanwise.plan(tmp_path, gpus="all", dtype=asked)
        model, _ = spanwise.load(tmp_path, gpus="all", dtype=asked)
        assert (plan.dtype, [finding.cause for finding in plan.findings]) == (dtype, causes)
        assert {weight.dtype for weight in model.parameters()} == {getattr(torch, dtype)}
        embedded = torch.ones(1, 2, 32, dtype=torch.bfloat16 if asked == "auto" else model.dtype)
        assert model(inputs_embeds=embedded).logits.isfinite().all()


@pytest.mark.parametrize(
    ("hardware", "installed", "calls", "causes"),
    [
        ("A100,T4", True, {0}, []),
        ("A100", False, set(), ["attention-install"]),
        ("T4", True, set(), ["attention-unsupported"]),
    ],
)
def test_asking_for_flash_attention(llama_folder, hardware, installed, calls, causes):
    options = {"gpus": "all", "max_memory": "1GiB", "dtype": "float16", "attn_implementation": "flash_attention_2"}
    with spanwise.simulate(hardware, flash_attn=installed) as rig:
        importlib.reload(modeling_flash_attention_utils)  # transformers 4 looks for the package at import
        assert [finding.cause for finding in spanwise.plan(llama_folder, **options).findings] == causes
        logits = spanwise.load(llama_folder, **options)[0](tiny.prompt_ids()).logits
        assert set(rig.flash_calls) == calls
    assert torch.cosine_similarity(logits.float(), tiny.tiny_model()(tiny.prompt_ids()).logits, dim=-1).min() > 0.999


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), "sm_75 sm_86", True),
        ((7, 0), "sm_75 sm_86", False),
        ((12, 0), "sm_50 sm_90", False),
        ((12, 0), "sm_90 compute_90", True),
        ((12, 1), "sm_120a", False),
        ((9, 4), "gfx942", True),
    ],
)
def test_which_cards_a_build_serves(capability, built, runs):
    assert has_kernels(capability, built.split()) == runs


def test_a_card_without_kernels_is_left_out(llama_folder):
    with spanwise.simulate("P40,T4"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86"])
        plan = spanwise.plan(llama_folder, gpus="all")
        assert (plan.device_map, plan.findings[0].severity) == ({"": 1}, "warning")
        with pytest.raises(spanwise.SpanwiseError, match=r"(?s)arch-unsupported.*P40.*cu126"):
            spanwise.load(llama_folder, gpus=[0, 1])

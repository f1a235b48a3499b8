"""Files as transformers 5 saves them give the same logits on an older release, or a `version-mismatch`."""

import json

import pytest
import torch

import spanwise
import tiny
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from spanwise.utils.versions import TRANSFORMERS_5

pytestmark = pytest.mark.transformers4
only_4 = pytest.mark.skipif(TRANSFORMERS_5, reason="transformers 5 reads this itself")
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def resave(folder, without=(), **changes):
    path = folder / "config.json"
    fields = {name: value for name, value in json.loads(path.read_text()).items() if name not in without}
    path.write_text(json.dumps(fields | {"transformers_version": "9.1.0"} | changes))
    return folder


def causes(folder):
    return [(finding.cause, finding.severity) for finding in spanwise.plan(folder, device_map="cpu").findings]


@only_4
@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("llama", {"rope_theta": 5e5}, {"rope_type": "default", "rope_theta": 5e5}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA_3}}, {"rope_type": "llama3", **LLAMA_3}),
        (
            "llama",
            {"rope_scaling": YARN, "max_position_embeddings": 64},
            YARN | {"original_max_position_embeddings": 64},
        ),
        ("phi", {"partial_rotary_factor": 0.25}, {"rope_type": "default", "partial_rotary_factor": 0.25}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}, {"rope_theta": 500, "partial_rotary_factor": 0.5}),
    ],
)
def test_rope_parameters(tmp_path, family, old, new):
    model, ids = tiny.tiny_model(family, **old), torch.arange(100)[None]
    unused = ["num_key_value_heads"] * (family == "gpt_neox")
    resave(tiny.save(tmp_path, model), [*old, *unused, "rope_theta", "partial_rotary_factor"], rope_parameters=new)
    assert causes(tmp_path) == []
    assert torch.equal(spanwise.load(tmp_path, device_map="cpu")[0](ids).logits, model(ids).logits)


@only_4
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}},
        {"rope_parameters": YARN | {"truncate": False}},
        {"layer_types": ["sliding_attention", "full_attention"] * 4},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_cannot_be_translated(tmp_path, changes):
    assert causes(resave(tiny.save(tmp_path), **changes)) == [("version-mismatch", "error")]


@only_4
def test_a_tokenizer_of_transformers_5(tmp_path):
    path = tiny.save(tmp_path) / "tokenizer_config.json"
    changes = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_start|>"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert spanwise.load(tmp_path, device_map="cpu")[1].encode("é") == tiny.byte_tokenizer().encode("é")


def test_a_field_that_nothing_reads_is_refused_only_in_a_newer_file(tmp_path):
    assert causes(resave(tiny.save(tmp_path), query_gate=True)) == [("unread", "error")]
    assert causes(resave(tmp_path, transformers_version="4.40.0")) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "newer_gelu"},
        {"rope_scaling": {"rope_type": "newer"}},
        {"num_key_value_heads": 4},
        {"quantization_config": {"quant_method": "newer"}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_a_newer_release_saved_is_not_called_damaged(tmp_path, changes):
    resave(tiny.save(tmp_path), ["rope_parameters"], **changes)
    with pytest.raises(spanwise.SpanwiseError) as refused:
        spanwise.load(tmp_path, device_map="cpu")
    assert {finding.cause for finding in refused.value.findings} == {"version-mismatch"}


@only_4
def test_a_config_that_was_once_flat(tmp_path):
    text = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 77.0, "mrope_section": [4, 2, 2]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_vl", "text_config": text}))
    config = read_checkpoint(resave(tmp_path), LoadOptions()).config
    assert (config.hidden_size, config.rope_theta, config.rope_scaling["mrope_section"]) == (64, 77.0, [4, 2, 2])

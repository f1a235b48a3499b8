"""After a load, a weight that no file filled is an error, whatever the plan saw."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import spanwise
import tiny
from spanwise.config import LoadOptions
from spanwise.runtime.loader import Loader
from spanwise.utils.versions import TRANSFORMERS_5

only_5 = pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4 has a layer for each expert")
PACKED = Path(__file__).parents[1] / "quantization" / "checkpoints" / "gptq-4sym-dense"
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def save(folder, family="llama", shard="1GB", **settings):
    return tiny.save(folder, tiny.tiny_model(family, num_hidden_layers=2, **settings), max_shard_size=shard)


def rewrite(folder, change):
    for path in folder.glob("model*.safetensors"):
        stored = {name: each.clone() for name, each in load_file(path).items()}
        path.unlink()
        save_file(change(stored), path, {"format": "pt"})
    return folder


def without(part):
    return lambda stored: {name: each for name, each in stored.items() if part not in name}


def with_an_adapter_beside(folder):
    save(folder)
    adapted = get_peft_model(tiny.tiny_model(num_hidden_layers=2), LoraConfig(target_modules=["up_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = str(folder)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def in_nf4(folder):
    def quantize(stored):
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            stored[name], state = quantize_4bit(stored[name], quant_type="nf4")
            stored |= {f"{name}.{part}": each.clone() for part, each in state.as_dict(packed=True).items()}
        return stored

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": BITSANDBYTES}))
    return rewrite(folder, quantize)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(save, {}, id="one file", marks=pytest.mark.transformers4),
        pytest.param(lambda folder: save(folder, shard="50KB"), {}, id="shards", marks=pytest.mark.transformers4),
        pytest.param(save, {"quantize": "4bit"}, id="--quantize", marks=pytest.mark.transformers4),
        pytest.param(lambda folder: shutil.copytree(PACKED, folder), {}, id="GPTQ", marks=pytest.mark.transformers4),
        pytest.param(lambda folder: in_nf4(save(folder)), {}, id="bitsandbytes"),
        pytest.param(with_an_adapter_beside, {}, id="an adapter beside"),
    ],
)
def test_a_layer_that_is_lost_after_planning(tmp_path, make, options):
    folder = make(tmp_path / "model")
    loader = Loader.prepare(folder, LoadOptions.of(device_map="cpu", **options))
    loader.check()
    loader.load()
    rewrite(folder, without("layers.1.mlp.up_proj"))
    with pytest.raises(spanwise.SpanwiseError, match=r"left random.*layers\.1\.mlp\.up_proj"):
        loader.load()


@only_5
def test_an_expert_that_is_lost_after_planning(tmp_path):
    folder = save(tmp_path, "mixtral", num_local_experts=4)
    loader = Loader.prepare(folder, LoadOptions.of(device_map="cpu"))
    rewrite(folder, without("experts.2."))
    with pytest.raises(spanwise.SpanwiseError, match="checkpoint-damaged"):
        loader.load()


@pytest.mark.transformers4
@torch.no_grad()
def test_a_file_without_a_header_is_checked_as_it_loads(tmp_path):
    model = tiny.tiny_model("gpt2", num_hidden_layers=2)  # whose files have neither the prefix nor the tied head
    (tiny.save(tmp_path, model) / "model.safetensors").unlink()

    def load(stored, **options):
        torch.save(stored, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        return spanwise.load(tmp_path, device_map="cpu", **options)[0]

    stored, ids = model.transformer.state_dict(), tiny.prompt_ids()
    assert torch.equal(load(stored | {"h.0.attn.masked_bias": torch.tensor(-1e4)})(ids).logits, model(ids).logits)
    with pytest.raises(spanwise.SpanwiseError, match=r"left random.*h\.1\.ln_2\.bias"):
        load(without("h.1.ln_2.bias")(stored))
    with pytest.raises(spanwise.SpanwiseError, match=r"unread.*h\.2\.ln_1\.weight"):
        load(stored | {"h.2.ln_1.weight": torch.ones(32)})
    assert load(without("h.1.ln_2.bias")(stored), ignore_mismatched_sizes=True)(ids).logits.shape == (1, 5, 260)


@only_5
def test_a_buffer_that_was_learned_is_a_weight_too(tmp_path):
    settings = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    rewrite(save(tmp_path, "glm4_moe", **settings), without("e_score_correction_bias"))
    assert "e_score_correction_bias" in spanwise.plan(tmp_path, device_map="cpu").findings[0].message


@only_5
def test_bitsandbytes_codes_that_have_no_layer_or_no_scales(tmp_path):
    def refusal(folder):
        return str(spanwise.plan(folder, device_map="cpu").findings[0])

    experts = in_nf4(
        save(tmp_path / "experts", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    )
    assert refusal(experts).startswith("error[quantization]")
    assert "experts.0.down_proj" in refusal(experts)
    assert "no file has the scales" in refusal(
        rewrite(in_nf4(save(tmp_path / "dense")), without("1.mlp.up_proj.weight."))
    )


OWN_CODE = """
import torch
from transformers import LlamaForCausalLM

class Shifted(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.arange(4.0))
        self.register_buffer("shift", torch.zeros(4))

    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        return super().from_pretrained(*args, **kwargs).eval()
"""


@pytest.mark.transformers4
def test_own_code_may_lack_a_table_that_it_computes(tmp_path):
    (save(tmp_path) / "shifted.py").write_text(OWN_CODE)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "shifted.Shifted"}})
    )
    rewrite(tmp_path, lambda stored: stored | {"shift": torch.full((4,), 0.5)})
    loader = Loader.prepare(tmp_path, LoadOptions.of(device_map="cpu", trust_remote_code=True))
    loader.check()
    assert loader.load().table.tolist() == [0, 1, 2, 3]
    rewrite(tmp_path, without("shift"))
    with pytest.raises(spanwise.SpanwiseError, match=r"1 weight would be left random.*: shift"):
        loader.load()

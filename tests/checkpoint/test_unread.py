"""A setting or a tensor that can change answers is refused if nothing reads it. Leftovers load quietly."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import spanwise
import tiny
from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.settings import check_settings
from spanwise.checkpoint.weights import check_weights, match_weights
from spanwise.config import LoadOptions
from spanwise.utils.versions import TRANSFORMERS_5

pytestmark = pytest.mark.transformers4
NEWER = {"transformers_version": "9.1.0"}


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=2))


def alter(folder, tensors=(), fill=torch.ones, **fields):
    weights, config = folder / "model.safetensors", folder / "config.json"
    stored = {name: each.clone() for name, each in load_file(weights).items()}
    save_file(stored | {name: fill(32) for name in tensors}, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def found(folder, model_class=None, **options):
    checkpoint = read_checkpoint(folder, LoadOptions.of(**options), model_class)
    model = checkpoint.skeleton("float32")
    matches = match_weights(checkpoint, model, checkpoint.headers.tensors)
    return "\n".join(map(str, (*check_weights(checkpoint, model, matches, False), *check_settings(checkpoint, model))))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.self_attn.o_proj.bias",
        "model.layers.1.self_attn.sinks",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
        "logit_scale",
    ],
)
def test_a_tensor_that_would_have_been_used(folder, name):
    assert found(alter(folder, [name])).startswith(
        f"error[unread]: the files have tensors that this model doesn't read: {name}."
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        (
            {"rope_parameters": None, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "ramp_power": 0.9}},
            "ramp_power",
        ),
        ({"query_gate": True} | NEWER, "query_gate"),
        ({"scoring_func": "sparsemax"} | NEWER, "scoring_func"),
    ],
)
def test_a_setting_that_would_have_been_used(folder, fields, name):
    said = found(alter(folder, **fields))
    assert said.startswith("error[unread]")
    assert name in said


def test_yarn_s_attn_factor_is_applied(folder):
    """DeepSeek-R1-0528-Qwen3-8B's, which cancels YaRN's own scale."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}
    model, _ = spanwise.load(alter(folder, rope_parameters=None, rope_scaling=yarn), device_map="cpu")
    assert model.model.rotary_emb.attention_scaling == pytest.approx(1)


def test_the_context_ends_where_dual_chunk_attention_would_begin(folder):
    chunks = {"chunk_size": 8192, "local_size": 512, "original_max_position_embeddings": 8192}
    alter(folder, max_position_embeddings=32768, dual_chunk_attention_config=chunks)
    assert spanwise.plan(folder, device_map="cpu").longest_context == 8192
    assert found(folder, context=8192) == ""
    assert found(folder, context=8193).startswith("error[unread]: beyond 8,192 tokens")


@torch.no_grad()
def test_a_stored_head_is_not_lost_to_a_config_that_ties_it(tmp_path):
    model, ids = tiny.tiny_model(num_hidden_layers=1, tie_word_embeddings=False), tiny.prompt_ids()

    def is_loaded_rightly(**options):
        alter(tiny.save(tmp_path, model), tie_word_embeddings=True)
        return torch.equal(spanwise.load(tmp_path, device_map="cpu", **options)[0](ids).logits, model(ids).logits)

    if not TRANSFORMERS_5:
        with pytest.raises(spanwise.SpanwiseError, match=r"unread.*lm_head\.weight.*differ"):
            is_loaded_rightly()
    assert is_loaded_rightly(tie_word_embeddings=TRANSFORMERS_5)
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    assert is_loaded_rightly()


def test_scaling_for_a_model_without_rope(tmp_path):
    tiny.save(tmp_path, tiny.tiny_model("gpt2", num_hidden_layers=1))
    assert "rope_scaling" in found(alter(tmp_path, rope_scaling={"rope_type": "linear", "factor": 2.0}))


@pytest.mark.parametrize("saved_by", [{}, NEWER], ids=["this release", "a newer one"])
def test_leftovers_are_passed_over(folder, saved_by):
    tensors = ["mtp.fc.weight", "model.mtp_layers.0.norm.weight", "model.layers.2.input_layernorm.weight"]
    tensors += ["model.layers.3.eh_proj.weight", "model.layers.3.mlp.up_proj.weight", "v_head.summary.weight"]
    tensors += ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.position_ids", "model.layers.0.attn.masked_bias"]
    tensors += ["model.layers.0.self_attn.k_scale", "model.layers.0.mlp._extra_state", "score.weight"]
    tensors += ["model.vision_tower.blocks.0.norm.weight", "model.mm_projector.0.bias", "model.image_newline"]
    fields = {
        "gradient_checkpointing": True,
        "unsloth_fixed": True,
        "is_llama_config": True,
        "router_aux_loss_coef": 0.1,
    }
    fields |= {"transformers.js_config": {"dtype": "q4"}, "num_nextn_predict_layers": 1, "temperature": 0.6}
    fields |= {
        "sliding_window": 16,
        "use_sliding_window": False,
        "rope_interleaved": False,
        "attn_logit_softcapping": None,
    }
    fields |= {"attn_output_gate": True, "in_chans": 3, "experts_per_token": 4, "topk_method": "noaux_tc"}
    alter(folder, ["model.layers.0.self_attn.o_proj.bias"], torch.zeros)
    assert found(alter(folder, tensors, **fields | saved_by)) == ""


def test_a_part_of_a_checkpoint_may_be_loaded(folder, tmp_path_factory):
    assert found(folder, transformers.LlamaModel) == ""
    assert "error[unread]" in found(alter(folder, ["model.embed_norm.weight"]), transformers.LlamaModel)
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for whole, part, more in (
        (transformers.BertForPreTraining, transformers.BertModel, {"intermediate_size": 8}),
        (transformers.BertForPreTraining, transformers.BertForMaskedLM, {"intermediate_size": 8}),
        (transformers.T5ForConditionalGeneration, transformers.T5EncoderModel, {"d_ff": 8}),
    ):
        whole(whole.config_class(**sizes, **more)).save_pretrained(saved := tmp_path_factory.mktemp("whole"))
        assert found(saved, part) == ""
        assert found(alter(saved, architectures=[part.__name__]), part) == ""  # as BERT's own release has it


@torch.no_grad()
def test_it_loads_only_on_request(folder, caplog):
    load, ids = partial(spanwise.load, folder, device_map="cpu"), tiny.prompt_ids()
    assert len(load(num_hidden_layers=1)[0].model.layers) == 1
    alter(folder, ["model.layers.0.self_attn.q_norm.weight"], logit_scale=0.5)
    for options in ({}, {"num_hidden_layers": 1}):
        with pytest.raises(spanwise.SpanwiseError, match=r"(?s)q_norm.*--ignore-unread.*logit_scale"):
            load(**options)
    assert torch.equal(load(ignore_unread=True)[0](ids).logits, tiny.tiny_model(num_hidden_layers=2)(ids).logits)
    assert caplog.text.count("doesn't read: model.layers.0.self_attn.q_norm") == 1


@pytest.mark.parametrize("leaf", ["weight", "qweight"])
def test_quantized_weights_without_a_config_are_not_called_damaged(folder, leaf):
    stored, layer = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
    codes = stored.pop(f"{layer}.weight").to(torch.float8_e4m3fn if leaf == "weight" else torch.int32)
    stored |= {f"{layer}.{leaf}": codes, f"{layer}.weight_scale": torch.ones(1)}
    save_file({name: each.clone() for name, each in stored.items()}, folder / "model.safetensors")
    (folder / "hf_quant_config.json").write_text("{}")
    said = found(folder)
    assert said.startswith("error[quantization]")
    assert "hf_quant_config.json" in said
    assert "damaged" not in said

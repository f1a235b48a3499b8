"""GGUF files that are written as llama.cpp writes them, against the model that they were written from."""

import itertools

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import spanwise
import tiny
from spanwise.utils.versions import TRANSFORMERS_5

pytestmark = pytest.mark.transformers4
IDS = torch.arange(3, 103)[None]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
SHORT, LONG = [1.0, 1.25, 1.5, 2.0], [1.0, 2.0, 4.0, 8.0]


def write(folder, model, keys=None, tensors=None, types=None):
    """A tensor that is None in `tensors` is left out. Matrices are rounded to the `types` in turn, the model's too.

    A key gets the architecture's prefix unless it begins with a slash.
    """
    config = model.config
    kind = config.model_type.removesuffix("_text").replace("_", "")
    writer = gguf.GGUFWriter(folder / "model.gguf", kind)
    width, kinds = config.hidden_size // 4, itertools.cycle(types or [Type.F32])
    sizes = {"context_length": 256, "embedding_length": config.hidden_size, "block_count": 2}
    sizes |= {"feed_forward_length": config.intermediate_size}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "rope.dimension_count": width}
    sizes |= {"attention.layer_norm_rms_epsilon": config.rms_norm_eps, "rope.freq_base": 1e4, "vocab_size": 260}
    for key, value in (sizes | (keys or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        add[type(value)](key[1:] if key.startswith("/") else f"{kind}.{key}", value)
    writer.add_name("tiny")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * 260)
    writer.add_token_types([2, 3, 3, *[6] * 256, 1])
    for add, token in (writer.add_unk_token_id, 0), (writer.add_bos_token_id, 1), (writer.add_eos_token_id, 2):
        add(token)
    writer.add_pad_token_id(0)
    names = gguf.get_tensor_name_map({name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[kind], 2)
    stored, stored_types = {}, {}
    for name, weight in model.named_parameters():
        rounding = next(kinds) if weight.dim() == 2 else Type.F32
        weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), rounding), rounding))
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):  # it turns neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        if name.endswith("experts.gate_up_proj"):
            block = f"blk.{name.split('.')[2]}"
            stored[f"{block}.ffn_gate_exps.weight"], stored[f"{block}.ffn_up_exps.weight"] = weight.chunk(2, 1)
            continue
        target = names.get_name(name if name.endswith((".weight", ".bias")) else f"{name}.weight", (".weight", ".bias"))
        stored[target] = weight + 1 if kind.startswith("gemma") and "norm" in name else weight
        stored_types[target] = rounding
    for name, tensor in (stored | (tensors or {})).items():
        if isinstance(tensor, tuple):  # blocks, and their type
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            values, rounding = torch.as_tensor(tensor).detach().contiguous().numpy(), stored_types.get(name, Type.F32)
            writer.add_tensor(name, gguf.quantize(values, rounding), raw_dtype=rounding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def model_of(family="llama", **settings):
    return tiny.tiny_model(family, num_hidden_layers=2, **settings)


@torch.no_grad()
def assert_same(path, model, ids=IDS, **options):
    loaded, _ = spanwise.load(path, device_map="cpu", dtype="float32", **options)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)


def test_linear_scaling(tmp_path):
    model = model_of(rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert_same(write(tmp_path, model, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}), model)


def test_yarn(tmp_path):
    model = model_of(rope_scaling=YARN | {"beta_fast": 2.0}, max_position_embeddings=256 if TRANSFORMERS_5 else 64)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64, "yarn_beta_fast": 2.0, "finetuned": True}
    assert_same(write(tmp_path, model, {f"rope.scaling.{key}": value for key, value in keys.items()}), model)


def test_the_divisors_of_llama_3(tmp_path):
    model = model_of(rope_scaling={"rope_type": "llama3", **LLAMA_3})
    divisors = model_of().model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    assert_same(write(tmp_path, model, tensors={"rope_freqs.weight": divisors}), model)


def test_longrope_and_a_sliding_window(tmp_path):
    scaling = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}
    model = model_of("phi3", rope_scaling=scaling, original_max_position_embeddings=64, sliding_window=40)
    keys = {"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": (4 / 3) ** 0.5}
    tensors = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
    path = write(tmp_path, model, keys | {"attention.sliding_window": 40}, tensors)
    assert_same(path, model)
    assert_same(path, model, IDS[:, :50])


@pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no such models")
def test_experts_and_scaling_that_spares_the_sliding_layers(tmp_path):
    sizes = {"attention.key_length": 8, "expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 768}
    model = model_of("qwen3_moe", head_dim=8, num_experts=4, num_experts_per_tok=2, norm_topk_prob=True)
    assert_same(write(tmp_path, model, sizes), model)
    with pytest.raises(spanwise.SpanwiseError, match=r"checkpoint-damaged.*(up|experts)"):
        spanwise.load(write(tmp_path, model, sizes, {"blk.1.ffn_up_exps.weight": None}))

    model = model_of("gemma3_text", head_dim=8, query_pre_attn_scalar=8, final_logit_softcapping=2.0)
    keys = {"attention.key_length": 8, "rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    keys["attention.sliding_window"] = 4096  # without it, llama.cpp takes every layer for a global one
    assert_same(write(tmp_path, model, keys | {"final_logit_softcapping": 2.0}), model)
    rope = spanwise.load(tmp_path, device_map="cpu")[0].config.rope_parameters
    assert (rope["full_attention"]["factor"], rope["sliding_attention"]["rope_type"]) == (8, "default")


@pytest.mark.parametrize(
    ("keys", "tensors", "said"),
    [
        ({"logit_scale": 0.5}, None, "unread.*llama.logit_scale"),
        ({"/prism.hadamard.block_size": 8}, None, "unread.*prism.hadamard"),
        ({"attention.causal": False}, None, "unread.*llama.attention.causal"),
        ({"attention.sliding_window": 16}, None, "unread.*llama.attention.sliding_window"),
        ({"rope.scaling.type": "newer", "rope.scaling.factor": 2.0}, None, "unread.*llama.rope.scaling.type"),
        (None, {"rope_freqs.weight": [3.0, 1.0, 2.0, 1.0]}, "unread.*rope_freqs.weight"),
        (None, {"blk.1.attn_q.bias": [0.5] * 32}, "unread.*blk.1.attn_q.bias"),
        (None, {"blk.1.ffn_up.weight": None}, "checkpoint-damaged.*no file has.*layers.1.mlp.up_proj"),
        (None, {"blk.1.ffn_up.weight": [[0.5] * 32] * 63}, "checkpoint-damaged.*blk.1.ffn_up.weight is stored as"),
        (None, {"blk.1.newer.weight": [0.5] * 32}, "unread.*blk.1.newer.weight"),
        (None, {"blk.2.attn_norm.weight": [0.5] * 32}, "unread.*blk.2.attn_norm.weight"),
        (None, {"output.bias": [0.5] * 260}, "unread.*output.bias"),
    ],
)
def test_what_cannot_be_applied_is_an_error_of_the_plan(tmp_path, keys, tensors, said):
    plan = spanwise.plan(write(tmp_path, model_of(), keys, tensors), device_map="cpu")
    with pytest.raises(spanwise.SpanwiseError, match=rf"error\[{said}"):
        raise spanwise.SpanwiseError(*plan.findings)


def test_keys_that_leave_their_feature_off_and_the_override(tmp_path):
    model = model_of()
    keys = {"rope.scaling.type": "none", "expert_used_count": 0, "attention.causal": True, "attention.clamp_kqv": 0.0}
    keys |= {"/quantize.imatrix.file": "imatrix.dat", "/general.url": "none", "/publisher.convert_type": "hf"}
    assert_same(write(tmp_path, model, keys, {"rope_freqs.weight": [1.0] * 4}), model)
    assert_same(write(tmp_path, model, {"logit_scale": 0.5}), model, ignore_unread=True)

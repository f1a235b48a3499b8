"""The families that transformers also reads from GGUF files, and that are less like Llama."""

import torch
from torch import Tensor

from spanwise.checkpoint.gguf.decoder import (
    NAMES,
    has_all_biases,
    head_dim,
    layer_names,
    sizes,
    split_qkv,
    unshift_norms,
    vocabulary,
)
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights, each, in_blocks
from spanwise.checkpoint.gguf.rope import rope_parameters
from spanwise.checkpoint.gguf.weight import Weight, computed


def _epsilon(keys: Keys) -> float:
    """The converter writes it under either name, or both."""
    value = keys.take("attention.layer_norm_epsilon", None) or keys.take("attention.layer_norm_rms_epsilon")
    keys.expect("attention.layer_norm_rms_epsilon", value)
    return float(value)


def _rotary(keys: Keys, model_type: str, partial: bool = False) -> Fields:
    return sizes(keys, model_type) | {"rope_parameters": rope_parameters(keys, head_dim(keys), partial)}


def _unrotated(keys: Keys, model_type: str) -> Fields:
    """As GPT-2 and BLOOM name them."""
    heads = keys.take("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    fields = {"model_type": model_type, "n_layer": keys.layers, "n_head": heads, "layer_norm_epsilon": _epsilon(keys)}
    return fields | vocabulary(keys)


def gpt2(keys: Keys) -> Fields:
    keys.take("feed_forward_length", None)  # the converter writes the usual one whatever the model has
    inner = {"n_inner": keys.shape("blk.0.ffn_up.weight")[0]}
    return _unrotated(keys, "gpt2") | inner | keys.fields(n_embd="embedding_length", n_positions="context_length")


def bloom(keys: Keys) -> Fields:
    for key in ("context_length", "feed_forward_length"):
        keys.take(key, None)
    return _unrotated(keys, "bloom") | keys.fields(hidden_size="embedding_length")


def falcon(keys: Keys) -> Fields:
    keys.expect("tensor_data_layout", "jploski")
    fields, has_two_norms = _rotary(keys, "falcon"), keys.has(r"blk\.0\.attn_norm_2\.weight")
    del fields["intermediate_size"]
    return fields | {
        "num_kv_heads": fields["num_key_value_heads"],
        "ffn_hidden_size": keys.shape("blk.0.ffn_up.weight")[0],
        "new_decoder_architecture": has_two_norms or fields["num_key_value_heads"] > 1,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "layer_norm_epsilon": _epsilon(keys),
    }


def stablelm(keys: Keys) -> Fields:
    keys.take("use_parallel_residual", None)  # llama.cpp goes by the tensors, since the converter's default is wrong
    return _rotary(keys, "stablelm", partial=True) | {
        "layer_norm_eps": _epsilon(keys),
        "use_qkv_bias": has_all_biases(keys, "attn_(q|qkv)"),
        "qk_layernorm": keys.has(r"blk\.0\.attn_q_norm\.weight"),
        "use_parallel_residual": not keys.has(r"blk\.0\.ffn_norm\.weight"),
    }


def starcoder2(keys: Keys) -> Fields:
    window, has_bias = keys.take("attention.sliding_window", None), has_all_biases(keys, "ffn_up")
    return _rotary(keys, "starcoder2") | {
        "norm_epsilon": _epsilon(keys),
        "sliding_window": window,
        "use_bias": has_bias,
    }


def nemotron(keys: Keys) -> Fields:
    return _rotary(keys, "nemotron", partial=True) | {"norm_eps": _epsilon(keys), "head_dim": head_dim(keys)}


def lfm2(keys: Keys) -> Fields:
    """A layer without heads for keys is a short convolution."""
    fields = _rotary(keys, "lfm2")
    return fields | {
        "num_key_value_heads": max(fields["num_key_value_heads"]),
        "layer_types": ["full_attention" if heads else "conv" for heads in fields["num_key_value_heads"]],
        "block_auto_adjust_ff_dim": False,
        "norm_eps": _epsilon(keys),
        "conv_L_cache": keys.take("shortconv.l_cache"),
        "conv_bias": has_all_biases(keys, r"shortconv\.in_proj"),
    }


def mamba(keys: Keys) -> Fields:
    keys.take("context_length", None)
    fields = keys.fields(
        hidden_size="embedding_length",
        conv_kernel="ssm.conv_kernel",
        state_size="ssm.state_size",
        time_step_rank="ssm.time_step_rank",
    )
    return fields | {
        "model_type": "falcon_mamba" if keys.take("ssm.dt_b_c_rms", False) else "mamba",
        "num_hidden_layers": keys.layers,
        "expand": keys.take("ssm.inner_size") // fields["hidden_size"],
        "layer_norm_epsilon": _epsilon(keys),
        **vocabulary(keys),
    }


def t5(keys: Keys) -> Fields:
    """UMT5 has a bias for positions in every layer, and T5 only in the first."""
    keys.take("context_length", None)
    keys.expect("attention.head_count_kv", keys.take("attention.head_count"))
    fields = keys.fields(
        d_model="embedding_length",
        d_ff="feed_forward_length",
        num_heads="attention.head_count",
        relative_attention_num_buckets="attention.relative_buckets_count",
    )
    return fields | {
        "model_type": "umt5" if keys.has(r"enc\.blk\.1\.attn_rel_b\.weight") else "t5",
        "num_layers": keys.layers,
        "num_decoder_layers": keys.take("decoder_block_count", keys.layers),
        "d_kv": head_dim(keys),
        "feed_forward_proj": "gated-gelu" if keys.has(r"enc\.blk\.0\.ffn_gate\.weight") else "relu",
        "layer_norm_epsilon": _epsilon(keys),
        "decoder_start_token_id": keys.take("decoder_start_token_id", 0),
        **vocabulary(keys),
    }


def _qkv_by_head(weight: Weight, fields: Fields) -> Weight:
    """The file has all the queries, then the keys, then the values. The model has them by group of heads."""
    groups = fields.get("num_kv_heads") or fields["n_head"]
    queries = fields.get("num_attention_heads", groups) // groups

    def arrange(rows: Tensor) -> Tensor:
        parts = rows.view(groups * (queries + 2), -1).split([groups * queries, groups, groups])
        return torch.cat([part.reshape(groups, -1) for part in parts], 1)

    return weight.pick_rows(arrange)


def _name_falcons_norms(weights: Weights, fields: Fields) -> None:
    """Where a block has two norms, the first is the MLP's."""
    for name in [name for name in weights if ".attn_norm." in name and fields["num_ln_in_parallel_attn"] == 2]:
        weights[name.replace("attn_norm", "mlp_norm")] = weights.pop(name)


def _norm_for_each_head(weights: Weights, fields: Fields) -> None:
    for name in [name for name in weights if name.endswith(("q_norm.weight", "k_norm.weight"))]:
        for head, norm in enumerate(weights.pop(name).unstack()):
            weights[name.replace(".weight", f".{head}.weight")] = norm


def _name_t5s_ungated_layers(weights: Weights, fields: Fields) -> None:
    for name in [name for name in weights if ".ffn_up." in name and fields["feed_forward_proj"] == "relu"]:
        weights[name.replace("ffn_up", "ffn_in")] = weights.pop(name)


def _t5_names(side: str, sublayers: dict[str, str]) -> dict[str, str]:
    """`sublayers` has those for attention, which come before the MLP."""
    mlp = f"layer.{len(sublayers)}"
    layers = {"gate": "wi_0", "up": "wi_1", "in": "wi", "down": "wo"}
    names = {f"ffn_{name}": f"{mlp}.DenseReluDense.{original}" for name, original in layers.items()}
    names |= {"ffn_norm": f"{mlp}.layer_norm", "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias"}
    for number, (name, original) in enumerate(sublayers.items()):
        names |= {f"{name}_{part}": f"layer.{number}.{original}.{part}" for part in "qkvo"}
        names[f"{name}_norm"] = f"layer.{number}.layer_norm"
    blocks = in_blocks(f"{side}.block", f"{side[:3]}.blk", **names)
    return blocks | {f"{side[:3]}.output_norm": f"{side}.final_layer_norm"}


_BY_HEAD = each(r"\.attn_qkv\.", _qkv_by_head)
_CONV1D = each(r"^blk\.\d+\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", lambda weight, _: weight.inputs_first())
_DEPTHWISE = each(r"(ssm_conv1d|\.conv)\.weight", lambda weight, _: computed(lambda kernel: kernel[:, None], weight))
_LOG_OF_DECAY = each(r"\.ssm_a$", lambda weight, _: computed(lambda decay: decay.neg().log(), weight))

_TRANSFORMER = {"token_embd": "transformer.word_embeddings", "output_norm": "transformer.ln_f", "output": "lm_head"}
_BLOOM = _TRANSFORMER | in_blocks(
    "transformer.h",
    attn_norm="input_layernorm",
    attn_qkv="self_attention.query_key_value",
    attn_output="self_attention.dense",
    ffn_norm="post_attention_layernorm",
    ffn_up="mlp.dense_h_to_4h",
    ffn_down="mlp.dense_4h_to_h",
)
_FALCON = _BLOOM | in_blocks("transformer.h", attn_norm_2="ln_attn", mlp_norm="ln_mlp")
_GPT2 = {**_TRANSFORMER, "token_embd": "transformer.wte", "position_embd": "transformer.wpe"} | in_blocks(
    "transformer.h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)
_HEAD_NORMS = layer_names(**{f"attn_{part}_norm.{{}}": f"self_attn.{part}_layernorm.norms.{{}}" for part in "qk"})
_LFM2 = {**NAMES, "token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"} | layer_names(
    attn_norm="operator_norm",
    attn_q_norm="self_attn.q_layernorm",
    attn_k_norm="self_attn.k_layernorm",
    attn_output="self_attn.out_proj",
    ffn_norm="ffn_norm",
    ffn_gate="feed_forward.w1",
    ffn_up="feed_forward.w3",
    ffn_down="feed_forward.w2",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
)
_MAMBA = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f", "output": "lm_head"} | in_blocks(
    "backbone.layers",
    attn_norm="norm",
    ssm_a="mixer.A_log",
    ssm_d="mixer.D",
    ssm_conv1d="mixer.conv1d",
    **{f"ssm_{name}": f"mixer.{name}_proj" for name in ("in", "x", "dt", "out")},
)
_T5_ENCODER = {"token_embd": "shared"} | _t5_names("encoder", {"attn": "SelfAttention"})
_T5_DECODER = {"output": "lm_head"} | _t5_names("decoder", {"attn": "SelfAttention", "cross_attn": "EncDecAttention"})

FAMILIES = {
    "bloom": Family(bloom, _BLOOM | {"token_embd_norm": "transformer.word_embeddings_layernorm"}, [_BY_HEAD]),
    "falcon": Family(falcon, _FALCON, [_BY_HEAD, _name_falcons_norms]),
    "gpt2": Family(gpt2, _GPT2, [_CONV1D]),
    "lfm2": Family(lfm2, _LFM2, [split_qkv, _DEPTHWISE]),
    "mamba": Family(mamba, _MAMBA, [_DEPTHWISE, _LOG_OF_DECAY]),
    "nemotron": Family(nemotron, NAMES, [split_qkv, unshift_norms]),
    "stablelm": Family(stablelm, NAMES | _HEAD_NORMS, [split_qkv, _norm_for_each_head]),
    "starcoder2": Family(starcoder2, NAMES | layer_names(ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"), [split_qkv]),
    "t5": Family(t5, _T5_ENCODER | _T5_DECODER, [_name_t5s_ungated_layers]),
    "t5encoder": Family(t5, _T5_ENCODER, [_name_t5s_ungated_layers]),
}

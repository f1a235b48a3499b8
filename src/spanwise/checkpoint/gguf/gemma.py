"""The Gemmas."""

from spanwise.checkpoint.gguf.decoder import NAMES, decoder, head_dim, layer_names, sizes, split_qkv, unshift_norms
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights
from spanwise.checkpoint.gguf.rope import DIVISORS, rope_parameters

_UNROTATED = 1e29  # a divisor above this stops a frequency


def gemma2(keys: Keys) -> Fields:
    fields = decoder(keys, "gemma2")
    keys.expect("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    keys.expect("attention.sliding_window_pattern", 2)
    return fields | {
        "query_pre_attn_scalar": _query_scalar(fields, layers_of_27b=46),
        "sliding_window": keys.take("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.take("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.take("final_logit_softcapping", 30.0) or None,
    }


def gemma3(keys: Keys) -> Fields:
    fields, window = decoder(keys, "gemma3_text"), keys.take("attention.sliding_window", 0)
    return fields | {
        "query_pre_attn_scalar": _query_scalar(fields, layers_of_27b=62),
        "sliding_window": window or fields["max_position_embeddings"],
        "layer_types": _layer_types(keys, keys.take("attention.sliding_window_pattern", 6) if window else 1),
        "rope_parameters": _by_layer_type(keys, fields["rope_parameters"]),
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0.0) or None,
    }


def gemma4(keys: Keys) -> Fields:
    """Its layers without a window have larger heads, and may have fewer for keys, which serve as the values too."""
    fields, kinds = sizes(keys, "gemma4_text"), _layer_types(keys, keys.take("attention.sliding_window_pattern"))
    width, shared = keys.take("attention.key_length_swa"), keys.take("attention.shared_kv_layers", 0)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, width)
    heads, inner = (_by_layer(keys, fields[name]) for name in ("num_key_value_heads", "intermediate_size"))
    usual_heads, first_full = heads[kinds.index("sliding_attention")], kinds.index("full_attention")
    full = {layer: heads[layer] for layer, kind in enumerate(kinds) if kind == "full_attention"}
    per_layer = keys.take("embedding_length_per_layer_input", 0)
    return fields | {
        "head_dim": width,
        "num_key_value_heads": usual_heads,
        "per_layer_config": {
            layer: {"head_dim": head_dim(keys)} | ({"num_key_value_heads": count} if count != usual_heads else {})
            for layer, count in full.items()
        },
        "attention_k_eq_v": not keys.has(rf"blk\.{first_full}\.attn_(v|qkv)\.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": keys.shape("per_layer_token_embd.weight")[0]
        if per_layer
        else fields["vocab_size"],
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "sliding_window": keys.take("attention.sliding_window"),
        "layer_types": kinds,
        "rope_parameters": _by_layer_type(keys, _proportional(keys)),
        "final_logit_softcapping": keys.take("final_logit_softcapping", 30.0) or None,
    }


def _query_scalar(fields: Fields, layers_of_27b: int) -> int:
    """No key has it. llama.cpp goes by the head's size, except in the largest model."""
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    return int(fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"])


def _by_layer(keys: Keys, value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value] * keys.layers


def _layer_types(keys: Keys, pattern: int | list[bool]) -> list[str]:
    """`pattern` says which layers have a window, or that all have one but each nth."""
    sliding = pattern if isinstance(pattern, list) else [(layer + 1) % pattern > 0 for layer in range(keys.layers)]
    return ["sliding_attention" if has_window else "full_attention" for has_window in sliding]


def _by_layer_type(keys: Keys, full: Fields) -> Fields:
    """The layers with a window are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", 10_000.0)}
    return {"full_attention": full, "sliding_attention": sliding}


def _proportional(keys: Keys) -> Fields:
    """Only the highest frequencies turn."""
    rope, divisors = rope_parameters(keys, head_dim(keys)), keys.values(DIVISORS)
    turning = divisors.count(1)
    if rope["rope_type"] != "default" or not divisors or min(divisors[turning:], default=_UNROTATED) < _UNROTATED:
        return rope
    keys.taken_tensors.add(DIVISORS)
    return rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def drop_shared_kv(weights: Weights, fields: Fields) -> None:
    """The last layers use an earlier one's keys and values. The first releases stored projections for them too."""
    layers = fields["num_hidden_layers"]
    for layer in range(max(layers - fields["num_kv_shared_layers"], 0), layers):
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            weights.pop(f"blk.{layer}.{name}.weight", None)


GEMMA_NAMES = NAMES | layer_names(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
GEMMA4_NAMES = {
    **GEMMA_NAMES,
    **layer_names(inp_gate="per_layer_input_gate", proj="per_layer_projection", post_norm="post_per_layer_input_norm"),
    "blk.{}.layer_output_scale.weight": "model.layers.{}.layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
FAMILIES = {
    "gemma2": Family(gemma2, GEMMA_NAMES, [split_qkv, unshift_norms]),
    "gemma3": Family(gemma3, GEMMA_NAMES, [split_qkv, unshift_norms]),
    "gemma4": Family(gemma4, GEMMA4_NAMES, [split_qkv, drop_shared_kv]),
}

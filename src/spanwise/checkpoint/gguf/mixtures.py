"""The families with experts. A GGUF file has all of a layer's gates in one tensor, and so for up and down."""

import re

import torch
from gguf import ExpertGatingFuncType

from spanwise.checkpoint.gguf import dense, gemma
from spanwise.checkpoint.gguf.decoder import (
    NAMES,
    decoder,
    has_all_biases,
    layer_names,
    sizes,
    split_qkv,
    unpermute_heads,
)
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights, each
from spanwise.checkpoint.gguf.rope import rope_parameters
from spanwise.checkpoint.gguf.weight import Weight, computed, joined
from spanwise.utils.versions import TRANSFORMERS_5

# Older files don't say how DeepSeek's experts are grouped. By the number of experts: the groups, and those chosen.
_DEEPSEEK_GROUPS = {160: (8, 3), 256: (8, 4)}


def experts(keys: Keys, count: str = "num_experts", width: str = "moe_intermediate_size") -> Fields:
    """`count` and `width` are the config's names for these. Older files have the width only in the tensors."""
    keys.take("expert_feed_forward_length", None)
    fields = keys.fields(**{count: "expert_count"}, num_experts_per_tok="expert_used_count")
    return fields | {width: _columns(keys, r"ffn_down(_exps|\.0)")}


def qwen_experts(keys: Keys, normalized: bool = True, shared: bool = False) -> Fields:
    dense_layers = [layer for layer in range(keys.layers) if f"blk.{layer}.ffn_down.weight" in keys.header.tensors]
    keys.take("expert_shared_feed_forward_length", None)
    keys.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX)
    keys.expect("expert_weights_norm", normalized)
    fields = experts(keys) | {"norm_topk_prob": normalized, "mlp_only_layers": dense_layers}
    return fields | ({"shared_expert_intermediate_size": _columns(keys, "ffn_down_shexp")} if shared else {})


def qwen2_moe(keys: Keys) -> Fields:
    return decoder(keys, "qwen2_moe") | qwen_experts(keys, normalized=False, shared=True)


def qwen3_moe(keys: Keys) -> Fields:
    return dense.qwen3(keys) | qwen_experts(keys) | {"model_type": "qwen3_moe"}


def mixtral(keys: Keys) -> Fields:
    return decoder(keys, "mixtral") | experts(keys, "num_local_experts", "intermediate_size")


def phimoe(keys: Keys) -> Fields:
    fields = dense.phi3(keys) | experts(keys, "num_local_experts", "intermediate_size")
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "longrope":
        rope["short_mscale"] = rope["long_mscale"] = rope["attention_factor"]
    biases = {"attention_bias": has_all_biases(keys, "attn_output"), "lm_head_bias": keys.has(r"output\.bias")}
    return fields | biases | {"model_type": "phimoe"}


def minimax_m2(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return decoder(keys, "minimax_m2", partial_rope=True) | experts(keys, "num_local_experts", "intermediate_size")


def gpt_oss(keys: Keys) -> Fields:
    fields = decoder(keys, "gpt_oss") | experts(keys, "num_local_experts", "intermediate_size")
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"].setdefault("truncate", False)  # as in the originals. Older files have no such key
    keys.expect("attention.sliding_window_pattern", 2)
    return fields | keys.fields(sliding_window="attention.sliding_window")


def gemma4(keys: Keys) -> Fields:
    fields = gemma.gemma4(keys) | experts(keys) | {"enable_moe_block": True}
    fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    return fields


def glm4_moe(keys: Keys) -> Fields:
    switches = {"attention_bias": has_all_biases(keys, "attn_(q|qkv)"), "use_qk_norm": keys.has(r".*\.attn_q_norm\..*")}
    return decoder(keys, "glm4_moe", partial_rope=True) | _deepseek_experts(keys) | _sigmoid_router(keys) | switches


def deepseek(keys: Keys) -> Fields:
    """V2 and V3, which differ in their routers, and the models built like them, such as GLM-4.7-Flash."""
    groups = _DEEPSEEK_GROUPS.get(keys.take("expert_count"), (1, 1))
    fields = sizes(keys, "deepseek_v3") | _latent_attention(keys) | _deepseek_experts(keys, *groups)
    if keys.has(r".*\.exp_probs_b\..*"):
        return fields | _sigmoid_router(keys)
    keys.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX)
    method = "group_limited_greedy" if fields["n_group"] > 1 else "greedy"
    return fields | {"model_type": "deepseek_v2", "topk_method": method}


def deepseek_v32(keys: Keys) -> Fields:
    """An indexer chooses the tokens that each query attends to."""
    names = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    indexer = {name: keys.take(f"attention.indexer.{key}") for name, key in names.items()}
    return deepseek(keys) | indexer | {"model_type": "deepseek_v32"}


def glm_dsa(keys: Keys) -> Fields:
    """GLM-5. A layer without an indexer goes by the last one's choice."""
    stored = [f"blk.{layer}.indexer.proj.weight" in keys.header.tensors for layer in range(keys.layers)]
    kinds = ["full" if has_own else "shared" for has_own in keys.take("attention.indexer.types", stored)]
    groups = {"n_group": keys.take("expert_group_count", 1), "topk_group": keys.take("expert_group_used_count", 1)}
    return deepseek_v32(keys) | groups | {"model_type": "glm_moe_dsa", "indexer_types": kinds[: keys.layers]}


def _deepseek_experts(keys: Keys, groups: int = 1, chosen_groups: int = 1) -> Fields:
    return experts(keys, "n_routed_experts") | {
        "n_shared_experts": keys.take("expert_shared_count"),
        "first_k_dense_replace": keys.take("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.take("expert_weights_scale", 0.0) or 1.0,
        "n_group": keys.take("expert_group_count", groups) or 1,
        "topk_group": keys.take("expert_group_used_count", chosen_groups) or 1,
    }


def _sigmoid_router(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return {"norm_topk_prob": keys.take("expert_weights_norm", False)}


def _latent_attention(keys: Keys) -> Fields:
    """Newer files describe the compressed cache under the usual keys, and the heads under keys of their own."""
    rotated, (key_width, value_width) = (
        keys.take("rope.dimension_count"),
        (keys.take(f"attention.{of}_length_mla", 0) or keys.take(f"attention.{of}_length") for of in ("key", "value")),
    )
    for key in ("attention.key_length", "attention.value_length"):
        keys.take(key, None)
    rope = rope_parameters(keys, rotated)
    if rope["rope_type"] == "yarn" and (multiplier := keys.take("rope.scaling.yarn_log_multiplier", 0.0)):
        rope["mscale"] = rope["mscale_all_dim"] = 10 * multiplier
    return {
        "num_key_value_heads": keys.take("attention.head_count"),
        "q_lora_rank": keys.take("attention.q_lora_rank", None) or None,
        "kv_lora_rank": keys.take("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_width - rotated,
        "v_head_dim": value_width,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _columns(keys: Keys, pattern: str) -> int:
    """Of the first block's matrix whose name matches."""
    names = filter(re.compile(rf"blk\.\d+\.{pattern}\.weight").fullmatch, keys.header.tensors)
    return keys.shape(next(names, "experts"))[-1]


def blocks_with(weights: Weights, tensor: str) -> list[str]:
    """The beginning of the names, such as "blk.3.", of each block that has this tensor."""
    return [name.removesuffix(tensor) for name in weights if name.endswith(f".{tensor}")]


def cut(weight: Weight, row: int) -> tuple[Weight, Weight]:
    return weight.pick_rows(lambda rows: rows[:row]), weight.pick_rows(lambda rows: rows[row:])


def join_experts(weights: Weights, fields: Fields) -> None:
    """transformers 5 has one stack for gate and up, and 4 has a layer for each expert."""
    for block in blocks_with(weights, "ffn_down_exps.weight"):
        gate, up, down, both = (f"{block}ffn_{part}_exps.weight" for part in ("gate", "up", "down", "gate_up"))
        if TRANSFORMERS_5:
            weights[both] = weights.get(both) or joined(weights.pop(gate), weights.pop(up))
            continue
        if merged := weights.pop(both, None):
            weights[gate], weights[up] = cut(merged, merged.rows // 2)
        for name in (gate, up, down):
            matrices = enumerate(weights.pop(name).unstack())
            weights.update({name.replace("_exps.", f".{expert}."): matrix for expert, matrix in matrices})


def _interleave_experts(weights: Weights, fields: Fields) -> None:
    """gpt-oss's gate and up take turns, row by row, and its experts' weights have their inputs first."""
    for block in blocks_with(weights, "ffn_down_exps.weight"):
        gate, up, down, both = (f"{block}ffn_{part}_exps." for part in ("gate", "up", "down", "gate_up"))
        stack = joined(weights.pop(f"{gate}weight"), weights.pop(f"{up}weight"))
        weights[f"{both}weight"] = stack.pick_rows(lambda rows: rows.view(2, -1).T).inputs_first()
        weights[f"{down}weight"] = weights[f"{down}weight"].inputs_first()
        biases = weights.pop(f"{gate}bias"), weights.pop(f"{up}bias")
        weights[f"{both}bias"] = computed(lambda *halves: torch.stack(halves, -1).flatten(1), *biases)


def _join_latent_heads(weights: Weights, fields: Fields) -> None:
    """The converter cuts kv_b_proj into keys and values. It transposes the keys, so their blocks can't be kept."""
    for block in blocks_with(weights, "attn_k_b.weight"):
        halves = weights.pop(f"{block}attn_k_b.weight"), weights.pop(f"{block}attn_v_b.weight")
        whole = computed(lambda keys, values: torch.cat((keys.mT, values), 1).flatten(0, 1), *halves)
        weights.setdefault(f"{block}attn_kv_b.weight", whole)  # some files have both forms


def _expert_names(path: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[str, str]:
    """Of the stacks, and of one expert's matrices, as the first files of Mixtral have them too."""
    names = {"ffn_gate_up_exps.weight": "gate_up_proj", "ffn_down_exps.weight": "down_proj"}
    names |= {"ffn_gate.{}": f"{{}}.{gate}", "ffn_up.{}": f"{{}}.{up}", "ffn_down.{}": f"{{}}.{down}"}
    return layer_names(**{name: f"{path}.{original}" for name, original in names.items()})


def _shared_names(path: str) -> dict[str, str]:
    return layer_names(**{f"ffn_{part}_shexp": f"{path}.{part}_proj" for part in ("gate", "up", "down")})


# The converter stores the one row of a shared expert's gate as a vector.
unsqueeze_gate = each(r"\.ffn_gate_inp_shexp\.", lambda weight, _: computed(lambda row: row.view(1, -1), weight))

_ROUTED = NAMES | _expert_names("mlp.experts") | layer_names(ffn_gate_inp="mlp.gate")
QWEN_NAMES = _ROUTED | _shared_names("mlp.shared_expert") | layer_names(ffn_gate_inp_shexp="mlp.shared_expert_gate")
_MIXTRAL_NAMES = {
    **NAMES,
    **_expert_names("block_sparse_moe.experts", "w1", "w3", "w2"),
    **layer_names(ffn_gate_inp="block_sparse_moe.gate"),
    "blk.{}.exp_probs_b.bias": "model.layers.{}.block_sparse_moe.e_score_correction_bias",
}
_DEEPSEEK_NAMES = {
    **_ROUTED,
    **_shared_names("mlp.shared_experts"),
    **layer_names(
        post_attention_norm="post_attention_layernorm",
        attn_q_a="self_attn.q_a_proj",
        attn_q_a_norm="self_attn.q_a_layernorm",
        attn_q_b="self_attn.q_b_proj",
        attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
        attn_kv_a_norm="self_attn.kv_a_layernorm",
        attn_kv_b="self_attn.kv_b_proj",
    ),
    "blk.{}.exp_probs_b.bias": "model.layers.{}.mlp.gate.e_score_correction_bias",
    "blk.{}.indexer.attn_q_b": "model.layers.{}.self_attn.indexer.wq_b",
    "blk.{}.indexer.attn_k": "model.layers.{}.self_attn.indexer.wk",
    "blk.{}.indexer.k_norm": "model.layers.{}.self_attn.indexer.k_norm",
    "blk.{}.indexer.proj": "model.layers.{}.self_attn.indexer.weights_proj",
    **{f"blk.{{}}.nextn.{name}": f"model.layers.{{}}.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "blk.{}.nextn.shared_head_norm": "model.layers.{}.shared_head.norm",
    "blk.{}.nextn.shared_head_head": "model.layers.{}.shared_head.head",
}
_GPT_OSS_NAMES = {
    **NAMES,
    **_expert_names("mlp.experts"),
    **layer_names(ffn_gate_inp="mlp.router", post_attention_norm="post_attention_layernorm"),
    "blk.{}.attn_sinks.weight": "model.layers.{}.self_attn.sinks",
    "blk.{}.ffn_gate_up_exps.bias": "model.layers.{}.mlp.experts.gate_up_proj_bias",
    "blk.{}.ffn_down_exps.bias": "model.layers.{}.mlp.experts.down_proj_bias",
}
_GEMMA4_NAMES = {
    **gemma.GEMMA4_NAMES,
    **_expert_names("experts"),
    **layer_names(
        ffn_gate_inp="router.proj",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
    "blk.{}.ffn_gate_inp.scale": "model.layers.{}.router.scale",
    "blk.{}.ffn_down_exps.scale": "model.layers.{}.router.per_expert_scale",
}

FAMILIES = {
    "qwen2moe": Family(qwen2_moe, QWEN_NAMES, [split_qkv, join_experts, unsqueeze_gate]),
    "qwen3moe": Family(qwen3_moe, QWEN_NAMES, [split_qkv, join_experts]),
    "qwen3vlmoe": Family(dense.without_pictures(qwen3_moe), QWEN_NAMES, [split_qkv, join_experts]),
    "phimoe": Family(phimoe, _MIXTRAL_NAMES, [split_qkv, join_experts]),
    "minimax-m2": Family(minimax_m2, _MIXTRAL_NAMES, [split_qkv, join_experts]),
    "gpt-oss": Family(gpt_oss, _GPT_OSS_NAMES, [split_qkv, _interleave_experts]),
    "glm4moe": Family(glm4_moe, _DEEPSEEK_NAMES, [split_qkv, join_experts]),
    "deepseek2": Family(deepseek, _DEEPSEEK_NAMES, [_join_latent_heads, join_experts]),
    "deepseek32": Family(deepseek_v32, _DEEPSEEK_NAMES, [_join_latent_heads, join_experts]),
    "glm-dsa": Family(glm_dsa, _DEEPSEEK_NAMES, [_join_latent_heads, join_experts]),
}
WITH_EXPERTS = {
    "llama": Family(mixtral, _MIXTRAL_NAMES, [split_qkv, unpermute_heads, join_experts]),
    "gemma4": Family(gemma4, _GEMMA4_NAMES, [split_qkv, gemma.drop_shared_kv, join_experts]),
}

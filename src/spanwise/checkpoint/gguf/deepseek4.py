"""DeepSeek V4: compressed attention, hyper-connections, and first layers whose tokens choose their experts by id."""

import torch
from gguf import GGMLQuantizationType

from spanwise.checkpoint.gguf.decoder import decoder
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, each, in_blocks
from spanwise.checkpoint.gguf.mixtures import experts, join_experts
from spanwise.checkpoint.gguf.weight import Region, Weight, within

_SQRT_SOFTPLUS = 4  # among the gating functions


def deepseek_v4(keys: Keys) -> Fields:
    fields = decoder(keys, "deepseek_v4", partial_rope=True) | experts(keys, "n_routed_experts")
    del fields["intermediate_size"]  # the config's other name for the experts' width
    fields |= keys.fields(
        q_lora_rank="attention.q_lora_rank",
        o_groups="attention.output_group_count",
        o_lora_rank="attention.output_lora_rank",
        sliding_window="attention.sliding_window",
        compress_rope_theta="attention.compress_rope_freq_base",
        index_n_heads="attention.indexer.head_count",
        index_head_dim="attention.indexer.key_length",
        index_topk="attention.indexer.top_k",
        hc_mult="hyper_connection.count",
        hc_sinkhorn_iters="hyper_connection.sinkhorn_iterations",
        hc_eps="hyper_connection.epsilon",
        num_hash_layers="hash_layer_count",
        routed_scaling_factor="expert_weights_scale",
    )
    limits = [keys.take("swiglu_clamp_exp")[0]] * keys.take("block_count")
    fixed = {"expert_gating_func": _SQRT_SOFTPLUS, "expert_shared_count": 1, "swiglu_clamp_shexp": limits}
    fixed |= {"expert_weights_norm": True, "embedding_length_out": fields["hc_mult"] * fields["hidden_size"]}
    for key, value in fixed.items():
        keys.expect(key, value)
    if keys.take("swiglu_clamp_exp") != limits or not keys.peek("expert_weights_norm"):
        raise ValueError("its experts aren't all clamped alike, or their weights aren't normalized")
    rope = fields["rope_parameters"]  # the config scales only the compressed layers' RoPE with it
    return fields | {
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "compress_ratios": keys.take("attention.compress_ratios"),
        "swiglu_limit": limits[0],
    }


def _expert_ids(table: Weight, fields: Fields) -> Weight:
    """The one tensor that may be of integers. It is read as bytes, like any type but the floats."""
    if table.type != GGMLQuantizationType.I32:
        raise ValueError(f"the table of its tokens' experts is {table.type.name}")

    def read(expert: int | None, region: Region | None = None) -> torch.Tensor:
        return within(table.read(None).view(torch.int32).long(), region)

    return Weight(table.shape, GGMLQuantizationType.I64, read)


def _compressor(name: str, path: str) -> dict[str, str]:
    parts = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}
    return {f"{name}_compressor_{part}": f"{path}.compressor.{original}" for part, original in parts.items()}


_MIXING = ("fn", "base", "scale")
_IN_A_BLOCK = {
    "attn_norm": "attn_norm",
    "attn_sinks.weight": "attn.attn_sink",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    **_compressor("attn", "attn"),
    **_compressor("indexer", "attn.indexer"),
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "ffn.gate",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
    "exp_probs_b.bias": "ffn.gate.bias",
    "ffn_gate_up_exps.weight": "ffn.experts.gate_up_proj",
    "ffn_down_exps.weight": "ffn.experts.down_proj",
    "ffn_gate_shexp": "ffn.shared_experts.w1",
    "ffn_down_shexp": "ffn.shared_experts.w2",
    "ffn_up_shexp": "ffn.shared_experts.w3",
    **{f"hc_{of}_{part}.weight": f"hc_{of}_{part}" for of in ("attn", "ffn") for part in _MIXING},
}
_NAMES = {
    "token_embd": "embed",
    "output_norm": "norm",
    "output": "head",
    **{f"output_hc_{part}.weight": f"hc_head_{part}" for part in _MIXING},
    **in_blocks("layers", **_IN_A_BLOCK),
}

FAMILIES = {"deepseek4": Family(deepseek_v4, _NAMES, [join_experts, each("tid2eid", _expert_ids)])}

"""Qwen's hybrids, Qwen3-Next and Qwen3.5 and later: most layers are a gated delta net in place of attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spanwise.checkpoint.gguf.decoder import decoder, has_all_biases, layer_names, split_qkv
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights, each
from spanwise.checkpoint.gguf.mixtures import QWEN_NAMES, blocks_with, cut, join_experts, qwen_experts, unsqueeze_gate
from spanwise.checkpoint.gguf.weight import Weight, computed, joined

_NGRAM_TABLE = "per_layer_token_embd.weight"
_HASHING = "ngram_hashing"  # among the fields, until a step makes weights of it


def qwen3_next(keys: Keys) -> Fields:
    return _hybrid(keys, "qwen3_next") | qwen_experts(keys, shared=True)


def qwen3_5(keys: Keys) -> Fields:
    fields = _hybrid(keys, "qwen3_5_text")
    fields["rope_parameters"] |= {"mrope_section": keys.take("rope.dimension_sections")[:3], "mrope_interleaved": True}
    return fields


def qwen3_5_moe(keys: Keys) -> Fields:
    return qwen3_5(keys) | qwen_experts(keys, shared=True) | {"model_type": "qwen3_5_moe_text"}


def qwen4_exp(keys: Keys) -> Fields:
    """Hyper-connections take the norms' place, an indexer chooses what is attended to, and n-grams are embedded."""
    (ratio,) = set(keys.take("attention.compress_ratios")) - {0}
    return {
        **qwen3_5_moe(keys),
        **keys.fields(
            hc_count="hyper_connection.count",
            hc_lowrank="hyper_connection.low_rank",
            indexer_n_heads="attention.indexer.head_count",
            indexer_head_dim="attention.indexer.key_length",
            indexer_budget="attention.indexer.top_k",
        ),
        **(_ngrams(keys) if keys.peek("ple.layers") else {}),
        "model_type": "qwen4_exp_text",
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": ratio,
        "output_gate_type": "sigmoid",  # the file doesn't say, and llama.cpp knows no other
    }


def _ngrams(keys: Keys) -> Fields:
    """The heads' sizes are the first primes from a base, so the first head's gives the same table as the original's."""
    (layer,), (rows, width) = keys.take("ple.layers"), keys.shape(_NGRAM_TABLE)
    hashing = keys.fields(
        layer_multipliers="ple.layer_multipliers",
        ngram_heads_offsets="ple.head_offsets",
        ngram_heads_vocab_sizes="ple.head_vocab_sizes",
    )
    fields = keys.fields(
        ngram_size="ple.ngram_size",
        heads_per_ngram="ple.heads_per_ngram",
        ple_conv_kernel_size="ple.conv_kernel",
        eos_token_id="ple.eos_token_id",  # at which n-grams start anew
    )
    sizes = hashing["ngram_heads_vocab_sizes"]
    heads = zip(hashing["ngram_heads_offsets"], sizes, strict=True)
    is_inside = all(0 <= start < start + size <= rows for start, size in heads)
    if not is_inside or len(sizes) != (fields["ngram_size"] - 1) * fields["heads_per_ngram"]:
        raise ValueError(f"the heads of its n-grams don't fit {_NGRAM_TABLE}")
    keys.expect("embedding_length_per_layer_input", width)
    keys.take("ple.image_token_id", None)  # the model is given the prompt's own ids
    return fields | {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": width * len(sizes),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": rows,
        _HASHING: hashing,
    }


def _hybrid(keys: Keys, model_type: str) -> Fields:
    for key in ("full_attention_interval", "attention.recurrent_layers"):  # the tensors say it too, in any file
        keys.take(key, None)
    recurrent = (f"blk.{layer}.ssm_a" in keys.header.tensors for layer in range(keys.layers))
    return {
        **decoder(keys, model_type, partial_rope=True),
        **keys.fields(
            linear_conv_kernel_dim="ssm.conv_kernel",
            linear_key_head_dim="ssm.state_size",
            linear_num_key_heads="ssm.group_count",
            linear_num_value_heads="ssm.time_step_rank",
        ),
        "linear_value_head_dim": keys.take("ssm.inner_size") // keys.take("ssm.time_step_rank"),
        "layer_types": ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent],
        "attention_bias": has_all_biases(keys, "attn_output"),
        "mtp_num_hidden_layers": keys.take("nextn_predict_layers", 0),
    }


def _split_projections(weights: Weights, fields: Fields) -> None:
    """Newer converters merge matrices that have the same input. `attn_qkv` is a name in both kinds of layer."""
    values = fields["linear_num_value_heads"] * fields["linear_value_head_dim"]
    for block in blocks_with(weights, "ssm_a"):
        if merged := weights.pop(f"{block}attn_qkv_gate.weight", None):
            weights[f"{block}attn_qkv.weight"], weights[f"{block}attn_gate.weight"] = cut(merged, merged.rows - values)
        if merged := weights.pop(f"{block}ssm_beta_alpha.weight", None):
            weights[f"{block}ssm_beta.weight"], weights[f"{block}ssm_alpha.weight"] = cut(merged, merged.rows // 2)
        if qkv := weights.pop(f"{block}attn_qkv.weight", None):
            weights[f"{block}ssm_qkv.weight"] = qkv
    split_qkv(weights, fields | {"num_attention_heads": 2 * fields["num_attention_heads"]})  # each query has a gate


def _group_value_heads(weights: Weights, fields: Fields) -> None:
    """The converter puts each key head's first value head first, then each one's second. The original has runs."""
    key_heads, key_rows = fields["linear_num_key_heads"], fields["linear_num_key_heads"] * fields["linear_key_head_dim"]
    if (run := fields["linear_num_value_heads"] // key_heads) == 1:
        return

    def grouped(numbers: Tensor, start: int = 0) -> Tensor:
        return torch.cat((numbers[:start], numbers[start:].view(run, key_heads, -1).transpose(0, 1).flatten()))

    starts = dict.fromkeys(("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), 0)
    starts |= dict.fromkeys(("ssm_qkv.weight", "ssm_conv1d.weight"), 2 * key_rows)  # after the queries and keys
    for block in blocks_with(weights, "ssm_a"):
        for name, start in starts.items():
            weights[block + name] = weights[block + name].pick_rows(partial(grouped, start=start))
        weights[f"{block}ssm_out.weight"] = weights[f"{block}ssm_out.weight"].reorder_columns(grouped)


def _join_by_key_head(weights: Weights, fields: Fields) -> None:
    """Qwen3-Next has one matrix with each key head's query, key, values and gates. Only older files keep it so."""
    key_heads = fields["linear_num_key_heads"]
    keys = key_heads * fields["linear_key_head_dim"]
    values = fields["linear_num_value_heads"] * fields["linear_value_head_dim"]

    def by_head(rows: Tensor) -> Tensor:
        return torch.cat([part.view(key_heads, -1) for part in rows.split([keys, keys, values, values])], 1)

    for block in blocks_with(weights, "ssm_qkv.weight"):
        parts = weights.pop(f"{block}ssm_qkv.weight"), weights.pop(f"{block}attn_gate.weight")
        weights[f"{block}ssm_in.weight"] = joined(*parts).pick_rows(by_head)


def _gather_ngrams(weights: Weights, fields: Fields) -> None:
    """The table and the constants of its hash belong to the layer that uses them."""
    for block in blocks_with(weights, "ple_key.weight"):
        weights[f"{block}ple_table.weight"] = weights.pop(_NGRAM_TABLE)
        weights.update({block + name: Weight.of_integers(values) for name, values in fields.pop(_HASHING).items()})


def _regroup_qwen4(weights: Weights, fields: Fields) -> None:
    """The converter merges two matrices of each hyper-connection and of the MTP head, and cuts the indexer's in two."""
    for block in blocks_with(weights, "nextn.eh_proj.weight"):
        both = weights.pop(f"{block}nextn.eh_proj.weight")
        weights[f"{block}nextn.e_proj.weight"] = computed(lambda matrix: matrix.chunk(2, 1)[0], both)
        weights[f"{block}nextn.h_proj.weight"] = computed(lambda matrix: matrix.chunk(2, 1)[1], both)
    for name in [name for name in weights if name.endswith("_down_inject.weight")]:
        parts = cut(weights.pop(name), fields["hc_lowrank"])
        weights[name.replace("_inject", "")], weights[name.replace("_down", "")] = parts
    for block in blocks_with(weights, "indexer.q_proj.weight"):
        queries, keys = (weights.pop(f"{block}indexer.{part}_proj.weight") for part in "qk")
        weights[f"{block}indexer.qk_proj.weight"] = joined(queries, keys)


def _undo(function: Callable[[Tensor], Tensor]) -> Callable[[Weight, Fields], Weight]:
    return lambda weight, _: computed(function, weight)


_STEPS = [
    each(r"\.ssm_a$", _undo(lambda decay: decay.neg().log())),
    each(r"_conv1d\.weight$", _undo(lambda kernels: kernels.unsqueeze(1))),
    # All norms but the delta net's scale by 1 + weight.
    each(r"(?<!ssm_)norm(_[a-z]+)?\.weight$", _undo(lambda scale: scale - 1)),
    join_experts,
    unsqueeze_gate,
]
_NAMES = {
    **QWEN_NAMES,
    **layer_names(
        post_attention_norm="post_attention_layernorm",
        ssm_in="linear_attn.in_proj_qkvz",
        ssm_ba="linear_attn.in_proj_ba",
        ssm_qkv="linear_attn.in_proj_qkv",
        attn_gate="linear_attn.in_proj_z",
        ssm_beta="linear_attn.in_proj_b",
        ssm_alpha="linear_attn.in_proj_a",
        ssm_conv1d="linear_attn.conv1d",
        ssm_a="linear_attn.A_log",
        ssm_norm="linear_attn.norm",
        ssm_out="linear_attn.out_proj",
    ),
    "blk.{}.ssm_dt.bias": "model.layers.{}.linear_attn.dt_bias",
    "blk.{}.nextn.eh_proj": "mtp.fc",
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
}
_MIXER = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_QWEN4_NAMES = {
    **_NAMES,
    "blk.{}.nextn.e_proj": "mtp.fc_embedding",
    "blk.{}.nextn.h_proj": "mtp.fc_hidden",
    **{f"blk.{{}}.nextn.hc_head_{name}": f"mtp.hyper_connection_mixer.{original}" for name, original in _MIXER.items()},
    **{f"output_hc_{name}": f"model.hyper_connection_mixer.{original}" for name, original in _MIXER.items()},
    **layer_names(
        **{f"hc_attn_{name}": f"attn_hyper_connection.{original}" for name, original in _MIXER.items()},
        **{f"hc_ffn_{name}": f"mlp_hyper_connection.{original}" for name, original in _MIXER.items()},
        **{f"indexer.{name}_norm": f"self_attn.indexer.{name}_layernorm" for name in "qk"},
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        ple_table="ple.ple_embedding.ngram_embedding",
        layer_multipliers="ple.ple_embedding.layer_multipliers",
        ngram_heads_offsets="ple.ple_embedding.ngram_heads_offsets",
        ngram_heads_vocab_sizes="ple.ple_embedding.ngram_heads_vocab_sizes",
    ),
    "blk.{}.indexer.qk_proj": "model.layers.{}.self_attn.indexer.index_qk_proj",
}
_QWEN4_STEPS = [_split_projections, _group_value_heads, _regroup_qwen4, _gather_ngrams, *_STEPS]

FAMILIES = {
    "qwen4exp": Family(qwen4_exp, _QWEN4_NAMES, _QWEN4_STEPS, "mtp.layers"),
    "qwen3next": Family(qwen3_next, _NAMES, [_split_projections, _join_by_key_head, *_STEPS], "mtp.layers"),
    "qwen35": Family(qwen3_5, _NAMES, [_split_projections, _group_value_heads, *_STEPS], "mtp.layers"),
    "qwen35moe": Family(qwen3_5_moe, _NAMES, [_split_projections, _group_value_heads, *_STEPS], "mtp.layers"),
}

"""What most families have in common with Llama: keys, tensors' names, and the steps that undo the conversion."""

from collections.abc import Callable

from torch import Tensor

from spanwise.checkpoint.gguf.family import Fields, Keys, Step, Weights, each, in_blocks
from spanwise.checkpoint.gguf.rope import rope_parameters
from spanwise.checkpoint.gguf.weight import Weight, computed

EMBEDDING = "token_embd.weight"


def layer_names(**names: str) -> dict[str, str]:
    return in_blocks("model.layers", **names)


NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | layer_names(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)


def vocabulary(keys: Keys) -> Fields:
    """llama.cpp uses the embedding as the head if the file has none."""
    keys.take("vocab_size", None)
    return {"vocab_size": keys.shape(EMBEDDING)[0], "tie_word_embeddings": not keys.has(r"output\.weight")}


def sizes(keys: Keys, model_type: str) -> Fields:
    fields = keys.fields(
        max_position_embeddings="context_length",
        hidden_size="embedding_length",
        num_attention_heads="attention.head_count",
    )
    return fields | {
        "model_type": model_type,
        "num_hidden_layers": keys.layers,
        "intermediate_size": keys.take("feed_forward_length", 0),
        "num_key_value_heads": keys.take("attention.head_count_kv", fields["num_attention_heads"]),
        **vocabulary(keys),
    }


def head_dim(keys: Keys) -> int:
    width = keys.take("attention.key_length", None) or keys.take("embedding_length") // keys.take(
        "attention.head_count"
    )
    keys.expect("attention.value_length", width)
    return int(width)


def decoder(keys: Keys, model_type: str, partial_rope: bool = False) -> Fields:
    return sizes(keys, model_type) | {
        "head_dim": head_dim(keys),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, head_dim(keys), partial_rope),
    }


def has_all_biases(keys: Keys, *layers: str) -> bool:
    """One switch of a config gives all these layers a bias, so a file that has only some of them can't be read."""
    return all(keys.has(rf"blk\.\d+\.{layer}\.bias") for layer in layers)


def split_qkv(weights: Weights, fields: Fields) -> None:
    """Undo the converter's `--fuse-qkv`."""
    for name in [name for name in weights if ".attn_qkv." in name]:
        fused, queries, shared = weights.pop(name), fields["num_attention_heads"], fields["num_key_value_heads"]
        if isinstance(layers := fields.get("per_layer_config"), dict):
            shared = layers.get(int(name.split(".")[1]), {}).get("num_key_value_heads", shared)
        heads = {"q": (0, queries), "k": (queries, queries + shared), "v": (queries + shared, queries + 2 * shared)}
        for part, (start, stop) in heads.items():
            weights[name.replace("qkv", part)] = fused.pick_rows(_heads(start, stop, queries + 2 * shared))


def _heads(start: int, stop: int, count: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: rows.view(count, -1)[start:stop]


def _in_halves(weight: Weight, fields: Fields) -> Weight:
    return weight.pick_rows(lambda rows: rows.view(-1, fields["head_dim"] // 2, 2).mT)


# llama.cpp's RoPE turns each row of a head with its neighbour, and transformers' with the one in the other half.
unpermute_heads: Step = each(r"\.attn_[qk]\.(weight|bias)$", _in_halves)
# For a norm that scales by 1 + weight, the converter has added the 1.
unshift_norms: Step = each(r"norm\.weight$", lambda weight, _: computed(lambda scale: scale - 1, weight))

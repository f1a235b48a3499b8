"""The families that are much like Llama."""

from collections.abc import Callable

from spanwise.checkpoint.gguf.decoder import NAMES, decoder, has_all_biases, layer_names, split_qkv, unpermute_heads
from spanwise.checkpoint.gguf.family import Family, Fields, Keys

_ATTENTION = ("attn_(q|qkv)", "attn_output")


def llama(keys: Keys) -> Fields:
    """Mistral's too. The converter drops the sliding window of its first releases, and llama.cpp has none."""
    biases = {"attention_bias": has_all_biases(keys, *_ATTENTION), "mlp_bias": has_all_biases(keys, "ffn_down")}
    return decoder(keys, "llama") | biases


def mistral3(keys: Keys) -> Fields:
    """Ministral 3 and Devstral 2 scale their queries by the position. Mistral Small doesn't, and is a plain Mistral."""
    beta = keys.take("attention.temperature_scale", 0.0)
    fields = decoder(keys, "ministral3" if beta else "mistral")
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "yarn" and (all_dim := keys.take("rope.scaling.yarn_log_multiplier", 0.0)):
        rope |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    if beta:
        rope["llama_4_scaling_beta"] = beta
        rope.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    return fields | {"sliding_window": None}


def qwen2(keys: Keys) -> Fields:
    return decoder(keys, "qwen2")


def qwen3(keys: Keys) -> Fields:
    return decoder(keys, "qwen3") | {"attention_bias": has_all_biases(keys, *_ATTENTION)}


def without_pictures(text_model: Callable[[Keys], Fields]) -> Callable[[Keys], Fields]:
    """Without its projector a Qwen-VL is a plain Qwen, as a text's three positions are all the same."""

    def config(keys: Keys) -> Fields:
        for key in ("rope.dimension_sections", "n_deepstack_layers"):
            keys.take(key, None)
        return text_model(keys)

    return config


def phi3(keys: Keys) -> Fields:
    original = keys.take("rope.scaling.original_context_length", None) or keys.take("context_length")
    return decoder(keys, "phi3", partial_rope=True) | {
        "original_max_position_embeddings": original,
        "sliding_window": keys.take("attention.sliding_window", None) or None,
    }


def glm4(keys: Keys) -> Fields:
    return decoder(keys, "glm4", partial_rope=True) | {"attention_bias": has_all_biases(keys, "attn_(q|qkv)")}


def glm(keys: Keys) -> Fields:
    """The first GLM-4, which llama.cpp counts among the ChatGLMs."""
    return glm4(keys) | {"model_type": "glm"}


_GATE_AND_UP = layer_names(ffn_up="mlp.gate_up_proj")
_GLM4_NORMS = layer_names(post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")

FAMILIES = {
    "llama": Family(llama, NAMES, [split_qkv, unpermute_heads]),
    "mistral3": Family(mistral3, NAMES, [split_qkv, unpermute_heads]),
    "qwen2": Family(qwen2, NAMES, [split_qkv]),
    "qwen3": Family(qwen3, NAMES, [split_qkv]),
    "qwen2vl": Family(without_pictures(qwen2), NAMES, [split_qkv]),
    "qwen3vl": Family(without_pictures(qwen3), NAMES, [split_qkv]),
    "phi3": Family(phi3, NAMES | _GATE_AND_UP | layer_names(attn_qkv="self_attn.qkv_proj")),
    "glm4": Family(glm4, NAMES | _GATE_AND_UP | _GLM4_NORMS, [split_qkv]),
    "chatglm": Family(glm, NAMES | _GATE_AND_UP, [split_qkv]),
}

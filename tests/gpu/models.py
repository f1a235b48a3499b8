"""Small random models with heads of a real size, whose attention matters but doesn't amplify rounding."""

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import tiny

_SETTINGS = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "eos_token_id": None,
}
FAMILIES = {
    "dense": {"model_type": "llama"},
    "windows": {"model_type": "gemma2", "sliding_window": 24, "query_pre_attn_scalar": 64},  # and soft-capping
    "long": {"model_type": "llama", "max_position_embeddings": 8192, "num_hidden_layers": 2},
    "long windows": {
        "model_type": "mistral",
        "sliding_window": 4096,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 2,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "experts": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
    "vocabulary": {"model_type": "llama", "vocab_size": 128256, "hidden_size": 64, "num_hidden_layers": 2},
}


def save(folder, **settings):
    """The weights are exact in both 16-bit dtypes, but for the tiniest. No token ends an answer."""
    model = tiny.tiny_model(**_SETTINGS | settings).to(torch.bfloat16)
    return tiny.save(folder, model, number_tokenizer(model.config.vocab_size))


def number_tokenizer(size):
    """Each token is a word: its id."""
    backend = Tokenizer(WordLevel({str(token): token for token in range(size)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"])

"""The random bfloat16 models that are quantized, and their calibration data."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

GROUP_SIZE = 32
TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
MARKS = {"image_token_id": 124, "video_token_id": 125, "vision_start_token_id": 126, "vision_end_token_id": 127}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
KINDS = {
    "dense": TEXT | {"model_type": "qwen2"},
    "moe": TEXT | EXPERTS | {"model_type": "qwen3_moe"},
    "gptoss": TEXT
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "llama4": TEXT
    | {
        "model_type": "llama4_text",
        "intermediate_size": 64,
        "intermediate_size_mlp": 64,
        "num_local_experts": 4,
        "head_dim": 16,
    },
    "vision": MARKS
    | {
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": False,
        "text_config": TEXT | ROPE,
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 64,
            "patch_size": 4,
            "window_size": 16,
            "fullatt_block_indexes": [0],
        },
    },
}


def model_class(config):
    seeing = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM


def tokenizer():
    backend = Tokenizer(models.WordLevel({f"t{index}": index for index in range(TEXT["vocab_size"])}, unk_token="t3"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="t0", bos_token="t1", eos_token="t2"
    )


def save(folder, kind, **changes):
    config = transformers.AutoConfig.for_model(**KINDS[kind] | changes)
    torch.manual_seed(0)
    model = model_class(config).from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # a bias of zeros would hide a reader that drops it
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def calibration():
    rows = torch.randint(4, min(MARKS.values()), (16, 64), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]

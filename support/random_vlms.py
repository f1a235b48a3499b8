"""A Qwen3-VL, or a Qwen3.5, which is a hybrid, with random weights and a processor that works."""

import torch
import transformers

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16, "num_attention_heads": 4}
_MARKS = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_PLACEHOLDERS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save(folder, model_type, text=SMALL, vision_width=32, vision_depth=2, most_pixels=256 * 256):
    special = _MARKS | _PLACEHOLDERS
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=None)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special.values())})
    size = {"shortest_edge": 64 * 64, "longest_edge": most_pixels}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size=size),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)

    head, heads = text["head_dim"], text["num_attention_heads"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_interleaved": True}
    text = {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": heads // 2,
        "max_position_embeddings": 8192,
        "rope_parameters": rope | {"mrope_section": [head // 4, head // 8, head // 8]},
    } | text
    vision = {"hidden_size": vision_width, "intermediate_size": 4 * vision_width, "depth": vision_depth, "num_heads": 4}
    if model_type == "qwen3_5":
        text |= {f"linear_{part}_head_dim": head for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": heads for part in ("key", "value")}
    else:
        vision["deepstack_visual_indexes"] = [0, 1]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=False,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in special.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return folder

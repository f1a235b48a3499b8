"""Small random models and the helpers that tests share."""

import base64
import subprocess
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from spanwise.utils.versions import TRANSFORMERS_5
from support import preloaded

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
OFFLINE = {"use_kernels": False} if TRANSFORMERS_5 else {}
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def prompt_ids():
    return torch.tensor([[11, 52, 93, 134, 175]])


def byte_tokenizer(chat_template=CHATML, **special):
    """One token for each byte, after four special ones."""
    specials = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>"]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>", **special}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left",
        **special,
    )


def tiny_model(model_type="llama", **changes):
    settings = {
        "vocab_size": 260,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large enough that every layer changes the answer
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes)).eval()


def save(folder, model=None, tokenizer=None, **options):
    (model or tiny_model()).save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def picture_part(data, **details):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}", **details},
    }


def spanwise_command(*arguments, stdin="", **options):
    command = [sys.executable, *preloaded.spanwise(), *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600, check=False, **options)

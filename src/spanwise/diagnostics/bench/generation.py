"""Calls a transformers model's `generate()` for answers of a fixed length."""

from typing import Any

import torch

from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.recording import ORDINARY_TOKEN


def generate(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> Any:
    """Greedily, in one batch that is padded on the left."""
    width = max(map(len, prompts))
    ids = [[ORDINARY_TOKEN] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    model.generation_config.eos_token_id = None
    model.generation_config.use_cache = True  # training often leaves it off in a checkpoint
    return model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        **plain_decoding(model),
        max_new_tokens=new_tokens,
        eos_token_id=None,
        **options,
    )

"""Captures the embeddings that a model's own code makes of a prompt with pictures, before its language model runs."""

from typing import Any

import torch
from torch import Tensor

from spanwise.engine.batching.attention import Unbatchable

_UNDERSTOOD = frozenset({"inputs_embeds", "position_ids", "attention_mask", "cache_position"})
_CACHES = frozenset({"cache", "past_key_values"})


class _Captured(Exception):
    pass


def embed_prompt(model: Any, language_model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The prompt's embeddings, (tokens, width), and its positions, (1 or 3, tokens)."""

    def capture(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise _Captured(kwargs)

    if "token_type_ids" in inputs:
        raise Unbatchable("it treats a picture's tokens differently from text")
    table = language_model.get_input_embeddings()
    decoder = next(module for module in language_model.modules() if table in module.children())
    try:
        with decoder.register_forward_pre_hook(capture, with_kwargs=True):
            model.generate(**inputs, max_new_tokens=1, do_sample=False, num_beams=1)
    except _Captured as captured:
        given = captured.args[0]
    else:
        given = {}
    embeddings, mask, length = given.get("inputs_embeds"), given.get("attention_mask"), inputs["input_ids"].shape[1]
    extra = [
        name for name, value in given.items() if isinstance(value, Tensor | list) and name not in _UNDERSTOOD | _CACHES
    ]
    plain_mask = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    if embeddings is None or embeddings.shape[:2] != (1, length) or extra or not plain_mask:
        raise Unbatchable("pictures reach its language model by other ways than the embeddings")
    positions = given.get("position_ids")
    if positions is None:
        return embeddings[0], torch.arange(length)[None]
    return embeddings[0], positions.reshape(-1, length)[-3:].cpu()

"""Models whose rotary embedding or attention depends on the length of the sequence, as with LongRoPE."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.runtime.recording import language_model_of

_SCORED_AT_ONCE = 64  # tokens


def length_limit(config: Any) -> int | None:
    """The length beyond which the rotary embedding or the attention's temperature depends on the longest row."""
    config = config.get_text_config()
    limits = [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    limits += [config.seq_length] if getattr(config, "use_dynamic_ntk", False) else []
    stated = vars(config).get("rope_parameters") or vars(config).get("rope_scaling") or {}
    for rope in (
        each for each in (stated, *stated.values()) if isinstance(each, dict)
    ):  # maybe one for each layer type
        if "long_factor" in rope:
            name = "original_max_position_embeddings"
            trained = filter(None, (rope.get(name), getattr(config, name, None)))
            limits.append(min(trained, default=config.max_position_embeddings))
        elif "dynamic" in str(rope.get("rope_type", rope.get("type"))):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)


@contextmanager
def restoring_rope(model: nn.Module) -> Iterator[None]:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which would change the next answer."""
    rotary = [module for module in model.modules() if hasattr(module, "max_seq_len_cached")]
    saved = [(state, dict(state)) for module in rotary for state in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)


def prompt_logits(model: Any, tokens: list[int]) -> Iterator[Tensor]:
    """The logits of one forward pass over a whole prompt, a few tokens' at a time, since all wouldn't fit.

    The input of the language head is kept. Each slice of it then replaces that of a pass over one token, so that what
    the model does after its head, such as capping the logits, is done too.
    """
    model, ids, kept = language_model_of(model), torch.tensor([tokens], device="cpu"), list[Tensor]()
    head = model.get_output_embeddings()

    def forward(ids: Tensor, hook: Any) -> Tensor:
        ids = ids.to(model.device)
        with nullcontext() if head is None else head.register_forward_pre_hook(hook):
            return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True).logits[
                0
            ]

    def keep(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        kept.append(args[0])
        return args[0][:, -1:]

    logits = forward(ids, keep)
    if not kept:  # its code uses the head's weight without calling it
        yield from logits[-len(tokens) :].split(_SCORED_AT_ONCE)
        return
    for part in kept[0][:, -len(tokens) :].split(_SCORED_AT_ONCE, dim=1):
        yield forward(ids[:, :1], lambda module, args, part=part: part)

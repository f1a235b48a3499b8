"""Checks that `generate()`'s KV cache works across the stages, before any answer depends on it."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from spanwise.engine.batching.model_runner import TRIAL_TOKENS, language_model_of, logits_agree
from spanwise.engine.failures import failure_of
from spanwise.engine.serial import PLAIN_DECODING, forcing
from spanwise.planning.pipeline import uncuttable

_STEPS = 3


def check_cache_across_stages(model: Any, name: str, served_context: int) -> None:
    """Decode a few tokens with the cache, and compare the last logits with those of one prefill of them all."""
    inner = language_model_of(model)
    tokens = torch.tensor([TRIAL_TOKENS[: max(served_context, _STEPS + 1)]])
    try:
        cached = _logits(inner, tokens, _STEPS)
        uncached = _logits(inner, tokens, 1)
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        found = failure_of(error, debug=False).findings[0]
        if found.cause not in ("split-block", "unexpected"):
            raise
        raise uncuttable(name, found.message) from error
    if not logits_agree(inner, cached, uncached):
        raise uncuttable(name, "with its cache spread over them, its logits change")


def _logits(model: Any, tokens: Tensor, steps: int) -> Tensor:
    """The logits before the last token, with the last `steps` tokens decoded and the others given as the prompt."""
    seen: list[Tensor] = []

    def force_next(input_ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return forcing(int(tokens[0, len(seen) - 1 - steps]), scores)

    prompt = tokens[:, :-steps]
    model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        logits_processor=LogitsProcessorList([force_next]),
        eos_token_id=None,
        **PLAIN_DECODING,
    )
    return seen[-1]

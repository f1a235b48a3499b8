"""Checks that decoding with the KV cache gives the logits of reading the same tokens afresh."""

from dataclasses import replace
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.failures import own_code_failure
from spanwise.findings import Finding, SpanwiseError
from spanwise.patches import quiet_libraries
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.recording import language_model_of, record, rounding_noise, trial_tokens
from spanwise.verify import ATTEMPTS, logits_error, tolerance_for

STEPS, _LENGTH = 3, 23


def cache_agrees(model: Any, example: dict[str, Any], context: int, uncached_steps: int = 1) -> bool:
    """Decode a few tokens, and compare with one prefill of them all. `example` has the inputs of a text prompt.

    With `uncached_steps`, the prefill is the last of that many steps of `generate()` without a cache.
    """

    def agrees(variant: int) -> bool:
        tokens = trial_tokens(min(max(context, STEPS), _LENGTH), variant)
        settings = {"use_cache": False} if uncached_steps > 1 else {}
        afresh = record(model, example, tokens, uncached_steps, **settings).logits[-1]
        difference = logits_error(record(model, example, tokens, STEPS).logits[-1], afresh)
        return _is_rounding(difference, model, example, tokens)

    return any(map(agrees, range(ATTEMPTS)))


@torch.no_grad()
def check_own_code(model: Any, checkpoint: Checkpoint, context: int) -> Finding | None:
    """An error if a model's own code misreads its cache, as when it has a habit that `compat` doesn't know.

    An exception is only a warning, because a model may refuse inputs that aren't in the form of its prompts.
    """
    inner = language_model_of(model)
    if not hasattr(inner, "generate") or inner.config.is_encoder_decoder:
        return None
    try:
        with quiet_libraries.held():
            if cache_agrees(model, {}, context) or not is_causal(model):
                return None
    except Exception as error:  # its code can fail in any way
        raised = error.__cause__ if isinstance(error, SpanwiseError) else error
        found = raised and own_code_failure(raised, checkpoint.config.transformers_version)
        if checkpoint.takes_images or not found or not generation_error(model, checkpoint):
            return None
        return replace(found, message=f"in a short trial of generate(), {found.message}", severity="warning")
    message = (
        f"the own code of {checkpoint.name} gives other logits with its KV cache than without, "
        "so what it generates would be wrong."
    )
    fix = "load it with spanwise.load(..., use_cache=False), which generates without a cache"
    return Finding("remote-code", message, fix)


def turn_cache_off(model: Any) -> None:
    """`use_cache=False` reaches only the config, which `generate()` doesn't go by."""
    for owner in (model, language_model_of(model)):
        if settings := getattr(owner, "generation_config", None):
            settings.use_cache = False


def generation_error(model: Any, checkpoint: Checkpoint) -> Exception | None:
    """What `generate()` raises for a short prompt from the model's own tokenizer, if anything."""
    try:
        with quiet_libraries.held():
            ids = checkpoint.processor("Hello", return_tensors="pt")["input_ids"]
            mask = torch.ones_like(ids)
            model.generate(input_ids=ids, attention_mask=mask, **plain_decoding(model), max_new_tokens=2)
    except Exception as error:  # its code can fail in any way
        return error
    return None


@torch.no_grad()
def is_causal(model: Any) -> bool:
    """Whether a prompt's tokens don't see later ones. If they do, a fresh reading is bound to differ."""

    def holds(variant: int) -> bool:
        tokens = trial_tokens(STEPS + 1, variant)
        whole, start = (
            language_model_of(model)(input_ids=torch.tensor([each]), return_dict=True).logits[0]
            for each in (tokens, tokens[:-1])
        )
        return len(whole) == 1 or _is_rounding(logits_error(whole[:-1], start), model, {}, tokens)

    return any(map(holds, range(ATTEMPTS)))


def _is_rounding(difference: float, model: Any, example: dict[str, Any], tokens: list[int]) -> bool:
    """The noise is measured only for a difference that the dtype alone doesn't explain."""
    inner = language_model_of(model)
    return difference <= tolerance_for(inner, 0) or difference <= tolerance_for(
        inner, rounding_noise(model, example, tokens)
    )

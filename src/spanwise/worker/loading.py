"""What the engine reports of a model that it loads, and its refusal of one that doesn't write from left to right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.failures import own_code_failure
from spanwise.compat.own_code import is_own_code
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Progress
from spanwise.findings import SpanwiseError, refusal, summary
from spanwise.patches import loading_progress
from spanwise.planning.plan import Plan
from spanwise.runtime.cache_check import STEPS, cache_agrees, generation_error, is_causal
from spanwise.runtime.loader import Loader
from spanwise.runtime.recording import language_model_of, record, trial_tokens
from spanwise.verify import is_fatal


def placement_of(plan: Plan, config: EngineConfig) -> str:
    computing = (place for place in plan.device_map.values() if place != "cpu" or plan.cpu_weights or not plan.gpus)
    places, rank = ", ".join(map(str, dict.fromkeys(computing))), config.rank
    if plan.ranks:
        places = ", ".join(dict.fromkeys(str(share.device) for share in plan.ranks))
    where = "on the CPU" if places == "cpu" else f"on GPU {places}"
    if plan.ranks:
        return f"{plan.dtype} {where}, in {len(plan.ranks)} tensor-parallel ranks"
    return f"{plan.dtype} in {rank.count} stages" if rank else f"{plan.dtype} {where}"


@contextmanager
def reporting_progress(loader: Loader, notify: Callable[[Progress], None]) -> Iterator[None]:
    """Around the reading of the weights."""
    notify(Progress("loading"))
    with loading_progress.applied(lambda loaded: notify(Progress("loading", loaded)), bool(loader.needs.recipe)):
        yield
    notify(Progress("checking", 1))


def check_description(checkpoint: Checkpoint) -> None:
    """Before loading. For transformers' own models, the class and the config say it."""
    config, text = checkpoint.config, checkpoint.text_config
    if is_own_code(checkpoint.model_class):
        return
    if not issubclass(checkpoint.model_class, transformers.GenerationMixin):
        raise _refusal(checkpoint, "it has a way of its own to generate")
    if config.is_encoder_decoder or checkpoint.takes_images:  # which may read its prompt in both directions
        return
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and vars(config).get("is_decoder") is False
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if (
        (is_encoder and not getattr(config, "causal", False))
        or is_bidirectional
        or not getattr(text, "is_causal", True)
    ):
        raise _refusal(checkpoint, "its config says that every token attends to later ones")


@torch.no_grad()
def check_behaviour(model: Any, checkpoint: Checkpoint, example: dict[str, Any]) -> None:
    """After loading, for own code that the batching trial hasn't shown to be causal.

    A vision model may take no prompt without a picture, so a failure on text doesn't count against it.
    """
    if not is_own_code(type(model)):
        return
    is_bidirectional = not language_model_of(model).config.is_encoder_decoder and _outcome(is_causal, model) is False
    if is_bidirectional and not _outcome(_is_prefix_lm, model, example):
        raise _refusal(checkpoint, "each new token changes how it reads the earlier ones, as in a diffusion model")
    if not checkpoint.takes_images and (error := generation_error(model, checkpoint)):
        if isinstance(error, SpanwiseError) or is_fatal(error):
            raise error
        found = own_code_failure(error, checkpoint.config.transformers_version)
        raise SpanwiseError(found) if found else _refusal(checkpoint, f"its generate() fails ({summary(error)})")


def _is_prefix_lm(model: Any, example: dict[str, Any]) -> bool:
    """One that reads only its prompt in both directions. It has a KV cache, and writes the same without it."""
    tokens = trial_tokens(2 * STEPS)
    has_cache = record(model, example, tokens, 2).cache is not None
    reads_afresh = record(model, example, tokens, 2, use_cache=False).last_call["input_ids"].shape[1] == len(tokens)
    return has_cache and reads_afresh and cache_agrees(model, example, len(tokens), uncached_steps=STEPS)


def _outcome(trial: Callable[..., bool], *args: Any) -> bool | None:
    """None if the model's code refuses the trial's tokens."""
    try:
        return trial(*args)
    except Exception as error:
        if isinstance(error, torch.cuda.OutOfMemoryError) or is_fatal(error):
            raise
        return None


def _refusal(checkpoint: Checkpoint, why: str) -> SpanwiseError:
    message = f"the engine writes from left to right, and {checkpoint.name} isn't made for that: {why}."
    return refusal("model-unsupported", message, "load it with spanwise.load, and generate as its model card shows")

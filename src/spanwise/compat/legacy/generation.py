"""Drives `generate()` as transformers 4 did: the model's own methods prepare each step, and its cache may be tuples."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from spanwise.compat.legacy.classes import accepted, around, extends_a_native_model
from spanwise.utils.versions import TRANSFORMERS_5, at_least

_NEWER_ARGUMENTS = ("next_sequence_length", "is_first_iteration")
_STEP = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
_CACHE = "past_key_values" if "past_key_values" in _STEP else "cache"  # its name in the installed release


def adapt_generation(cls: Any) -> None:
    prepare = vars(cls).get("prepare_inputs_for_generation")
    if prepare is None or not at_least("transformers", "4.50"):
        return
    if not issubclass(cls, GenerationMixin):
        cls.__bases__ += (GenerationMixin,)
    cls._extract_past_from_model_output = _extract_past
    modern = {*_NEWER_ARGUMENTS, "cache"} & inspect.signature(prepare).parameters.keys()
    if modern or extends_a_native_model(cls):
        return
    if not getattr(cls, "_supports_cache_class", False):
        cls._supports_default_dynamic_cache = classmethod(lambda cls: False)
    if TRANSFORMERS_5:
        cls._prepare_position_ids_for_generation = lambda *_: None  # the model's own hook works them out
        around(cls, "_prepare_cache_for_generation")(_restore_mask)
        around(cls, "prepare_inputs_for_generation")(_prepare_step)
        if cls._update_model_kwargs_for_generation is not GenerationMixin._update_model_kwargs_for_generation:
            around(cls, "_update_model_kwargs_for_generation")(_finish_step)


def _extract_past(self: Any, outputs: Any, **older: Any) -> Any:
    """`_extract_past_from_model_output`. Up to 4.41 it took `standardize_cache_format`, and returned only the cache."""
    cache = outputs.get(_CACHE)
    return cache if older else ("past_key_values", cache)


def _restore_mask(prepare: Callable[..., Any], model: Any, settings: Any, step: dict[str, Any], *args: Any) -> Any:
    """Put back an attention mask of all ones, which `generate()` drops but older code counts positions by."""
    if step.get("attention_mask") is None and (length := getattr(settings, "_mask_length", None)):
        _, batch, _ = args
        rows = batch * max(settings.num_beams, settings.num_return_sequences)
        step["attention_mask"] = torch.ones(rows, length, dtype=torch.long, device=model.device)
    return prepare(settings, step, *args)


def _prepare_step(prepare: Callable[..., Any], model: Any, input_ids: torch.Tensor, *args: Any, **step: Any) -> Any:
    step = _renamed(step, _CACHE, "past_key_values")
    if "is_first_iteration" in step or "next_sequence_length" in step:  # the call is generate()'s
        new, mask = step.get("next_sequence_length"), step.get("attention_mask")
        length = (input_ids if mask is None else mask).shape[-1]
        step = {name: value for name, value in step.items() if name not in _NEWER_ARGUMENTS}
        if "cache_position" in inspect.signature(prepare).parameters:
            step["cache_position"] = torch.arange(length - (new or length), length, device=input_ids.device)
    return prepare(input_ids, *args, **accepted(prepare, step))


def _finish_step(update: Callable[..., Any], model: Any, outputs: Any, model_kwargs: Any, **options: Any) -> Any:
    step = update(outputs, _renamed(model_kwargs, _CACHE, "past_key_values"), **accepted(update, options))
    return _renamed(step, "past_key_values", _CACHE)


def _renamed(step: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    others = {name: value for name, value in step.items() if name not in (old, new)}
    given = [step[name] for name in (new, old) if name in step]
    return others | {new: given[0]} if given else others

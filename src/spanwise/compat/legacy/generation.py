"""Drives `generate()` as transformers 4 did: the model's own methods prepare each step, and its cache may be tuples."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from transformers import Cache, DynamicCache, GenerationMixin

from spanwise.compat.legacy.classes import accepted, around, extends_a_native_model, parameters_of
from spanwise.compat.own_code import is_own_code
from spanwise.utils.override import Override
from spanwise.utils.versions import TRANSFORMERS_5

OWN_CACHES: dict[str, Any] = {}  # the cache classes that code has registered, by `cache_implementation`
_NEWER_ARGUMENTS = ("next_sequence_length", "is_first_iteration")
_PAST = "past_key_values"
_CACHE = "cache" if "cache" in parameters_of(GenerationMixin.prepare_inputs_for_generation) else _PAST  # its name now


class _NamedCache(NamedTuple):
    """What `_extract_past_from_model_output` has returned since 4.42. Older code takes it for the cache itself."""

    name: str
    cache: Any


class _GivenTuples(tuple[Any, ...]):
    """A caller's cache, with the little that `generate()` asks of one. The model's own hook measures it."""

    is_compileable = False

    def get_seq_length(self) -> int:
        return 0


def adapt_generation(cls: Any) -> None:
    if "forward" in vars(cls) and _CACHE not in parameters_of(cls.forward) and _PAST in parameters_of(cls.forward):
        around(cls, "forward")(lambda forward, model, *args, **step: forward(*args, **_renamed(step, _CACHE, _PAST)))
    prepare = vars(cls).get("prepare_inputs_for_generation")
    if (prepare or "generate" in vars(cls)) and not issubclass(cls, GenerationMixin):
        cls.__bases__ += (GenerationMixin,)
    if prepare is None or {*_NEWER_ARGUMENTS, "cache"} & parameters_of(prepare).keys():
        return
    if "_extract_past_from_model_output" not in vars(cls):
        cls._extract_past_from_model_output = _named_cache
    if extends_a_native_model(cls):
        return
    if not getattr(cls, "_supports_cache_class", False):
        cls._supports_default_dynamic_cache = classmethod(lambda cls: False)
    around(cls, "prepare_inputs_for_generation")(_prepare_step)
    around(cls, "_update_model_kwargs_for_generation")(_finish_step)
    if TRANSFORMERS_5:
        cls._prepare_position_ids_for_generation = lambda *_: None  # the model's own hook works them out
        around(cls, "_validate_model_kwargs")(lambda check, model, step: check(_renamed(step, _CACHE, _PAST)))
        around(cls, "_prepare_cache_for_generation")(_start)
        if hasattr(cls, "_reorder_cache"):
            cls._reorder_cache = _for_tuples_only(inspect.getattr_static(cls, "_reorder_cache"))


def _start(make_cache: Callable[..., Any], model: Any, settings: Any, step: dict[str, Any], *args: Any) -> None:
    """Older code counts positions by the mask, which `generate()` drops if it is all ones, and keeps windows itself."""
    _, batch, length, *_ = args
    rows = batch * max(settings.num_beams, settings.num_return_sequences)
    if step.get("attention_mask") is None and (masked := getattr(settings, "_mask_length", None)):
        step["attention_mask"] = torch.ones(rows, masked, dtype=torch.long, device=model.device)
    if step.get("position_ids") is None:
        step.pop("position_ids", None)
    given = step.get(_CACHE)
    if isinstance(given, tuple):  # the caller's, which transformers would refuse
        takes_class = getattr(model, "_supports_cache_class", False)
        step[_CACHE] = cast(Any, DynamicCache).from_legacy_cache(given) if takes_class else _GivenTuples(given)
        return
    if given is None and (own := OWN_CACHES.get(settings.cache_implementation)):
        size = {"max_batch_size": rows, "max_cache_len": length}
        step[_CACHE] = own(config=model.config, device=model.device, dtype=model.dtype, **size)
        return
    make_cache(settings, step, *args)
    if given is None and type(step.get(_CACHE)) is DynamicCache and not settings.cache_implementation:
        step[_CACHE] = DynamicCache()


def _prepare_step(prepare: Callable[..., Any], model: Any, input_ids: torch.Tensor, *args: Any, **step: Any) -> Any:
    step = _renamed(step, _CACHE, _PAST)
    if "is_first_iteration" in step or "next_sequence_length" in step:  # the call is generate()'s
        new, mask = step.get("next_sequence_length"), step.get("attention_mask")
        length = (input_ids if mask is None else mask).shape[-1]
        step = {name: value for name, value in step.items() if name not in _NEWER_ARGUMENTS}
        if "cache_position" in parameters_of(prepare):
            step["cache_position"] = torch.arange(length - (new or length), length, device=input_ids.device)
    cache: Any = step.get(_PAST)
    is_dynamic = isinstance(cache, DynamicCache) and not is_own_code(type(cache))
    if is_dynamic and not cache.get_seq_length() and "cache_position" not in parameters_of(prepare):
        inputs = prepare(input_ids, *args, **accepted(prepare, step | {_PAST: None}))  # how it knows the first step
        return inputs if inputs.get(_PAST) is not None else inputs | {_PAST: cache}
    with Override(cache, "get_max_length", lambda: None) if is_dynamic else nullcontext():  # no limit is -1 now
        return prepare(input_ids, *args, **accepted(prepare, step))


def _finish_step(update: Callable[..., Any], model: Any, outputs: Any, model_kwargs: Any, **options: Any) -> Any:
    step = _renamed(model_kwargs, _CACHE, _PAST)
    counts = TRANSFORMERS_5 and "cache_position" not in step and is_own_code(update)
    if counts:  # its code advances this, but `_prepare_step` works it out afresh
        step["cache_position"] = torch.zeros(1, dtype=torch.long)
    step = _renamed(update(outputs, step, **accepted(update, options)), _PAST, _CACHE)
    if counts:
        step.pop("cache_position", None)
    if isinstance(step.get(_CACHE), _NamedCache) or _PAST in outputs.keys():  # noqa: SIM118 (`in` translates names)
        step[_CACHE] = _cache_in(outputs)
    return step


def _for_tuples_only(reorder: Any) -> Callable[..., Any]:
    """Beam search used to call the model's `_reorder_cache` for tuples, and let a `Cache` reorder itself."""

    def reorder_cache(model: Any, cache: Any, beams: torch.Tensor) -> Any:
        if not isinstance(cache, Cache):
            return reorder.__get__(model, type(model))(cache, beams)
        cache.reorder_cache(beams)
        return cache

    return reorder_cache


def _named_cache(model: Any, outputs: Any, **_: Any) -> _NamedCache:
    others = [_NamedCache(name, cache) for name, cache in outputs.items() if name in ("mems", "cache_params")]
    return others[0] if others else _NamedCache(_PAST, _cache_in(outputs))


def _cache_in(outputs: Any) -> Any:
    return outputs.get(_CACHE, outputs.get(_PAST))


def _renamed(step: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    others = {name: value for name, value in step.items() if name not in (old, new)}
    given = [step[name] for name in (new, old) if name in step]
    return others | {new: given[0]} if given else others

"""The flags of the load options and the sampling settings, derived from their declarations in `spanwise.config`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_origin

from spanwise.cli.command import Flags, flag
from spanwise.config import LOAD_OPTIONS, MODEL, SAMPLING_OPTIONS, GpuChoice, LoadOptions, SamplingParams
from spanwise.findings import refusal
from spanwise.utils.options import Option
from spanwise.utils.placement_text import parse_gpus, parse_limits, read_device_map

_FASTCHAT_SPELLINGS = {"max_memory": ["--max-gpu-memory"]}


def load_flags(**defaults: Any) -> Callable[..., LoadOptions]:
    """The function that makes `LoadOptions` from flags, for a command that has these defaults of its own."""

    def build(
        *,
        revision: Annotated[str | None, flag(MODEL, "A branch, tag or commit on the Hub.", metavar="NAME")] = None,
        num_gpus: Annotated[int | None, flag("From FastChat", "Use the first N GPUs.", metavar="N")] = None,
        load_8bit: Annotated[bool, flag("From FastChat", "The same as --quantize 8bit.", "--load-8bit")] = False,
        **given: Any,
    ) -> LoadOptions:
        given["gpus"] = _gpus(given["gpus"], num_gpus)
        given["max_memory"] = given["max_memory"] and parse_limits(given["max_memory"])
        given["device_map"] = read_device_map(given["device_map"]) if given["device_map"] else None
        given["quantize"] = given["quantize"] or ("8bit" if load_8bit else None)
        return LoadOptions.of(**given, **{"revision": revision} if revision else {})

    return _with_flags(build, LOAD_OPTIONS.values(), defaults)


def _sampling(**given: Any) -> SamplingParams:
    given["stop"] = tuple(given["stop"] or ())
    return SamplingParams(**given)


def _with_flags(build: Callable[..., Any], options: Iterable[Option], defaults: dict[str, Any]) -> Callable[..., Any]:
    """Replace the `**given` in a function's signature with a flag for each option."""
    *own, _ = inspect.signature(build).parameters.values()
    derived = [_parameter(each, defaults.get(each.name, each.default)) for each in options if each.group]
    vars(build)["__signature__"] = inspect.Signature([*derived, *own])
    return build


def _parameter(option: Option, default: Any) -> inspect.Parameter:
    assert option.group
    repeats = get_origin(option.annotation) is tuple
    kind: Any = list[str] if repeats else option.scalar_type
    default = None if repeats else default
    shown = option.when_unset if default is None else default
    text = f"{option.help} Default: {shown}." if shown else option.help
    metavar = option.metavar or "|".join(option.choices) or {bool: None, int: "N", float: "X"}.get(kind, "TEXT")
    spelling = f"{option.flag}/--no-{option.flag[2:]}" if default is True else option.flag
    spellings = spelling, *_FASTCHAT_SPELLINGS.get(option.name, ())
    annotation = Annotated[kind | None, flag(option.group, text, *spellings, metavar=metavar)]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _gpus(listed: str | None, count: int | None) -> GpuChoice:
    if count is not None and count < 1:
        raise refusal("usage", f"--num-gpus must be at least 1, not {count}.")
    if listed is None:
        return None if count is None else list(range(count))
    if (indices := parse_gpus(listed)) == "all":
        return "all"
    if count is not None and count > len(indices):
        raise refusal("usage", f"--num-gpus is {count}, but --gpus lists only {listed}.")
    return indices[:count]


LoadFlags = Annotated[LoadOptions, Flags(load_flags())]
SamplingFlags = Annotated[SamplingParams, Flags(_with_flags(_sampling, SAMPLING_OPTIONS.values(), {}))]

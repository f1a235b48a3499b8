"""Gives a program's own `from_pretrained`, `dispatch_model` and `.cuda()` calls Spanwise's plan, kernels and guards."""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PretrainedConfig

from spanwise.autopatch.accelerate_hooks import describe_placement, hand_over, has_accelerate_hooks
from spanwise.autopatch.checks import check_files, load_checked, source_of
from spanwise.autopatch.training import TrainingNotice
from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.dtypes import has_precision_switches
from spanwise.config import LoadOptions
from spanwise.findings import Finding, SpanwiseError, raise_errors
from spanwise.hardware.attention import requested_attention
from spanwise.patches import (
    before_reading_weights,
    before_training,
    intercept_loading,
    no_peer_access,
    own_code_support,
    repair_script_ops,
    safe_copies,
    script_ops,
)
from spanwise.planning.blocks import find_blocks, named_tensors
from spanwise.planning.user_map import parse_map, repair_map
from spanwise.quantization.formats.modelopt import SETTINGS_FILE
from spanwise.quantization.selection import has_reader
from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.hooks import MethodHook
from spanwise.runtime.loader import Loader, loading, one_load_at_a_time
from spanwise.runtime.placement import apply_map, place_where_it_is
from spanwise.utils.scoped import scoped_value
from spanwise.utils.versions import TRANSFORMERS_5

_log = logging.getLogger("spanwise")
_SHORT_CONTEXT = 256
# True during a plain load. A constructor may load a part of its model from other files, which are checked too.
_loading_plainly = ContextVar("loading_plainly", default=False)


@contextmanager
def protected(overrides: Mapping[str, Any]) -> Iterator[None]:
    """`overrides` are options of `load`, which win over the program's own."""
    runtime_config = RuntimeConfig(LoadOptions.of(**overrides).require_no_engine().attention)
    notice = TrainingNotice()
    intercepted = intercept_loading.applied(
        from_pretrained=partial(_from_pretrained, overrides, runtime_config, notice),
        move=partial(_move, runtime_config),
        dispatch_model=partial(_dispatch, runtime_config),
        offload=_leave_to_accelerate,
    )
    with (
        safe_copies.held(),
        repair_script_ops.held(),
        no_peer_access.held(),
        own_code_support.held(),
        before_training.applied(notice.give_once),
        before_reading_weights.applied(check_files),
        intercepted,
    ):
        yield


def _from_pretrained(
    overrides: Mapping[str, Any],
    runtime_config: RuntimeConfig,
    notice: TrainingNotice,
    stock: Callable[..., Any],
    cls: Any,
    /,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = pretrained_model_name_or_path
    if name is None or (loading.get() and not _loading_plainly.get()):
        return stock(cls, name, *args, **kwargs)
    if _is_for_pipeline():
        kwargs.setdefault("_from_pipeline", "pipeline")  # an auto class has dropped it
    cannot_plan = loading.get() or args or {"tp_plan", "distributed_config"} & kwargs.keys()
    with (
        one_load_at_a_time,
        scoped_value(loading, True),
        scoped_value(requested_attention, runtime_config.attention),
        script_ops.suspended(),
    ):
        if cannot_plan or not (_wants_gpus(kwargs) or "adapter" in overrides or _is_packed_checkpoint(name, kwargs)):
            load = partial(stock, cls, name, *args, **(kwargs if cannot_plan else _without_hub_kernels(kwargs)))
            with scoped_value(_loading_plainly, True):
                loaded, findings = load_checked(load, cls, name, kwargs | dict(overrides))
            _warn(findings)
            return loaded
        loaded = _load_by_plan(cls, name, kwargs | dict(overrides))
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    inner = next(module for module in model.modules() if "hf_device_map" in vars(module))  # PEFT may have wrapped it
    describe_placement(inner, inner.hf_device_map)
    script_ops.note_model(model)
    notice.note_model(model)
    return loaded


def _is_for_pipeline() -> bool:
    """Whether `pipeline()` is the caller. It trains nothing, so it can't mean a head to be new."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return "transformers.pipelines.base" in modules


def _move(runtime_config: RuntimeConfig, stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model that the program moves to one GPU gets the hooks and guards there, unless accelerate manages it."""
    moved = stock(model, *args, **kwargs)
    devices = {tensor.device for tensor in model.parameters()}
    placed = isinstance(vars(model).get("forward"), MethodHook) or has_accelerate_hooks(model)
    if not (loading.get() or placed) and len(devices) == 1 and devices.pop().type == "cuda":
        place_where_it_is(model, runtime_config)
        script_ops.note_model(model)
    return moved


def _wants_gpus(kwargs: dict[str, Any]) -> bool:
    """Whether a call of `from_pretrained` would use a GPU: it has a device map, or it quantizes."""
    quantizes = any(kwargs.get(name) for name in ("load_in_8bit", "load_in_4bit", "quantization_config"))
    return quantizes or (kwargs.get("device_map") is not None and str(kwargs["device_map"]) != "meta")


def _is_packed_checkpoint(name: Any, kwargs: dict[str, Any]) -> bool:
    """transformers would need another library for it, or expand it, before the program could move it anywhere."""
    if kwargs.get("device_map") is not None:
        return False
    if kwargs.get("gguf_file"):
        return True
    options = LoadOptions(from_pretrained=kwargs)
    with suppress(SpanwiseError):  # `from_pretrained` will say what is wrong
        if SETTINGS_FILE in source_of(name, options).filenames:
            return True
    if isinstance(config := kwargs.get("config"), PretrainedConfig):
        return has_reader(vars(config))
    try:
        return has_reader(PretrainedConfig.get_config_dict(config or name, **options.hub)[0])
    except OSError:
        return False


def _without_hub_kernels(kwargs: dict[str, Any]) -> dict[str, Any]:
    current = {name: value for name, value in kwargs.items() if name not in ("load_in_8bit", "load_in_4bit")}
    return {"use_kernels": False} | current if TRANSFORMERS_5 else kwargs


def _load_by_plan(cls: Any, name: Any, kwargs: dict[str, Any]) -> Any:
    has_dtype = {"dtype", "torch_dtype", "load_in_8bit", "load_in_4bit"} & kwargs.keys()
    if not (TRANSFORMERS_5 or has_dtype or has_precision_switches(kwargs.get("config"))):
        kwargs["dtype"] = "float32"  # what the program gets from transformers 4
    if kwargs.get("dtype", "auto") != "auto":
        kwargs.pop("torch_dtype", None)
    if "use_cache" in kwargs and isinstance(kwargs.get("config"), PretrainedConfig):  # it is too late for overrides
        kwargs["config"].use_cache = kwargs.pop("use_cache")
    requested = LoadOptions.of(**kwargs)
    for options in _fallbacks(requested):
        loader = Loader.prepare(name, options, cls)
        if loader.plan.fits:
            break
    plan, findings = loader.plan, list(loader.plan.findings)
    if options.device_map == "cpu" != requested.device_map:
        findings.append(
            Finding("offload", "not even the embeddings fit on a GPU, so all runs on the CPU.", "", "warning")
        )
    elif options.requested_context != requested.requested_context:
        message = f"the GPUs have room for only a short context: {plan.context} tokens were planned for."
        findings.append(Finding("context-overflow", message, "a longer prompt may run out of memory", "warning"))
    weights_fit = all(allocation.weights <= allocation.available + allocation.reserve for allocation in plan.gpus)
    # Neither can go unnoticed: PyTorch raises when memory runs out, and the embedding's guard at an id beyond its rows.
    passable = {"token-range", "out-of-memory"} if weights_fit and requested.device_map is not None else {"token-range"}
    of_tokenizer = _tokenizer_findings(loader.checkpoint)
    raise_errors(finding for finding in findings if finding.cause not in passable and finding not in of_tokenizer)
    _warn(findings)
    return loader.load()


def _tokenizer_findings(checkpoint: Checkpoint) -> list[Finding]:
    """What keeps the checkpoint's tokenizer from loading. The script loads its own, maybe from elsewhere."""
    try:
        _ = checkpoint.family
    except SpanwiseError as error:
        return error.findings
    return []


def _fallbacks(options: LoadOptions) -> Iterator[LoadOptions]:
    """The options to try in turn, so that a script that left no room for a context, or used the CPU, still runs."""
    short = options.requested_context or _SHORT_CONTEXT
    yield options
    yield replace(options, requested_context=short)
    if options.device_map is None:
        yield replace(options, offload=True)
        yield replace(options, offload=True, requested_context=short)
        yield replace(options, device_map="cpu")


def _dispatch(
    runtime_config: RuntimeConfig, stock: Callable[..., Any], model: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    """Apply a hand-written device map, unless the call needs what only accelerate does."""
    if loading.get():
        return stock(model, device_map, *args, **kwargs)
    options = inspect.signature(stock).bind(model, device_map, *args, **kwargs).arguments
    if _needs_accelerate(model, options):
        return _leave_to_accelerate(stock, model, device_map, *args, **kwargs)
    try:
        given, notes = parse_map(device_map)
    except SpanwiseError:  # a kind of device that Spanwise doesn't know
        return _leave_to_accelerate(stock, model, device_map, *args, **kwargs)
    repaired, repairs = repair_map(given, model, find_blocks(model))
    _warn(notes + repairs)
    apply_map(model, repaired, runtime_config)
    model.hf_device_map = repaired
    describe_placement(model, repaired)
    script_ops.note_model(model)
    return model


def _needs_accelerate(model: Any, options: Mapping[str, Any]) -> bool:
    """Only accelerate can find weights that are on disk. And a caller that forces its hooks relies on what they do."""
    on_disk = any(tensor.is_meta for _, tensor in named_tensors(model))
    return on_disk or options.get("force_hooks", False) or not torch.cuda.is_available()


def _leave_to_accelerate(stock: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Its hooks move tensors with `Tensor.to`, so they too take the route through the host."""
    hand_over(model)
    with scoped_value(loading, True):  # its `model.to` isn't the program's
        return stock(model, *args, **kwargs)


def _warn(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.severity != "note":
            _log.warning("spanwise: %s", replace(finding, severity="warning"))

"""Gives a program's own `from_pretrained`, `dispatch_model` and `.cuda()` calls Spanwise's plan, kernels and guards."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import accelerate
import torch
from transformers import PreTrainedModel

from spanwise.compat.environment import own_code_support
from spanwise.findings import Finding, SpanwiseError, raise_errors
from spanwise.machine.attention import asked_kernel
from spanwise.options import Options
from spanwise.patching import patched, setting
from spanwise.planning.blocks import find_blocks, named_tensors
from spanwise.planning.user_map import mend_map, parse_map
from spanwise.runtime.calls import Conduct, Wrapper
from spanwise.runtime.loading import Loader, loading
from spanwise.runtime.placement import apply_map, settle_on_its_device
from spanwise.runtime.routes import safe_copies
from spanwise.versions import TRANSFORMERS_5

_log = logging.getLogger("spanwise")
_SHORT_CONTEXT = 256
# The script may know better about anything else: it has its own tokenizer, or means to train a new head.
_FATAL = frozenset({"out-of-memory", "gpu-missing", "arch-unsupported", "quantization"})


@contextmanager
def protected(overrides: Mapping[str, Any]) -> Iterator[None]:
    """`overrides` are options of `load`, which win over the program's own."""
    conduct = Conduct(Options.of(**overrides).attention)
    from_pretrained = vars(PreTrainedModel)["from_pretrained"].__func__

    @functools.wraps(from_pretrained)
    def load(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if loading.get() or args or name is None or {"tp_plan", "distributed_config"} & kwargs.keys():
            return from_pretrained(cls, name, *args, **kwargs)
        with setting(loading, True), setting(asked_kernel, conduct.attention):
            if _wants_gpus(kwargs):
                return _load_by_plan(cls, name, kwargs | dict(overrides))
            return from_pretrained(cls, name, **_without_hub_kernels(kwargs))

    def guarding(move: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(move)
        def move_and_guard(model: Any, *args: Any, **kwargs: Any) -> Any:
            moved = move(model, *args, **kwargs)
            on_gpu = {tensor.device for tensor in model.parameters()}
            placed = isinstance(vars(model).get("forward"), Wrapper)
            if not (loading.get() or placed) and len(on_gpu) == 1 and on_gpu.pop().type == "cuda":
                settle_on_its_device(model, conduct)
            return moved

        return move_and_guard

    dispatch = functools.partial(_dispatch, accelerate.big_modeling.dispatch_model, conduct)
    with ExitStack() as stack:
        stack.enter_context(safe_copies.held())
        stack.enter_context(own_code_support.held())
        moves = {name: guarding(getattr(PreTrainedModel, name)) for name in ("to", "cuda")}
        stack.enter_context(patched(PreTrainedModel, from_pretrained=classmethod(load), **moves))
        for module in (accelerate, accelerate.big_modeling):
            stack.enter_context(patched(module, dispatch_model=dispatch))
        yield


def _wants_gpus(kwargs: dict[str, Any]) -> bool:
    """Quantizing puts a model on a GPU without a device map."""
    quantizes = any(kwargs.get(name) for name in ("load_in_8bit", "load_in_4bit", "quantization_config"))
    return quantizes or (kwargs.get("device_map") is not None and str(kwargs["device_map"]) != "meta")


def _without_hub_kernels(kwargs: dict[str, Any]) -> dict[str, Any]:
    current = {name: value for name, value in kwargs.items() if name not in ("load_in_8bit", "load_in_4bit")}
    return {"use_kernels": False} | current if TRANSFORMERS_5 else kwargs


def _load_by_plan(cls: Any, name: Any, kwargs: dict[str, Any]) -> Any:
    if not TRANSFORMERS_5 and not {"dtype", "torch_dtype", "load_in_8bit", "load_in_4bit"} & kwargs.keys():
        kwargs["dtype"] = "float32"  # what the program gets from transformers 4
    if kwargs.get("dtype", "auto") != "auto":
        kwargs.pop("torch_dtype", None)
    asked = Options.of(**kwargs)
    for options in _ever_humbler(asked):
        loader = Loader.prepare(name, options, cls)
        if loader.plan.fits:
            break
    plan, findings = loader.plan, list(loader.plan.findings)
    if options.device_map == "cpu" != asked.device_map:
        findings.append(
            Finding("offload", "not even the embeddings fit on a GPU, so all runs on the CPU.", "", "warning")
        )
    elif options.context != asked.context:
        message = f"the GPUs have room for only a short context: {plan.context} tokens were planned for."
        findings.append(Finding("context-overflow", message, "a longer prompt may run out of memory", "warning"))
    weights_fit = all(share.weights <= share.available + share.reserve for share in plan.gpus)
    fatal = _FATAL - {"out-of-memory"} if weights_fit and asked.device_map is not None else _FATAL
    raise_errors(finding for finding in findings if finding.cause in fatal)
    _warn(findings)
    return loader.load()


def _ever_humbler(options: Options) -> Iterator[Options]:
    """A script that ran before must still run, though it left no room for a context or spilled to the CPU."""
    short = options.context or _SHORT_CONTEXT
    yield options
    yield replace(options, context=short)
    if options.device_map is None:
        yield replace(options, offload=True)
        yield replace(options, offload=True, context=short)
        yield replace(options, device_map="cpu")


def _dispatch(
    stock: Callable[..., Any], conduct: Conduct, model: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    """Weights that aren't in memory are on disk, and only accelerate knows where."""
    if loading.get() or any(tensor.is_meta for _, tensor in named_tensors(model)) or not torch.cuda.is_available():
        return stock(model, device_map, *args, **kwargs)
    try:
        given, notes = parse_map(device_map)
    except SpanwiseError:  # a kind of device that Spanwise doesn't know
        return stock(model, device_map, *args, **kwargs)
    mended, mends = mend_map(given, model, find_blocks(model))
    _warn(notes + mends)
    apply_map(model, mended, conduct)
    model.hf_device_map = mended
    return model


def _warn(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.severity != "note":
            _log.warning("spanwise: %s", replace(finding, severity="warning"))

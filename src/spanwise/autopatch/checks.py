"""Checks the loads that a program makes without a plan: a plain `from_pretrained`, an adapter, accelerate's."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils import hub

from spanwise.checkpoint.gguf.config import complete_config
from spanwise.checkpoint.gguf.model import read_gguf
from spanwise.checkpoint.headers import ADAPTER_FILES, read_headers
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.newer import translate_config
from spanwise.checkpoint.settings import check_settings
from spanwise.checkpoint.source import Source
from spanwise.checkpoint.weights import check_weights, match_weights
from spanwise.compat.own_code import is_own_code
from spanwise.config import DEFAULT_CONTEXT, LoadOptions
from spanwise.findings import Finding, SpanwiseError, by_severity, raise_errors
from spanwise.patches import before_building
from spanwise.runtime.cache_check import check_own_code, turn_cache_off
from spanwise.runtime.load_report import checking_keys
from spanwise.utils.versions import TRANSFORMERS_5

# The keywords that say which files are read, and how. A skeleton's constructor must not get the others.
_ABOUT_FILES = ("variant", "key_mapping", "ignore_mismatched_sizes")


def load_checked(load: Callable[[], Any], cls: Any, name: Any, keywords: dict[str, Any]) -> tuple[Any, list[Finding]]:
    """Call `load`, which is transformers' own `from_pretrained`. Returns its result and the warnings, or refuses.

    The checks use the model that it builds, so any class and any arguments will do. Its files are local by then.
    """
    given = {key: value for key, value in keywords.items() if value is not None} | {"local_files_only": True}
    switches = {key: bool(given.get(key)) for key in ("ignore_unread", "trust_remote_code")}
    options, thread = replace(LoadOptions.of(**switches), from_pretrained=given), threading.get_ident()
    wanted = {key: given[key] for key in _ABOUT_FILES if key in given}
    started: list[tuple[Any, Checkpoint, Callable[[Any], list[Finding]]]] = []

    def start(model: Any, config: Any, *_: Any, **__: Any) -> None:
        if started or threading.get_ident() != thread:
            return
        source = source_of(config.name_or_path, options)
        if gguf := read_gguf(source, keywords["gguf_file"]) if "gguf_file" in given else None:
            complete_config(config, gguf, given)
        findings = tuple(translate_config(config, is_newest=gguf is not None))
        checkpoint = Checkpoint(source, config, cls, options, wanted, None, findings, class_is_given=True, gguf=gguf)
        check = stack.enter_context(checking_keys(checkpoint, model, (), lambda weight: _is_on_meta(model, weight)))
        started.append((model, checkpoint, check))

    with ExitStack() as stack:
        stack.enter_context(before_building.applied(cls, start))
        loaded = load()
    [(model, checkpoint, check_keys)] = started
    findings = [*checkpoint.headers.findings, *checkpoint.config_findings]
    findings += (*check_settings(checkpoint, model), *check_keys(model))
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)  # which renames its weights
    # transformers 4 trusts the index of shards, so it doesn't report a tensor that a shard has lost.
    if not (TRANSFORMERS_5 or has_adapter) and len(checkpoint.headers.files) > 1:
        matches = match_weights(checkpoint, model, checkpoint.headers.tensors)
        findings += check_weights(checkpoint, model, matches, packed=getattr(model, "is_quantized", False))
    raise_errors(findings)
    if is_own_code(cls) and not any(weight.is_meta for weight in model.parameters()):
        _check_cache(model, checkpoint, keywords.get("use_cache", getattr(model.config, "use_cache", True)))
    return loaded, list(by_severity(findings))


def check_files(location: Any, /, *_: Any, **__: Any) -> None:
    """Refuse a damaged safetensors file, or a damaged adapter in a folder or in the Hub's cache."""
    if not isinstance(location, str | os.PathLike):
        return
    names = (path.name,) if (path := Path(location)).is_file() else ADAPTER_FILES
    if path.is_file() and path.suffix != ".safetensors":  # a pickle may hold more than can be read without running it
        return
    try:
        source = source_of(location, LoadOptions.of(local_files_only=True))
    except SpanwiseError:  # it is yet to be downloaded
        return
    raise_errors(read_headers(source, names).findings)


def _check_cache(model: Any, checkpoint: Checkpoint, is_wanted: bool) -> None:
    """Code that runs only on a GPU can't be tried yet, so its failing isn't reported."""
    finding = check_own_code(model, checkpoint, DEFAULT_CONTEXT)
    if finding and finding.severity == "error":
        if is_wanted:
            raise SpanwiseError(replace(finding, fix="pass use_cache=False to from_pretrained, or to spanwise.protect"))
        turn_cache_off(model)


def source_of(name: Any, options: LoadOptions) -> Source:
    cache = {"cache_dir": getattr(hub, "TRANSFORMERS_CACHE", None)}  # transformers 4 may have one of its own
    return Source.locate(Path(name).parent if Path(name).is_file() else name, cache | options.hub)


def _is_on_meta(model: Any, name: str) -> bool:
    """Such a weight is offloaded, or left for another rank to load. It can't be computed with as it is."""
    try:
        return bool(model.get_parameter(name).is_meta)
    except AttributeError:
        return False

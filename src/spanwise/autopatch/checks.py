"""Checks the loads that a program makes without a plan: a plain `from_pretrained`, an adapter, accelerate's."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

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

# The keywords that say which files are read, and how strictly.
_KEYWORDS = {"variant", "gguf_file", "key_mapping", "ignore_mismatched_sizes", "ignore_unread", "_from_pipeline"}
_KEYWORDS |= {"revision", "subfolder", "cache_dir", "trust_remote_code"}


def load_checked(load: Callable[[], Any], cls: Any, name: Any, keywords: dict[str, Any]) -> tuple[Any, list[Finding]]:
    """Call `load`, which is transformers' own `from_pretrained`. Returns its result and the warnings, or refuses.

    The checks use the model that it builds, so any class and any arguments will do. Its files are local by then.
    """
    wanted = {key: value for key, value in keywords.items() if key in _KEYWORDS and value is not None}
    options, thread = LoadOptions.of(**wanted, local_files_only=True), threading.get_ident()
    started: list[tuple[Any, Checkpoint, Callable[[Any], list[Finding]]]] = []

    def start(model: Any, config: Any, *_: Any, **__: Any) -> None:
        if started or threading.get_ident() != thread:
            return
        source, findings = _source(config.name_or_path, options), tuple(translate_config(config))
        checkpoint = Checkpoint(source, config, cls, options, wanted, config_findings=findings, class_is_given=True)
        check = stack.enter_context(checking_keys(checkpoint, model, (), lambda weight: _is_on_meta(model, weight)))
        started.append((model, checkpoint, check))

    with ExitStack() as stack:
        stack.enter_context(before_building.applied(cls, start))
        loaded = load()
    [(model, checkpoint, check_keys)] = started
    findings = [*checkpoint.headers.findings, *checkpoint.config_findings]
    findings += (*check_settings(checkpoint, model), *check_keys(model))
    if getattr(model, "_hf_peft_config_loaded", False):
        findings += read_headers(_source(name, options), ADAPTER_FILES).findings
    elif not TRANSFORMERS_5 and len(checkpoint.headers.files) > 1:  # it trusts their index, and wouldn't report a loss
        matches = match_weights(checkpoint, model, checkpoint.headers.tensors)
        findings += check_weights(checkpoint, model, matches, packed=getattr(model, "is_quantized", False))
    raise_errors(findings)
    if is_own_code(cls) and not any(weight.is_meta for weight in model.parameters()):
        _check_cache(model, checkpoint, keywords.get("use_cache", getattr(model.config, "use_cache", True)))
    return loaded, list(by_severity(findings))


def check_files(location: Any, /, *_: Any, **__: Any) -> None:
    """Refuse a damaged file of weights, or a folder with a damaged adapter."""
    path = Path(location) if isinstance(location, str | os.PathLike) else None
    if path and path.exists():
        folder, names = (path.parent, (path.name,)) if path.is_file() else (path, ADAPTER_FILES)
        findings = read_headers(Source.locate(folder, {}), names).findings
        raise_errors(findings if path.is_dir() or path.suffix == ".safetensors" else ())


def _check_cache(model: Any, checkpoint: Checkpoint, is_wanted: bool) -> None:
    """Code that runs only on a GPU can't be tried yet, so its failing isn't reported."""
    finding = check_own_code(model, checkpoint, DEFAULT_CONTEXT)
    if finding and finding.severity == "error":
        if is_wanted:
            raise SpanwiseError(replace(finding, fix="pass use_cache=False to from_pretrained, or to spanwise.protect"))
        turn_cache_off(model)


def _source(name: Any, options: LoadOptions) -> Source:
    return Source.locate(Path(name).parent if Path(name).is_file() else name, options.hub)


def _is_on_meta(model: Any, name: str) -> bool:
    """Such a weight is offloaded, or left for another rank to load. It can't be computed with as it is."""
    try:
        return bool(model.get_parameter(name).is_meta)
    except AttributeError:
        return False

"""Puts a PEFT adapter on a model, through PEFT's own code. To check one, the same is done on the meta device."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import filterfalse
from typing import Any

import torch

from spanwise.checkpoint.headers import Headers, read_headers
from spanwise.checkpoint.source import Source
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary
from spanwise.utils.units import counted
from spanwise.utils.versions import installed

_PREFIX = "base_model.model."  # of a weight's name in an adapter's file
_NAME = "default"
_STORED_TWICE = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")  # with save_embedding_layers
_NEVER_STORED = re.compile(r"\.ranknum\.")  # AdaLoRA's
_CHANGES_THE_BASE = ("pissa", "corda")  # ways to initialize, which PEFT repeats as it loads
_FIX = "use the base model that the adapter was trained on"


def check_adapter(adapter: Source, headers: Headers, skeleton: Any, quantized: bool) -> Iterator[Finding]:
    """Find weights that are missing, misshapen or unused. This leaves the adapter's layers in `skeleton`."""
    yield from headers.findings
    if not headers.files:
        yield Finding("model-missing", f"there is no adapter_model.safetensors in {adapter.name}.")
    if installed("peft") is None:
        yield Finding("package-missing", "an adapter needs peft, not installed here.", "pip install peft")
    elif headers.tensors:
        try:
            config = read_adapter_config(adapter)
            yield from _unread_settings(adapter, config)
            _require_support(adapter, config, quantized)
            if hasattr(config, "init_lora_weights"):
                config.init_lora_weights = True  # some ways to initialize need the base weights' values
            with torch.device("meta"):
                weights = {name: torch.empty(stored.shape) for name, stored in headers.tensors.items()}
                yield from attach_adapter(skeleton, adapter, config, weights)[1]
        except SpanwiseError as error:
            yield from error.findings
        except Exception as error:  # a method that computes as it is set up fails on the meta device in any way
            message = f"the adapter {adapter.name} can be checked only as it loads. {summary(error)}"
            yield Finding("estimate", message, severity="note")


def read_adapter_config(adapter: Source) -> Any:
    from peft import PeftConfig, PeftType

    settings = adapter.json("adapter_config.json")
    if settings is None:
        raise refusal("model-missing", f"there is no adapter_config.json in {adapter.name}.")
    if (kind := settings.get("peft_type")) and kind not in list(PeftType):
        message = f"peft {installed('peft')} doesn't know the method {kind!r} of {adapter.name}."
        raise refusal("version-mismatch", message, "pip install --upgrade peft")
    try:
        config = PeftConfig.from_pretrained(adapter.location, **adapter.hub)
    except (ValueError, TypeError, KeyError) as error:
        message = f"adapter_config.json in {adapter.name} doesn't describe an adapter. {summary(error)}"
        raise refusal("checkpoint-damaged", message, "copy it again") from error
    config.inference_mode = True
    return config


def needs_wrapper(config: Any) -> bool:
    """Whether an adapter acts in PEFT's wrapper around the model, and not only in the model's own layers."""
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def attach_adapter(
    model: Any, adapter: Source, config: Any, weights: Mapping[str, torch.Tensor]
) -> tuple[Any, list[Finding]]:
    """Add an adapter's layers to `model`, and fill them. Returns PEFT's wrapper, and what didn't match."""
    from peft import get_peft_model, set_peft_model_state_dict

    resize_embeddings(model, weights)
    weights = {_current_name(name, model, config): weight for name, weight in weights.items()}
    config.base_model_name_or_path = vars(model).get("name_or_path")  # or PEFT warns that it has another name
    try:
        wrapper = get_peft_model(model, config)
        result = set_peft_model_state_dict(wrapper, weights)
    except KeyError as error:
        raise _misfit(adapter, f"Its file lacks {error}, which its config calls for.") from error
    except ValueError as error:
        raise _misfit(adapter, summary(error)) from error
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise _misfit(adapter, summary(error)) from error
    return wrapper.eval(), [] if config.is_prompt_learning else list(_unmatched(adapter, wrapper, result))


def resize_embeddings(model: Any, weights: Mapping[str, Any]) -> None:
    """Give the embedding and the head as many rows as an adapter has for them, after training with other tokens."""
    with suppress(NotImplementedError, AttributeError):
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in tables)
        whole = re.compile(
            rf"(^|\.)({names})(\.base_layer|\.token_adapter\.base_layer|\.modules_to_save|\.original_module)?\.weight$"
        )
        rows, width = tables[0].weight.shape
        shapes = [tuple(weight.shape) for name, weight in weights.items() if whole.search(name)]
        if (wanted := max((shape[0] for shape in shapes if shape[1:] == (width,)), default=rows)) != rows:
            model.resize_token_embeddings(wanted, mean_resizing=False)


def _current_name(name: str, model: Any, config: Any) -> str:
    """A weight's name as PEFT expects it for this model, whose parts transformers may have moved since."""
    if config.is_prompt_learning or (name.startswith("base_model.") and not name.startswith(_PREFIX)):
        return name
    name = name.removeprefix(_PREFIX)
    for pattern, replacement in (getattr(model, "_checkpoint_conversion_mapping", None) or {}).items():
        if re.search(pattern, name):
            return _PREFIX + re.sub(pattern, replacement, name)
    return _PREFIX + name


def _unmatched(adapter: Source, wrapper: Any, result: Any) -> Iterator[Finding]:
    tensors, missing = wrapper.state_dict(keep_vars=True), set(filterfalse(_NEVER_STORED.search, result.missing_keys))
    loaded = {id(tensor) for name, tensor in tensors.items() if name not in missing}  # a tied one has several names
    absent = [
        name.removeprefix(_PREFIX) for name in tensors if _NAME in name.split(".") and id(tensors[name]) not in loaded
    ]
    if unused := [name.removeprefix(_PREFIX) for name in result.unexpected_keys if not _STORED_TWICE.search(name)]:
        problem = f"The model has no place for {counted(len(unused), 'weight')}: {listing(unused)}."
        yield from _misfit(adapter, problem).findings
    elif absent:
        count = counted(len(absent), "weight")
        message = f"the adapter {adapter.name} lacks {count} that its config calls for: {listing(absent)}."
        only_vision = all(re.search(r"vision|visual", name) for name in absent)  # often removed on purpose
        yield Finding("checkpoint-damaged", message, f"copy it again, or {_FIX}", "warning" if only_vision else "error")


def _require_support(adapter: Source, config: Any, quantized: bool) -> None:
    merge = "merge it into its base model with PEFT, and load that"
    if getattr(config, "layer_replication", None):
        raise refusal("model-unsupported", f"the adapter {adapter.name} adds layers to its model.", merge)
    if quantized and str(getattr(config, "init_lora_weights", "")).startswith(_CHANGES_THE_BASE):
        message = f"the adapter {adapter.name} changes its base model's weights, so those can't be quantized."
        raise refusal("quantization", message, merge)
    if needs_wrapper(config) and read_headers(adapter).files:
        message = f"transformers can't load {adapter.name} with an adapter of this kind beside its weights."
        raise refusal("model-unsupported", message, "move the adapter's files to a folder of their own")


def _unread_settings(adapter: Source, config: Any) -> Iterator[Finding]:
    known = {field.name for field in fields(config)} | {"peft_version"}
    if unread := [
        name for name, value in (adapter.json("adapter_config.json") or {}).items() if value and name not in known
    ]:
        message = f"peft {installed('peft')} doesn't read {listing(unread)} in the config of {adapter.name}."
        message += " That may change the answers."
        yield Finding("version-mismatch", message, "pip install --upgrade peft", "warning")


def _misfit(adapter: Source, problem: str) -> SpanwiseError:
    return refusal("checkpoint-damaged", f"the adapter {adapter.name} doesn't fit this model. {problem}", _FIX)

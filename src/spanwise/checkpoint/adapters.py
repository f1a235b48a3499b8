"""Puts a PEFT adapter on a model, through PEFT's own code. To check one, the same is done on the meta device."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import filterfalse
from typing import Any

import torch

from spanwise.checkpoint.adapter_experts import UnfusableError, fuse_experts, has_separate_experts
from spanwise.checkpoint.adapter_layout import PREFIX, AdapterLayout
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.source import Source
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary
from spanwise.utils.units import counted
from spanwise.utils.versions import installed

_STORED_TWICE = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")  # with save_embedding_layers
_LEFT_OVER = re.compile(r"^v_head\.|\.inv_freq$")  # TRL's value head, and a buffer that the model computes
_NEVER_STORED = re.compile(r"\.ranknum\.")  # AdaLoRA's
_CHANGES_THE_BASE = ("pissa", "corda")  # ways to initialize, which PEFT repeats as it loads
# Fields that say how an adapter was trained or saved. The last are those that newer releases of PEFT always write.
_HARMLESS = re.compile(
    r"(^|_)(lr|learning_rate|lorap|loraplus|dropout|grad|gradient|optimizer|warmup|epochs?|train|trainer|training|loss"
    r"|version|commit|name_or_path|run_name|description|author|license|notes?|comment|metadata|dtype|unsloth|swift)(_|$)"
    r"|^(merge_weights|model_type|model_key_mapping|architectures|eva_config|qalora_group_size|megatron_core)$"
)
_FIX = "use the base model that the adapter was trained on"
_MERGE = "merge it into its base model with PEFT, and load that"


def check_adapter(checkpoint: Checkpoint, skeleton: Any, quantized: bool) -> Iterator[Finding]:
    """Find weights that are missing, misshapen or unused. This leaves the adapter's layers in `skeleton`."""
    adapter, headers = checkpoint.adapter, checkpoint.adapter_headers
    assert adapter
    yield from headers.findings
    if not headers.files:
        yield Finding("model-missing", f"there is no adapter_model.safetensors in {adapter.name}.")
    if installed("peft") is None:
        yield Finding("package-missing", "an adapter needs peft, not installed here.", "pip install peft")
    elif headers.files:
        try:
            config = read_adapter_config(adapter)
            _require_support(adapter, config, quantized)
            if hasattr(config, "init_lora_weights"):
                config.init_lora_weights = True  # some ways to initialize need the base weights' values
            yield from unread_settings(checkpoint, config)
            if headers.tensors:
                with torch.device("meta"):
                    yield from attach_adapter(skeleton, checkpoint, config, _empty_weights(checkpoint))[1]
        except SpanwiseError as error:
            yield from error.findings
        except Exception as error:  # a method that computes as it is set up fails on the meta device in any way
            message = f"the adapter {adapter.name} can be checked only as it loads. {summary(error)}"
            yield Finding("estimate", message, severity="note")


def adapter_sizes(checkpoint: Checkpoint, skeleton: Any) -> dict[str, int]:
    """How many numbers each of the adapter's weights will have, by its name in the model."""
    weights = _empty_weights(checkpoint)
    if checkpoint.adapter and weights:
        with suppress(Exception):  # `check_adapter` reports it
            weights = _translated(AdapterLayout(skeleton, weights), read_adapter_config(checkpoint.adapter), weights)[1]
    return {name.removeprefix(PREFIX): weight.numel() for name, weight in weights.items()}


def _empty_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    tensors = checkpoint.adapter_headers.tensors
    return {name: torch.empty(stored.shape, device="meta") for name, stored in tensors.items()}


def read_adapter_config(adapter: Source) -> Any:
    from peft import PeftConfig, PeftType

    settings, path = adapter.json("adapter_config.json"), adapter.file("adapter_config.json")
    if path is None:
        raise refusal("model-missing", f"there is no adapter_config.json in {adapter.name}.")
    if (kind := settings.get("peft_type")) and kind not in list(PeftType):
        message = f"peft {installed('peft')} doesn't know the method {kind!r} of {adapter.name}."
        raise refusal("version-mismatch", message, "pip install --upgrade peft")
    try:
        config = PeftConfig.from_pretrained(str(path.parent))
    except (ValueError, TypeError, KeyError) as error:
        message = f"adapter_config.json in {adapter.name} doesn't describe an adapter. {summary(error)}"
        raise refusal("checkpoint-damaged", message, "copy it again") from error
    config.inference_mode = True
    return config


def needs_wrapper(config: Any) -> bool:
    """Whether an adapter acts in PEFT's wrapper around the model, and not only in the model's own layers."""
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def attach_adapter(
    model: Any, checkpoint: Checkpoint, config: Any, weights: Mapping[str, torch.Tensor]
) -> tuple[Any, list[Finding]]:
    """Add an adapter's layers to `model`, and fill them. Returns PEFT's wrapper, and what didn't match."""
    from peft import get_peft_model, set_peft_model_state_dict

    adapter, name = checkpoint.adapter, checkpoint.model_arguments.get("adapter_name", "default")
    assert adapter
    resize_embeddings(model, weights)
    layout = AdapterLayout(model, weights)
    try:
        config, weights = _translated(layout, config, weights)
        config.base_model_name_or_path = vars(model).get("name_or_path")  # or PEFT warns that it has another name
        # A script's `from_pretrained` keeps an adapter in the model's dtype.
        wrapper = get_peft_model(model, config, name, autocast_adapter_dtype=not checkpoint.class_is_given)
        result = set_peft_model_state_dict(wrapper, weights, name)
    except KeyError as error:
        raise _misfit(adapter, f"Its file lacks {error}, which its config calls for.") from error
    except ValueError as error:
        raise _misfit(adapter, summary(error)) from error
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise _misfit(adapter, summary(error)) from error
    except UnfusableError as error:
        raise refusal("model-unsupported", f"the adapter {adapter.name} {error}.", _MERGE) from error
    return wrapper.eval(), list(_unmatched(checkpoint, layout, wrapper, result))


def _translated(layout: AdapterLayout, config: Any, weights: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    """The config and the weights as if the adapter had been trained on the model at hand."""
    if config.is_prompt_learning:
        return config, dict(weights)
    renamed = {name: weights[stored] for stored, name in layout.names.items()}
    if len(renamed) < len(layout.names):
        twice = Counter(layout.names.values()).most_common(1)[0][0]
        raise ValueError(f"its file has {twice} under several names")
    has_experts = config.peft_type == "LORA" and has_separate_experts(layout)
    current = layout.translate(config, in_full=has_experts)
    if has_experts:
        current, renamed = fuse_experts(layout, config, current, renamed)
    if config.task_type == "CAUSAL_LM" and not hasattr(layout.model, "prepare_inputs_for_generation"):
        current.task_type = None  # a bare model, for embeddings
    own = {name: weight for name, weight in weights.items() if name not in layout.names}
    return current, own | {PREFIX + name: weight for name, weight in renamed.items()}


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


def _unmatched(checkpoint: Checkpoint, layout: AdapterLayout, wrapper: Any, result: Any) -> Iterator[Finding]:
    adapter, is_prompt = checkpoint.adapter, wrapper.active_peft_config.is_prompt_learning
    assert adapter
    tensors, missing = wrapper.state_dict(keep_vars=True), set(filterfalse(_NEVER_STORED.search, result.missing_keys))
    loaded = {id(tensor) for name, tensor in tensors.items() if name not in missing}  # a tied one has several names
    own = [] if is_prompt else [name for name in tensors if wrapper.active_adapter in name.split(".")]
    absent = [name.removeprefix(PREFIX) for name in own if id(tensors[name]) not in loaded]
    unexpected = [name.removeprefix(PREFIX) for name in result.unexpected_keys if "." in name or not is_prompt]

    def is_harmless(name: str) -> bool:
        is_tied_copy = id(tensors.get(f"{PREFIX}{name}.{wrapper.active_adapter}")) in loaded  # of trainable tokens
        is_spare = _STORED_TWICE.search(name) or _LEFT_OVER.search(name)
        return bool(is_tied_copy or is_spare or layout.is_for_absent_part(name))

    unused = list(filterfalse(is_harmless, unexpected))
    no_place = f"no place for {counted(len(unused), 'weight')}"
    if unused and (absent or any(map(layout.is_for_further_layer, unused))):
        yield from _misfit(adapter, f"The model has {no_place}: {listing(unused)}.").findings
    elif unused:
        message = f"the model has {no_place} of the adapter {adapter.name}: {listing(unused)}."
        yield checkpoint.options.unread(message, f"pip install --upgrade peft, or {_FIX}")
    elif absent:
        count = counted(len(absent), "weight")
        message = f"the adapter {adapter.name} lacks {count} that its config calls for: {listing(absent)}."
        yield Finding("checkpoint-damaged", message, f"copy it again, or {_FIX}")


def _require_support(adapter: Source, config: Any, quantized: bool) -> None:
    if getattr(config, "layer_replication", None):
        raise refusal("model-unsupported", f"the adapter {adapter.name} adds layers to its model.", _MERGE)
    if quantized and str(getattr(config, "init_lora_weights", "")).startswith(_CHANGES_THE_BASE):
        message = f"the adapter {adapter.name} changes its base model's weights, so those can't be quantized."
        raise refusal("quantization", message, _MERGE)


def unread_settings(checkpoint: Checkpoint, config: Any) -> Iterator[Finding]:
    """Find the fields of adapter_config.json that are set, that may change answers, and that PEFT doesn't know."""
    adapter, known = checkpoint.adapter, {field.name for field in fields(config)}
    assert adapter
    given = (name for name, value in adapter.json("adapter_config.json").items() if value)
    if unread := [name for name in given if name not in known and not _HARMLESS.search(name)]:
        message = f"peft {installed('peft')} doesn't read {listing(unread)} in the config of {adapter.name}."
        yield checkpoint.options.unread(f"{message} That may change the answers.", "pip install --upgrade peft")


def _misfit(adapter: Source, problem: str) -> SpanwiseError:
    return refusal("checkpoint-damaged", f"the adapter {adapter.name} doesn't fit this model. {problem}", _FIX)

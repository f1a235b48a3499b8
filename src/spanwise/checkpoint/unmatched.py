"""Judges the weights that no file has, and the stored tensors that the model has no place for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from spanwise.checkpoint.gguf.model import OTHER_RELEASE
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.new_weights import new_weights, skeleton_as_saved
from spanwise.checkpoint.newer import is_newer
from spanwise.compat.own_code import is_own_code
from spanwise.findings import Finding, Severity, listing
from spanwise.utils.dotted_names import parents_of
from spanwise.utils.units import counted

OWN_CONFIG = "use the config.json that was released with these weights"

# Buffers that a constructor computes. Some releases of a model's code store them, and others don't.
_COMPUTED = re.compile(
    r"(freqs?|freqs_cis|frequencies|_cached?|(^|\.)(cos|sin)|_ids|_idxs?|_index|mask|masked_bias|alibi|slopes?"
    r"|slope_rate|_decay|_coords_table|num_batches_tracked|positions\.weights|(^|\.)(attn|attention|transformer)\.bias)$"
)
# Bookkeeping, and the scales for rounding activations and the KV cache, which aren't rounded here.
_BOOKKEEPING = re.compile(
    r"(^|\.)(version|_float_tensor|_extra_state|_weight|weight_format|weight_shape|masked_spec_embed|mask_token"
    r"|(activation|input|input_global|output|q|k|v|kv|prob)_scale|(input|output|q|k|v)_zero_point)$"
)
_PREDICTOR = re.compile(r"mtp|nextn|eh_proj|\b[eh]norm\b|shared_head|medusa|eagle|draft")  # for speculation
_PREDICTOR_COUNT = re.compile(r"(?=.*(mtp|nextn))(?=.*num)")
# Parts that the text doesn't pass through: other heads, other modalities, and the other half of an encoder-decoder.
_OTHER_PART = re.compile(
    r"(\w*(head|pooler|classifier|predictions)|seq_relationship|score|encoder|decoder)\."
    r"|\w*(vision|visual|image|video|audio|speech|projector|connector|resampler)"
)


def other_config(checkpoint: Checkpoint) -> str:
    """The fix for weights and a config that disagree."""
    return OTHER_RELEASE if checkpoint.gguf else OWN_CONFIG


def name_in_file(checkpoint: Checkpoint, stored_name: str) -> str:
    return checkpoint.gguf.stored_names.get(stored_name, stored_name) if checkpoint.gguf else stored_name


def check_unfilled(checkpoint: Checkpoint, model: Any, missing: Collection[str]) -> Iterator[Finding]:
    """`missing` names the parameters and buffers that no file has, of those that aren't tied to one that is stored."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    names = [name for name in missing if not (name in buffers and _is_computed(name, buffers[name], model))]
    names = _unless_ignored(names, model._keys_to_ignore_on_load_missing)
    new = new_weights(checkpoint, model, names) if names else set()
    if lost := [name for name in names if name not in new]:
        message = f"{counted(len(lost), 'weight')} would be left random, since no file has them: {listing(lost)}."
        fix = f"copy the weights again, or {other_config(checkpoint)}"
        yield Finding("checkpoint-damaged", message, fix, severity(checkpoint))
    if new:
        message = f"these weights are new, and are random until they are trained: {listing(sorted(new))}."
        yield Finding("checkpoint-damaged", message, severity="warning")


def _is_computed(name: str, buffer: Any, model: Any) -> bool:
    """A model's own code keeps the values from its constructor. A buffer that is learned starts as zeros or ones."""
    has_values = is_own_code(type(model)) and not buffer.is_meta and ((buffer != 0) & (buffer != 1)).any()
    return bool(has_values or _COMPUTED.search(name))


def severity(checkpoint: Checkpoint) -> Severity:
    """Of weights that are missing or misshapen."""
    return "warning" if checkpoint.model_arguments.get("ignore_mismatched_sizes") else "error"


def unfilled(model: Any, missing: Collection[str]) -> list[str]:
    """One name for each tensor whose names are all `missing`. A tied weight is filled if any of its names is."""
    names_of = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        names_of[tensor].append(name)
    return [names[0] for names in names_of.values() if all(name in missing for name in names)]


def check_unused(checkpoint: Checkpoint, model: Any, stored_names: Mapping[str, str]) -> Iterator[Finding]:
    """`stored_names` has the tensors that nothing reads, each under the name that the model would give it."""
    unused = consequential(checkpoint, model, stored_names)
    harmless = _zero_biases(checkpoint, {stored_names[name] for name in unused})
    if not (unused := [name for name in unused if stored_names[name] not in harmless]):
        return
    dropped = _dropped_on_request(checkpoint, model)
    if unread := [stored_names[name] for name in unused if dropped.isdisjoint({name, *parents_of([name])})]:
        names = listing(name_in_file(checkpoint, name) for name in unread)
        message = f"the files have tensors that this model doesn't read: {names}."
        has_code = getattr(checkpoint.config, "auto_map", None) and not checkpoint.options.trust_remote_code
        fix = "read the model's own .py files, then pass --trust-remote-code" if has_code else other_config(checkpoint)
        newer = is_newer(checkpoint.config.transformers_version)
        yield checkpoint.options.unread(message, "pip install --upgrade transformers" if newer else fix)
    else:
        message = f"the settings that were given leave out {listing(unused)}."
        yield Finding("unread", message, severity="warning")


def consequential(checkpoint: Checkpoint, model: Any, names: Iterable[str]) -> list[str]:
    """Those of these tensors, which the model lacks, that a model which had them would use for its answers."""
    names = _unless_ignored(list(names), model._keys_to_ignore_on_load_unexpected)
    modules = dict(model.named_modules(remove_duplicate=False))
    predictors = _predictor_layers(checkpoint, names)
    is_saved_class = type(model).__name__ in (checkpoint.config.architectures or ())
    has_new_features = is_saved_class and is_newer(checkpoint.config.transformers_version)

    def matters(name: str) -> bool:
        if _COMPUTED.search(name) or _BOOKKEEPING.search(name) or parents_of([name]) & predictors:
            return False
        path, rest = _split(model, modules, name)
        if (path is not None and rest in modules[path]._non_persistent_buffers_set) or _PREDICTOR.search(rest):
            return False
        if _OTHER_PART.match(rest) and not re.search(r"\.\d+(\.|$)", path or ""):
            return False
        # What lies beside the model is usually a head for another task.
        if path is None:
            return has_new_features or (is_saved_class and bool(re.match(r"\w*(norm|scale)", rest)))
        is_in_head = model.base_model is not model and path.partition(".")[0] != model.base_model_prefix
        return is_saved_class or not is_in_head or "." not in rest

    return list(filter(matters, names))


def _split(model: Any, modules: Collection[str], name: str) -> tuple[str | None, str]:
    """The innermost module that a tensor would be in, and the rest of its name. None if it lies beside the model.

    A base model's files lack the prefix that a model with a head has, and transformers loads either into either.
    """
    prefix = model.base_model_prefix
    if f"{prefix}.{name.partition('.')[0]}" in modules and name.partition(".")[0] not in modules:
        name = f"{prefix}.{name}"
    elif prefix not in modules and name.startswith(f"{prefix}."):
        name = name.removeprefix(f"{prefix}.")
        if name.partition(".")[0] not in modules:
            return "", name
    path = max((parent for parent in parents_of([name]) if parent in modules), key=len, default=None)
    return path, name.removeprefix(f"{path}.")


def _predictor_layers(checkpoint: Checkpoint, names: Collection[str]) -> set[str]:
    """Layers for multi-token prediction, which are stored after the last one, as further layers of the stack."""
    config = checkpoint.text_config
    counts = [value for name, value in vars(config).items() if _PREDICTOR_COUNT.match(name) and isinstance(value, int)]
    first = getattr(config, "num_hidden_layers", None) or 0
    layers = (re.match(r"(.*?layers\.(\d+))\.(.*)", name) for name in names)
    return {
        layer[1]
        for layer in layers
        if layer
        and (int(layer[2]) >= first)
        and (int(layer[2]) < first + max(counts, default=0) or _PREDICTOR.match(layer[3]))
    }


def _zero_biases(checkpoint: Checkpoint, names: Collection[str]) -> set[str]:
    """Converters give layers a bias of zeros. Until the files are downloaded, every bias is taken for one of those."""
    biases = {name for name in names if name.endswith(".bias")}
    stored = _stored_tensors(checkpoint, biases)
    return biases if stored is None else {name for name, tensor in stored.items() if not tensor.any()}


def check_tied(checkpoint: Checkpoint, stored_names: Collection[str]) -> Iterator[Finding]:
    """`stored_names` were loaded into one weight, so all but one of them are lost unless they are copies."""
    tensors = [each for each in (_stored_tensors(checkpoint, stored_names) or {}).values() if each.is_floating_point()]
    if not all(_is_copy(tensors[0], other) or _is_copy(other, tensors[0]) for other in tensors[1:]):
        message = f"{listing(sorted(stored_names))} differ in the files, but the config ties them, so only one is read."
        yield checkpoint.options.unread(message, 'set "tie_word_embeddings": false in config.json')


def _is_copy(original: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(original.to(copy.dtype), copy)


def _stored_tensors(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, torch.Tensor] | None:
    """None until the files are downloaded."""
    paths = [checkpoint.source.file(name, download=False) for name in checkpoint.headers.files] if names else []
    if None in paths:
        return None
    if checkpoint.gguf:
        return {name: checkpoint.gguf.weights[name].floats() for name in checkpoint.gguf.weights.keys() & names}
    return {name: tensor for path in paths for name, tensor in load_state_dict(str(path)).items() if name in names}


def _dropped_on_request(checkpoint: Checkpoint, model: Any) -> set[str]:
    """The modules and weights that the model lacks only through overrides of its config, such as fewer layers."""
    as_saved = skeleton_as_saved(checkpoint, checkpoint.model_class)
    return _names_in(as_saved) - _names_in(model) if as_saved else set()


def _names_in(model: Any) -> set[str]:
    """Of its modules and biases, with and without the base model's prefix."""
    names = {*dict(model.named_modules()), *(name for name, _ in model.named_parameters() if name.endswith("bias"))}
    prefix = f"{model.base_model_prefix}."
    return names | {name.removeprefix(prefix) for name in names} | {prefix + name for name in names}


def _unless_ignored(names: list[str], patterns: Any) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns or ())]

"""The keys and tensors of a GGUF file that transformers passes over: each is put into the config, or refused."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from spanwise.checkpoint.newer import translate_rope_scaling
from spanwise.checkpoint.source import Source
from spanwise.checkpoint.zeros import Extent, find_unwritten
from spanwise.config import LoadOptions
from spanwise.findings import Finding, listing, refusal, summary
from spanwise.utils.versions import TRANSFORMERS_5

# Keys that need no check: sizes, which the tensors' shapes must agree with, and notes.
_IMPLIED = re.compile(
    r"vocab_size|context_length|\w*block_count|embedding_length|\w*feed_forward_length|expert_(shared_)?count"
    r"|attention\.(head_count|head_count_kv|key_length|value_length|relative_buckets_count)|shortconv\.l_cache"
    r"|ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)|nextn_predict_layers|use_parallel_residual"
    r"|tensor_data_layout|rope\.scaling\.(finetuned|original_context_length)"
)
_EPSILON = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
# Keys that are a field of the config, with the names that it has in different architectures.
_FIELDS = {
    "attention.layer_norm_epsilon": _EPSILON,
    "attention.layer_norm_rms_epsilon": _EPSILON,
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_weights_norm": ("norm_topk_prob",),
    "decoder_start_token_id": ("decoder_start_token_id",),
}
# Any other key is harmless only with the value that leaves its feature off, which for most is 0.
_OFF_AT_ONE = re.compile(
    r"attention\.causal|expert_group\w*_count|(expert_weights|logit|\w+ing|residual)_scale|.*_factor"
)
# No key has the queries' scale. llama.cpp goes by the head's size, but for these architectures and numbers of layers.
_SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_COPY_AGAIN = "copy or download that file again"


@dataclass(frozen=True)
class _Header:
    architecture: str
    keys: dict[str, Any]  # without the architecture's prefix. The others describe the file and the tokenizer
    sizes: dict[str, int]  # each tensor's number of elements
    rope: dict[str, list[float]]  # the tensors with a divisor for each frequency


def with_gguf_settings(config: Any, source: Source, options: LoadOptions) -> Any:
    """Complete the config that transformers has made of a GGUF file. The user's overrides stay."""
    if options.from_pretrained.get("gguf_file"):
        header, given = _header(source, options), options.from_pretrained
        fields, rope, _ = _translate(header, config)
        vars(config).update({name: value for name, value in fields.items() if name not in given})
        if given.keys().isdisjoint({"rope_parameters", "rope_scaling"}):
            _set_rope(config, {name: value for name, value in rope.items() if name not in given})
    return config


def check_gguf(source: Source, options: LoadOptions, model: Any) -> Iterator[Finding]:
    """`model` is a skeleton. transformers has rules of its own for the tensors, so only their total size is checked."""
    from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

    header, filename = _header(source, options), options.from_pretrained["gguf_file"]
    unread = [name for name in _translate(header, model.config)[2] if options.pools or "pooling_type" not in name]
    blocks = header.keys.get("block_count", 0)
    predictors = tuple(f"blk.{n}." for n in range(blocks - header.keys.get("nextn_predict_layers", 0), blocks))
    stored = {name: size for name, size in header.sizes.items() if not name.startswith(("output.", *predictors))}
    weights = {
        each: name for name, each in model.base_model.state_dict(keep_vars=True).items() if "lm_head" not in name
    }
    surplus = sum(stored.values()) - sum(weight.numel() for weight in weights)
    if surplus > 0 or "output.bias" in header.sizes:
        architecture = next(number for number, name in MODEL_ARCH_NAMES.items() if name == header.architecture)
        names = get_tensor_name_map(architecture, blocks)
        known = {names.get_name(name, (".weight", ".bias")) for name in model.state_dict()}
        unread += [name for name in header.sizes if name not in known and not name.startswith(predictors)]
    if unread:
        message = f"{filename} has keys or tensors that can change answers, and aren't read: {listing(unread, 6)}."
        yield options.unread(message, "use the model's safetensors release, or llama.cpp")
    elif surplus < 0 and not options.from_pretrained.get("ignore_mismatched_sizes"):
        message = f"{filename} has {-surplus:,} fewer weights than the model that transformers builds from its keys."
        yield Finding("checkpoint-damaged", message, f"{_COPY_AGAIN}; or use the model's safetensors release")


def _translate(header: _Header, config: Any) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The config's fields and RoPE's parameters as the file has them, and what fits into neither."""
    keys, fields = dict(header.keys), {}
    rope, unread = _rope(keys, dict(header.rope), config)
    if "query_pre_attn_scalar" in vars(config):
        by_width = (header.architecture, keys.get("block_count")) in _SCALED_BY_WIDTH
        width = config.hidden_size // config.num_attention_heads
        fields["query_pre_attn_scalar"] = width if by_width else config.head_dim
    for key, value in keys.items():
        if name := next((name for name in _FIELDS.get(key, ()) if name in vars(config)), None):
            fields[name] = value or (None if name.endswith(("window", "capping")) else value)
        elif value != bool(_OFF_AT_ONE.fullmatch(key)) and not (
            _IMPLIED.fullmatch(key) or _is_read(key, value, config)
        ):
            unread.append(f"{header.architecture}.{key}")
    return fields, rope, unread


def _is_read(key: str, value: Any, config: Any) -> bool:
    """For keys that transformers reads in some architectures, or that may only repeat what it assumes."""
    parameters = vars(config).get("rope_parameters") or {}
    if key == "rope.dimension_sections":
        return "mrope_section" in parameters
    if key == "rope.freq_base_swa":
        return value == parameters.get("sliding_attention", {}).get("rope_theta")
    if key == "full_attention_interval":
        return "linear_attention" in (vars(config).get("layer_types") or ())
    return key == "expert_gating_func" and "scoring_func" in vars(config)


def _rope(keys: dict[str, Any], tensors: dict[str, list[float]], config: Any) -> tuple[dict[str, Any], list[str]]:
    """RoPE's parameters as transformers 5 names them, and the tensors that are left. What is used leaves `keys`."""
    current = _global_rope(config) if TRANSFORMERS_5 else vars(config)
    if "rope_theta" not in current:
        keys.pop("rope.dimension_count", None)
        return {}, list(tensors)
    rope = {"rope_theta": keys.pop("rope.freq_base", current["rope_theta"])}
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if "partial_rotary_factor" in current and "rope.dimension_count" in keys:
        rope["partial_rotary_factor"] = keys.pop("rope.dimension_count") / width
    elif keys.get("rope.dimension_count") == width:
        del keys["rope.dimension_count"]

    kind, factor = (
        keys.get("rope.scaling.type", "linear"),
        keys.get("rope.scaling.factor", keys.get("rope.scale_linear")),
    )
    original = keys.get("rope.scaling.original_context_length") or keys.get("context_length")
    used = ["scaling.type", "scaling.factor", "scale_linear"]
    if tensors.keys() == set(_ROPE_TENSORS[1:]) and (kind == "longrope" or not factor):
        short, long = map(tensors.pop, _ROPE_TENSORS[1:])
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        rope |= {
            "attention_factor": keys.pop("rope.scaling.attn_factor", 1.0),
            "factor": keys["context_length"] / original,
        }
    elif kind == "none" or (kind in ("linear", "yarn") and factor in (None, 0, 1)):
        if llama3 := _llama3_scaling(tensors.get("rope_freqs.weight", []), rope["rope_theta"]):
            del tensors["rope_freqs.weight"]
        rope |= llama3
    elif kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": factor}
        betas = [name for name in ("beta_fast", "beta_slow") if kind == "yarn" and f"rope.scaling.yarn_{name}" in keys]
        rope |= {name: keys.pop(f"rope.scaling.yarn_{name}") for name in betas}
    else:
        used = []
    if rope.get("rope_type") in ("yarn", "longrope"):
        rope["original_max_position_embeddings"] = original
    for key in used:
        keys.pop(f"rope.{key}", None)
    return rope, [name for name, divisors in tensors.items() if set(divisors) != {1}]


def _llama3_scaling(divisors: list[float], base: float) -> dict[str, Any]:
    """The parameters of Llama 3's scaling that give these divisors. Empty if none do."""
    factor, low, high = max(divisors, default=1), 1.0, 4.0
    wavelengths = 2 * math.pi * base ** (torch.arange(len(divisors), dtype=torch.float64) / len(divisors))
    for original in (2**power for power in range(4, 21) if factor > 1):
        unscaled = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
        if (1 / ((1 - unscaled) / factor + unscaled)).allclose(wavelengths.new_tensor(divisors), rtol=1e-5):
            bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": factor, **bands}
    return {}


def _global_rope(config: Any) -> dict[str, Any]:
    """llama.cpp doesn't scale the layers with a sliding window."""
    parameters = vars(config).get("rope_parameters") or {}
    return parameters.get("full_attention", parameters)


def _set_rope(config: Any, rope: dict[str, Any]) -> None:
    vars(config).update({name: value for name, value in rope.items() if name in vars(config)})
    if TRANSFORMERS_5:
        _global_rope(config).update(rope)
    elif "rope_type" in rope:
        config.rope_scaling = {name: rope[name] for name in rope.keys() - {"rope_theta", "partial_rotary_factor"}}
        list(translate_rope_scaling(config))


def _header(source: Source, options: LoadOptions) -> _Header:
    filename = options.from_pretrained["gguf_file"]
    path = Path(filename) if Path(filename).is_file() else source.file(filename)  # as transformers looks for it
    if path is None:
        raise refusal("model-missing", f"{source.name} has no {filename}.")
    return _read(path, path.stat().st_mtime_ns)


@lru_cache(4)  # the reader takes seconds for a large vocabulary
def _read(path: Path, modified: int) -> _Header:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path)
    except ValueError as error:
        raise refusal("checkpoint-damaged", f"{path.name} can't be read. {summary(error)}", _COPY_AGAIN) from error
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    extents = [Extent(t.name, t.data.shape, t.data_offset, t.data_offset + t.n_bytes) for t in reader.tensors]
    with path.open("rb", buffering=0) as file:
        if unwritten := find_unwritten(file, extents):
            message = f"{path.name} is incomplete: in {unwritten[1]}, it has zeros in place of weights."
            raise refusal("checkpoint-damaged", message, _COPY_AGAIN)
    architecture = reader.fields["general.architecture"].contents()
    own = {name: field for name, field in reader.fields.items() if name.startswith(f"{architecture}.")}
    return _Header(
        architecture,
        {name.removeprefix(f"{architecture}."): field.contents() for name, field in own.items()},
        {name: int(tensor.n_elements) for name, tensor in tensors.items() if name not in _ROPE_TENSORS},
        {name: tensors[name].data.tolist() for name in _ROPE_TENSORS if name in tensors},
    )

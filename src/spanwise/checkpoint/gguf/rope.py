"""RoPE's parameters, from a GGUF file's keys and its tensors of divisors."""

import math
from typing import Any

import torch

from spanwise.checkpoint.gguf.family import Fields, Keys

DIVISORS = "rope_freqs.weight"  # one for each frequency
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def rope_parameters(keys: Keys, head_dim: int, partial: bool = False) -> Fields:
    """As transformers 5 names them. `partial`: the model's code can rotate only a part of each head."""
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10_000.0)}
    if partial:
        rope["partial_rotary_factor"] = _share(keys.take("rope.dimension_count", head_dim), head_dim)
    keys.expect("rope.dimension_count", head_dim)
    keys.take("rope.scaling.finetuned", None)
    original = keys.take("rope.scaling.original_context_length", None) or keys.take("context_length")
    kind = keys.peek("rope.scaling.type", "linear")
    factor = keys.peek("rope.scaling.factor", keys.peek("rope.scale_linear"))
    if set(divisors := keys.values(DIVISORS)) == {1}:
        keys.taken_tensors.add(DIVISORS)
    if all(map(keys.values, _LONGROPE.values())) and (kind == "longrope" or not factor):
        rope |= _longrope(keys, original)
    elif kind == "none" or (kind in ("linear", "yarn") and factor in (None, 0, 1)):
        if llama3 := _llama3(divisors, rope["rope_theta"]):
            keys.taken_tensors.add(DIVISORS)
        rope |= llama3
    elif kind == "linear":
        rope |= {"rope_type": kind, "factor": factor}
    elif kind == "yarn":
        rope |= _yarn(keys, factor, original)
    else:
        return rope
    for key in ("scaling.type", "scaling.factor", "scale_linear"):
        keys.take(f"rope.{key}", None)
    return rope


def _share(part: int, whole: int) -> float:
    """transformers multiplies it by the whole and rounds down, which must give the part."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)


def _longrope(keys: Keys, original: int) -> Fields:
    keys.taken_tensors.update(_LONGROPE.values())
    return {
        "rope_type": "longrope",
        **{name: keys.values(tensor) for name, tensor in _LONGROPE.items()},
        "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
        "factor": keys.take("context_length") / original,
        "original_max_position_embeddings": original,
    }


def _yarn(keys: Keys, factor: float, original: int) -> Fields:
    rope: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    optional = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
    optional |= {"attention_factor": "yarn_attn_factor"}
    rope |= {
        name: value for name, key in optional.items() if (value := keys.take(f"rope.scaling.{key}", None)) is not None
    }
    if (extra := keys.take("rope.scaling.attn_factor", 1.0)) != 1:  # llama.cpp multiplies YaRN's own scale by it
        rope["attention_factor"] = extra * rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return rope


def _llama3(divisors: list[float], base: float) -> Fields:
    """The parameters of Llama 3's scaling that give these divisors. Empty if none do."""
    factor, low, high = max(divisors, default=1), 1.0, 4.0
    wavelengths = 2 * math.pi * base ** (torch.arange(len(divisors), dtype=torch.float64) / len(divisors))
    for original in (2**power for power in range(4, 21) if factor > 1):
        unscaled = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
        if (1 / ((1 - unscaled) / factor + unscaled)).allclose(wavelengths.new_tensor(divisors), rtol=1e-5):
            bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": factor, **bands}
    return {}

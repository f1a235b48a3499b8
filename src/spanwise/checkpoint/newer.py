"""Files that a newer transformers has saved: what the installed one would misread is translated, or reported."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import transformers
from packaging.version import InvalidVersion, Version
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spanwise.compat.legacy.classes import extends_a_native_model, source_mentions
from spanwise.compat.own_code import is_own_code
from spanwise.findings import Finding, Severity
from spanwise.utils.versions import TRANSFORMERS_5

# Each of RoPE's parameters that transformers 4 keeps outside `rope_scaling`, with the names that it has there.
_ROPE_FIELDS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


def is_newer(saved_with: object) -> bool:
    """Whether a `transformers_version` is of a later release than the installed one, patch releases aside."""
    try:
        return Version(str(saved_with)).release[:2] > Version(transformers.__version__).release[:2]
    except InvalidVersion:
        return False


def too_new(problem: str, saved_with: object, severity: Severity = "error") -> Finding:
    newer = is_newer(saved_with)
    which = f"transformers {saved_with}" if newer else "a newer transformers"
    message = f"the model was saved by {which}, and {transformers.__version__} is installed: {problem}"
    fix = (
        f'pip install "transformers>={Version(str(saved_with)).base_version}"'
        if newer
        else "pip install --upgrade transformers"
    )
    return Finding("version-mismatch", message, fix, severity)


def unless_too_new(finding: Finding, saved_with: object) -> Finding:
    """For a file that is whole but makes no sense here. If a newer release saved it, that is the likelier cause."""
    if not is_newer(saved_with):
        return finding
    mismatch = too_new(finding.message, saved_with, finding.severity)
    return replace(mismatch, fix=f"{mismatch.fix}; if that doesn't help, {finding.fix}")


def translate_config(config: Any, is_newest: bool = False) -> list[Finding]:
    """Rewrite a config and its parts in place, as the installed release spells them. Returns what can't be.

    `is_newest`: it is spelled as the newest release would, though no release saved it.
    """
    saved_with = config.transformers_version
    problems: list[str] = []
    for part in parts_of(config):
        _translate_names(part)
        problems += _translate_rope(part)
        _translate_attn_factor(part)
        problems += translate_rope_scaling(part) if is_newest or is_newer(saved_with) else ()
        problems += _check_layer_types(part)
    return [too_new(problem, saved_with) for problem in problems]


def parts_of(config: Any) -> Iterator[Any]:
    """A config, and those inside it."""
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PretrainedConfig):
            yield from parts_of(value)


def _reads(config: Any, name: str) -> bool:
    """Whether the code of a config's class, or of one of its bases, knows a field."""
    return any(source_mentions(cls, name) for cls in type(config).__mro__ if cls is not object)


def _translate_names(config: Any) -> None:
    fields = vars(config)
    if isinstance(fields.get("text_config"), dict) and not source_mentions(type(config), "text_config"):  # once flat
        fields.update({name: value for name, value in fields.pop("text_config").items() if name != "model_type"})
    for name, value in list(fields.items()):
        if isinstance(value, list):  # JSON has no infinity, so transformers 5 writes it as an object
            fields[name] = [float(x["__float__"]) if isinstance(x, dict) and "__float__" in x else x for x in value]
        if (
            name.endswith("_token_id")
            and (older := f"{name.removesuffix('_id')}_index") in fields
            and not _reads(config, name)
        ):
            fields[older] = value
    if not TRANSFORMERS_5 and is_newer(config.transformers_version):
        # T5 scales its decoder's output only if its head is tied. transformers 5 calls every T5's head tied.
        if "scale_decoder_outputs" in fields:
            config.tie_word_embeddings = fields.pop("scale_decoder_outputs")
        elif config.model_type == "mt5":
            config.tie_word_embeddings = False


def _translate_rope(config: Any) -> Iterator[str]:
    """From transformers 5's `rope_parameters` to `rope_theta` and `rope_scaling`, for code that reads only those."""
    cls, fields = type(config), vars(config)
    follows_library = TRANSFORMERS_5 and (not is_own_code(cls) or extends_a_native_model(cls))
    if (
        not isinstance(fields.get("rope_parameters"), dict)
        or follows_library
        or source_mentions(cls, "rope_parameters")
    ):
        return
    parameters = dict(fields.pop("rope_parameters"))
    if any(isinstance(value, dict) for value in parameters.values()):
        kinds = list(parameters.values())
        if any(kind != kinds[0] for kind in kinds):
            yield "it can't give each kind of layer its own RoPE, as rope_parameters does."
        parameters = dict(kinds[0] or {})
    kind = parameters.pop("rope_type", None) or parameters.get("type") or "default"
    parameters.pop("type", None)
    for name, spellings in _ROPE_FIELDS.items():
        value = parameters.pop(name, None)
        known = [spelling for spelling in spellings if source_mentions(cls, spelling)]
        fields.update(dict.fromkeys(known, value) if value is not None else {})
        if not known and value not in (None, 1, 10_000):
            yield f"its {config.model_type} has no {name}, which rope_parameters sets to {value}."
    if (parameters or kind not in ("default", "axial")) and not fields.get("rope_scaling"):
        fields["rope_scaling"] = {"type": kind, "rope_type": kind, **parameters}
        if not source_mentions(cls, "rope_scaling"):
            yield f"its {config.model_type} can't scale RoPE, as rope_parameters does."


def _translate_attn_factor(config: Any) -> None:
    """vLLM's `attn_factor` multiplies YaRN's scale. transformers takes the product, as `attention_factor`."""
    rope = vars(config).get("rope_parameters") or vars(config).get("rope_scaling")
    if is_own_code(type(config)) or not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "yarn":
        return
    has_numbers = all(isinstance(rope.get(name), int | float) for name in ("attn_factor", "factor"))
    if has_numbers and not (rope.get("attention_factor") or rope.get("mscale")):
        rope["attention_factor"] = rope.pop("attn_factor") * (1 + 0.1 * math.log(max(rope["factor"], 1)))


def translate_rope_scaling(config: Any) -> Iterator[str]:
    """YaRN and LongRoPE have gained settings, which older releases pass over."""
    scaling = vars(config).get("rope_scaling")
    if TRANSFORMERS_5 or not isinstance(scaling, dict) or is_own_code(type(config)):
        return
    kind, original = scaling.get("rope_type", scaling.get("type")), scaling.get("original_max_position_embeddings")
    if kind == "longrope" and original:
        config.original_max_position_embeddings = original
    elif kind == "yarn":
        code = inspect.getsource(ROPE_INIT_FUNCTIONS[kind])
        if original and "original_max_position_embeddings" not in code:
            config.max_position_embeddings = original
        changed = {"truncate": scaling.get("truncate") is False, "mscale_all_dim": scaling.get("mscale_all_dim")}
        yield from (f"its YaRN has no {name}." for name, is_set in changed.items() if is_set and name not in code)


def _check_layer_types(config: Any) -> Iterator[str]:
    """Older releases work out from other fields which layers have a sliding window."""
    kinds = vars(config).get("layer_types")
    if not isinstance(kinds, list) or is_own_code(type(config)) or _reads(config, "layer_types"):
        return
    # Qwen2, which has the switch, applied its window only with flash_attn, or else to every layer.
    window = getattr(config, "sliding_window", None) and not hasattr(config, "use_sliding_window")
    hybrid = getattr(config, "cache_implementation", None) == "hybrid"
    period = getattr(config, "sliding_window_pattern", 2) if hybrid else len(kinds) + 1
    sliding = [bool(window and (layer + 1) % period) for layer in range(len(kinds))]
    if kinds != ["sliding_attention" if each else "full_attention" for each in sliding]:
        yield "it can't arrange the layers as layer_types does."

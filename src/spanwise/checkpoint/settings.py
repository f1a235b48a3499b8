"""Finds the settings of a config that can change answers, and that the model's code doesn't read."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from transformers import GenerationConfig, PretrainedConfig, modeling_rope_utils

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.newer import is_newer, parts_of, too_new
from spanwise.compat.own_code import is_own_code
from spanwise.findings import Finding, listing

# Configs carry all sorts of notes, so a field that nothing reads is usually harmless. These aren't, unless they are
# off or 1: other architectures compute with them, and no tensor shows that.
_COMPUTED_WITH = re.compile(
    r"(attn|final)_logit_softcapping|logit_scale|logits_scaling|(attention|embedding|residual|lm_head)_multiplier"
    r"|clip_qkv|alibi|swiglu_limit|partial_rotary_factor|rotary_pct|rope_ratio|rope_interleaved|no_rope_layers"
    r"|use_bidirectional_attention"
)
# In a newer release's file any field may be a new feature, unless one of its words is about something else: training,
# provenance, tokenizing, speculation or the choice of kernels.
_ABOUT_OTHER_THINGS = re.compile(
    r"(^|[_.])(\w*train\w*|\w*tun(e|ed|ing)|\w*drop\w*|init\w*|loss|lr|learning|aux|jitter|noise|freeze|frozen|gradient"
    r"|checkpoint\w*|recompute|optimizer|epochs?|seed|\w*version|unsloth|name|path|url|license|author|comment|notes?"
    r"|description|source|date|architectures?|model_type|auto_map|js|is_\w+_config|labels?|tasks?|dtype|quantization"
    r"|compression|cache|tokenizer|token_ids?|vocab|mtp|nextn|flash\w*|kernels?|fused?|implementation|parallel|tp|ep"
    r"|layer_types|max_window_layers|sliding_window|dual_chunk)($|[_.])"
)
# Or unless the tensors would show it, as they do a size or a bias, or a publisher's own code left it in a release.
_LEFT_OVER = re.compile(
    r"(?!.*(chunk|window|block|group))\w+_(size|dim|bias)|max_\w+_(len|length|tokens|embeddings)|n_(ctx|positions)"
    r"|output_past|position_embedding_type|directionality|ignore_index|(summary|pooler)_\w+|perceiver_config"
    r"|pixel_shuffle_factor|use_base_siglip|attn_output_gate|use_qk_norm|qk_norm_type|in_chans|n_shared_experts"
    r"|moe_layer_freq|attn_type_list|time_step_rank|experts_per_token|nope_layer_interval|for_llm_compressor"
    r"|vision_feature_layer|vision_soft_tokens_per_image|default_output_length|(image|video)_seq_length"
)
# Fields that a publisher sets to what transformers' code for that architecture always does.
_AS_RELEASED = {"topk_method": "noaux_tc", "norm_topk_prob": True, "output_gate_type": "swish"}
_ROPE_NOTES = re.compile(r"finetuned|mrope_\w+|interleaved|\w*max_position_embeddings|rope_theta|(rope_)?type")


def check_settings(checkpoint: Checkpoint, model: Any) -> Iterator[Finding]:
    """`model` is a skeleton. A model's own code is the authority on its config, so that isn't checked."""
    config, options = checkpoint.config, checkpoint.options
    if checkpoint.gguf:
        yield from checkpoint.gguf.check(options)
    if is_own_code(type(model)) or is_own_code(type(config)):
        return
    if (start := checkpoint.dual_chunk_start) and (options.requested_context or 0) > start:
        message = f"beyond {start:,} tokens the model needs dual chunk attention, which transformers doesn't have."
        yield options.unread(message, f"--context {start}")
    classes = {base for each in (*model.modules(), *parts_of(config)) for base in type(each).__mro__}
    words = frozenset().union(*(_words(cls.__module__) for cls in classes if ".models." in cls.__module__))
    unread = {name for part in (config, checkpoint.text_config) for name in _consequential(checkpoint, part, words)}
    fix = "use a runtime that has that feature, or take it out of config.json if the model wasn't trained with it"
    if getattr(config, "auto_map", None) and not options.trust_remote_code:
        fix = "read the model's own .py files, then pass --trust-remote-code"
    if is_newer(config.transformers_version):
        unread |= {name for part in parts_of(config) for name in _unknown(part, words)}
        fix = too_new("", config.transformers_version).fix
    if unread:
        message = f"transformers' {type(model).__name__} doesn't read {listing(sorted(unread), 6)} in the config."
        yield options.unread(f"{message} That can change the answers.", fix)


def _consequential(checkpoint: Checkpoint, config: Any, words: frozenset[str]) -> Iterator[str]:
    fields = {name: value for name, value in vars(config).items() if value and name not in words}
    yield from (name for name, value in fields.items() if _COMPUTED_WITH.fullmatch(name) and not _is_one(value))
    window, limit = fields.get("sliding_window"), checkpoint.context_limit
    if isinstance(window, int) and vars(config).get("use_sliding_window", True) and not (limit and window >= limit):
        yield "sliding_window"
    rope = vars(config).get("rope_parameters") or vars(config).get("rope_scaling")
    if isinstance(rope, dict):
        for parameters in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
            yield from _unread_in_rope(parameters, words)


def _unread_in_rope(parameters: dict[str, Any], words: frozenset[str]) -> Iterator[str]:
    is_scaled = (parameters.get("rope_type") or parameters.get("type") or "default") not in ("default", "mrope")
    if is_scaled and words.isdisjoint({"rope_scaling", "rope_parameters"}):
        yield "rope_scaling"
    known = words | _words(modeling_rope_utils.__name__) if is_scaled else words
    for name, value in parameters.items():
        is_read = name in known and (is_scaled or name != "factor")
        if value and not (is_read or _is_one(value) or _ROPE_NOTES.fullmatch(name)):
            yield f"RoPE's {name}"


def _unknown(config: Any, words: frozenset[str]) -> Iterator[str]:
    """A field that is unset or false is taken to leave its feature off."""
    known = words | _words(PretrainedConfig.__module__) | vars(GenerationConfig()).keys()
    for name, value in vars(config).items():
        is_harmless = name.startswith("_") or _ABOUT_OTHER_THINGS.search(name) or _LEFT_OVER.fullmatch(name)
        is_built_in = value == _AS_RELEASED.get(name) or (
            name in ("scoring_func", "hidden_act") and str(value) in words
        )
        if value and not (name in known or is_harmless or is_built_in):
            yield name


def _is_one(value: object) -> bool:
    return value == 1 and value is not True


@cache
def _words(module: str) -> frozenset[str]:
    """The identifiers in a module's source."""
    with suppress(OSError):
        return frozenset(re.findall(r"\w+", inspect.getsource(sys.modules[module])))
    return frozenset()

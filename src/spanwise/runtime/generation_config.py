"""What becomes of each field of a model's `GenerationConfig` in the engine: it is applied, overruled or refused."""

from copy import copy
from typing import Any

from transformers import GenerationConfig

from spanwise.checkpoint.model import Checkpoint
from spanwise.config import LoadOptions
from spanwise.findings import Finding

# Each of these mappings gives the value that turns a field off.

# transformers' logits processors apply these after the temperature.
LATE_PROCESSED: dict[str, Any] = {
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "watermarking_config": None,
}
PROCESSED: dict[str, Any] = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "min_length": 0,
    "min_new_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "remove_invalid_values": False,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": None,
    **LATE_PROCESSED,
}
BEAM_SEARCH: dict[str, Any] = {
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "renormalize_logits": False,  # changes only the scores by which beams are compared
}
# The sampler and the sequence apply these themselves.
_BUILT_IN: dict[str, Any] = {"suppress_tokens": None, "stop_strings": None, "max_time": None}
# They choose how `generate()` gets its tokens, or what it returns beside them.
_SAME_TOKENS: dict[str, Any] = {
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "output_logits"), False),
    **dict.fromkeys(("return_dict_in_generate", "is_assistant", "use_mtp", "low_memory"), False),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size")),
    "num_return_sequences": 1,
}
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "forced_decoder_ids")),
    "assistant_ensemble_weight": None,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "token_healing": False,
}
_OFF = PROCESSED | BEAM_SEARCH | _BUILT_IN | _SAME_TOKENS | _REFUSED
# The fields that need no turning off.
_OTHERS = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),  # the defaults of a request
    *("max_length", "max_new_tokens"),  # a request has its own limit
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    "guidance_scale",  # `generate()` applies it with a second forward pass, for which the model isn't batched
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "speculation_type"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
    *("generation_kwargs", "transformers_version"),
}
# The fields that are refused only where they select this way of decoding.
_MODES = {
    "penalty_alpha": "contrastive_search",
    "dola_layers": "dola_generation",
    "num_beam_groups": "group_beam_search",
    "diversity_penalty": "group_beam_search",
    "assistant_ensemble_weight": "assisted_generation",
}
_DEFAULTS = {name: value for name, value in vars(GenerationConfig()).items() if not name.startswith("_")}
_UNCLASSIFIED = {name: value for name, value in _DEFAULTS.items() if name not in _OFF and name not in _OTHERS}


def in_force(config: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Those of `fields` that `config` turns on, with their values."""
    values = {name: getattr(config, name, None) for name in fields}
    return {name: value for name, value in values.items() if value not in (None, fields[name], [], {})}


def has_beams(config: Any) -> bool:
    return (getattr(config, "num_beams", None) or 1) > 1


def plain_decoding(model: Any) -> dict[str, Any]:
    """Arguments with which the model's `generate()` takes the likeliest token, whatever its generation config says.

    They name no more than is needed, because a model's own code may pass some fields itself.
    """
    arguments: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    for config in _configs_of(model):
        turned_on = (name for name in _OFF.keys() & _DEFAULTS if getattr(config, name, None) not in (None, _OFF[name]))
        arguments |= {name: _OFF[name] for name in turned_on}
        if config.cache_implementation == "quantized":
            arguments["cache_implementation"] = None
    return arguments


def merge_inner_config(model: Any) -> None:
    """A model that hands `generate()` on to a language model inside it gets that one's settings too."""
    for inner in _configs_of(model)[1:]:
        own = in_force(model.generation_config, _OFF)
        vars(model.generation_config).update(in_force(inner, _OFF) | own)


def stored_config(checkpoint: Checkpoint) -> GenerationConfig:
    """The checkpoint's generation_config.json, for a check before the weights are read."""
    config = GenerationConfig()
    if "generation_config" not in checkpoint.options.from_pretrained:
        stored = checkpoint.gguf.generation if checkpoint.gguf else checkpoint.source.json("generation_config.json")
        vars(config).update(stored or {})
    return config


def check_fields(config: Any, options: LoadOptions) -> list[Finding]:
    """A finding for each field that would change `generate()`'s tokens, and that the engine can't apply."""
    refused = in_force(config, _UNCLASSIFIED | {name: off for name, off in _REFUSED.items() if name in _DEFAULTS})
    if getattr(config, "cache_implementation", None) == "quantized":
        refused["cache_implementation"] = "quantized"
    findings = [
        unapplied(name, "the engine can't apply that", options)
        for name in refused
        if name not in _MODES or _MODES[name] == _mode_of(config)
    ]
    too_new = [name for name in in_force(config, PROCESSED) if name not in _DEFAULTS]
    return findings + [unapplied(name, "this release of transformers can't apply that", options) for name in too_new]


def unapplied(name: str, reason: str, options: LoadOptions) -> Finding:
    fix = f"remove {name} from the model's generation_config.json, or from its config.json if it is there"
    return options.unread(f"the model's generation config sets {name}, and {reason}.", fix)


def _mode_of(config: Any) -> str:
    config = copy(config)
    config.top_k = 50 if config.top_k is None else config.top_k  # as in `generate()`
    return config.get_generation_mode().value


def _configs_of(model: Any) -> list[Any]:
    owners = model, getattr(model, "language_model", None)
    return [config for owner in owners if (config := getattr(owner, "generation_config", None))]

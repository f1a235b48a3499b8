"""Parameters of other servers that Spanwise doesn't apply, and the values at which they ask for nothing."""

from collections.abc import Callable
from typing import Any

# They are about routing, speed, logs or a stream's pace, and change nothing about the answer.
_HARMLESS = {
    *("priority", "session_id", "stream_interval", "guided_decoding_backend", "spaces_between_special_tokens"),  # vLLM
    *("rid", "custom_labels", "stream_reasoning", "routed_dp_rank", "data_parallel_rank"),  # SGLang
    *("id_slot", "n_cache_reuse", "backend_sampling", "verbose", "return_progress", "sse_ping_interval"),  # llama.cpp
    *("reasoning_control", "t_max_prompt_ms", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
    *("provider", "route", "usage", "reasoning.summary", "api_type", "api_server", "max_tokens_second"),
    # A prompt is never cut without `truncation`: one that is too long is refused.
    *("n_keep", "n_discard", "num_ctx", "truncation_length"),
}
# By the switch that they depend on. That is refused unless it is off, so any value of theirs will do.
_DEPENDENTS = {
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    "xtc_probability": ("xtc_threshold",),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "dynatemp_range": ("dynatemp_exponent",),
    "dynamic_temperature": ("dynatemp_low", "dynatemp_high"),
    "adaptive_target": ("adaptive_decay",),
    "smoothing_factor": ("smoothing_curve",),
    "guidance_scale": ("negative_prompt",),
    "use_beam_search": ("length_penalty", "early_stopping"),
    "truncate_prompt_tokens": ("truncation_side",),
    "return_routed_experts": ("routed_experts_start_len", "routed_experts_prompt_start"),
    "return_sampling_mask": ("sampling_logprobs_mode", "return_flat_raw_sampling_mask_b64"),
    "return_flat_raw_output_top_logprobs": ("return_flat_raw_top_logprobs_b64",),
}
_ANY_VALUE = _HARMLESS.union(*_DEPENDENTS.values())
# Off when they are false, zero or empty.
_SWITCHES = {
    *("echo", "suffix", "add_special_tokens", "parse_special", "prompt_embeds", "input_ids"),
    *("use_beam_search", "bad_words", "logprob_token_ids", "documents", "chat_template", "watermarking"),  # vLLM
    *("media_io_kwargs", "mm_processor_kwargs", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
    *("repetition_detection", "guided_whitespace_pattern", "logits_processors", "return_tokens_as_token_ids"),
    *("return_token_ids", "return_token_offsets", "return_prompt_text", "return_weight_versions"),
    "return_token_strs",
    *("stop_regex", "lora_path", "session_params", "custom_params", "custom_logit_processor", "extra_key"),  # SGLang
    *("watermark", "images_config", "video_config", "use_audio_in_video", "return_hidden_states"),
    *("return_routed_experts", "return_cached_tokens_details", "return_spec_tokens_details", "return_meta_info"),
    *("return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_sampling_mask"),
    *("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"),
    *("dry_multiplier", "xtc_probability", "mirostat", "dynatemp_range", "n_indent", "lora"),  # llama.cpp
    *("grammar_lazy", "grammar_triggers", "preserved_tokens", "post_sampling_probs", "return_tokens"),
    *("response_fields", "reasoning_budget_message", "generation_prompt", "samplers", "n_probs"),
    *("mirostat_mode", "dynamic_temperature", "smoothing_factor", "skew", "top_a", "penalty_alpha"),  # SillyTavern
    *("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "min_length", "ban_eos_token", "custom_token_bans"),
    *("banned_strings", "transforms", "plugins", "models", "tools", "functions"),
}
_OFF_AT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("typical_p", "typ_p", "typical", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("min_keep", "rep_pen_slope"), (0, 1)),
    **dict.fromkeys(("parallel_tool_calls", "include_reasoning", "parse_tool_calls", "add_bos_token"), (True,)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "mm_payload": ("tensors",),
}
# Numbers that are off within a range, or beside another parameter. Each test gets the number and the request.
_OFF_IF: dict[str, Callable[[float, Any], bool]] = {
    **dict.fromkeys(("top_n_sigma", "nsigma", "t_max_predict_ms"), lambda value, _: value <= 0),
    **dict.fromkeys(
        ("rep_pen_range", "repetition_penalty_range"), lambda value, body: value in (0, body.repeat_last_n)
    ),
    "adaptive_target": lambda value, _: value < 0,
    "dry_multiplier": lambda _, body: body.model_extra.get("dry_penalty_last_n") == 0,
    "xtc_probability": lambda _, body: (
        isinstance(least := body.model_extra.get("xtc_threshold"), float) and least > 0.5
    ),
    "do_sample": lambda value, body: body.temperature is not None and value == (body.temperature > 0),
}


def asks_for_nothing(name: str, value: Any, request: Any) -> bool:
    """Whether a completion's answer is the same without this parameter."""
    if name in _ANY_VALUE or (name in _SWITCHES and not value) or value in _OFF_AT.get(name, ()):
        return True
    return name in _OFF_IF and isinstance(value, int | float) and _OFF_IF[name](value, request)

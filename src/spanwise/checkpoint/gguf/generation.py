"""What a GGUF file has in place of generation_config.json: its end tokens, and the defaults for sampling."""

from collections.abc import Iterator, Mapping
from typing import Any

from spanwise.checkpoint.gguf.vocabulary import Vocabulary
from spanwise.config import LoadOptions
from spanwise.findings import Finding

_PREFIX = "general.sampling."
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Keys that matter only while another is on.
_SWITCHES = {"mirostat_tau": "mirostat", "mirostat_eta": "mirostat", "xtc_threshold": "xtc_probability"}


def generation_settings(metadata: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Fields of a `GenerationConfig`. No tokenizer is built for them."""
    vocabulary = Vocabulary(metadata, name)
    suppressed = [each for each in vocabulary.array("suppress_tokens", int) if 0 <= each < len(vocabulary.tokens)]
    tokens = {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_tokens or None,
        "pad_token_id": vocabulary.id_of("padding"),
        "suppress_tokens": suppressed or None,
    }
    return {field: value for field, value in tokens.items() if value is not None} | _sampling(metadata)


def check_sampling(metadata: Mapping[str, Any], name: str, options: LoadOptions) -> Iterator[Finding]:
    """A finding for each default that is on, and that a `GenerationConfig` has no field for."""
    stated = _stated(metadata)
    for key, value in stated.items():
        if key == "penalty_last_n":
            is_on = value != -1 and stated.get("penalty_repeat", 1) != 1
        else:
            is_on = bool(value) and key not in _SWITCHES and not (key in _FIELDS and isinstance(value, int | float))
        if is_on:
            yield options.unread(f"{name} sets {_PREFIX}{key}, which can't be a model's default here.")


def _stated(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}


def _sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`do_sample` isn't stored. A model that says how to sample is sampled, as by llama.cpp."""
    settings = {
        _FIELDS[key]: max(int(value), 0) if key == "top_k" else float(f"{value:.6g}")  # 0.95 was stored as 0.949999988
        for key, value in _stated(metadata).items()
        if key in _FIELDS and isinstance(value, int | float)
    }
    penalty = {field: value for field, value in settings.items() if field == "repetition_penalty"}
    return settings | {"do_sample": True} if settings != penalty and settings.get("temperature", 1) > 0 else penalty

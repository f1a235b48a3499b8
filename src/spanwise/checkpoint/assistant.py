"""Recognises an assistant, such as Gemma 4's: a draft model that reads its target's KV cache and last hidden state."""

from typing import Any

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import refusal


def is_assistant(checkpoint: Checkpoint) -> bool:
    """None of its layers has keys or values of its own."""
    return set(getattr(checkpoint.text_config, "kv_sharing_modes", None) or ()) == {"reuse"}


def shared_layers(text_config: Any) -> dict[str, int]:
    """By type of attention, the layer of a target whose keys and values its assistant reads."""
    modes = getattr(text_config, "kv_sharing_modes", None) or ()
    return {text_config.layer_types[layer]: layer for layer, mode in enumerate(modes) if mode == "store"}


def require_standalone(checkpoint: Checkpoint) -> None:
    if is_assistant(checkpoint):
        message = f"{checkpoint.name} is an assistant: it drafts tokens for another model, and can't answer by itself."
        raise refusal("model-unsupported", message, f"name that model, with --speculate {checkpoint.name}")


def require_its_target(target: Checkpoint, assistant: Checkpoint) -> None:
    if why := _mismatch(target.text_config, assistant.text_config, assistant.config.backbone_hidden_size):
        message = f"{assistant.name} is the assistant of another model than {target.name}, which {why}."
        raise refusal("speculation", message, "the assistant that was released with this model, if there is one")


def _mismatch(target: Any, assistant: Any, hidden_size: int) -> str | None:
    if not (shared := shared_layers(target)):
        return "shares no keys and values with an assistant"
    if target.hidden_size != hidden_size:
        return f"has a hidden size of {target.hidden_size:,}, not {hidden_size:,}"
    if target.vocab_size != assistant.vocab_size:
        return f"has a vocabulary of {target.vocab_size:,} tokens, not {assistant.vocab_size:,}"
    for layer, kind in enumerate(assistant.layer_types):
        own, needed = _kv_heads(target, shared[kind]) if kind in shared else "no layer", _kv_heads(assistant, layer)
        if own != needed:
            return f"has {own} for {kind}, not {needed}"
    return None


def _kv_heads(config: Any, layer: int) -> str:
    sizes = config.per_layer_config[layer]
    return f"{sizes.num_key_value_heads} KV heads of size {sizes.head_dim}"

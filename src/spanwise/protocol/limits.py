"""Refuses a prompt that is too large for a model, before any work is spent on it."""

from collections.abc import Sequence

from spanwise.engine.events import ModelInfo
from spanwise.findings import refusal

_MAX_CHARACTERS_PER_TOKEN = 64


def check_length(characters: int, model: ModelInfo) -> None:
    """Refuse a text too long for the context under any tokenizer, without tokenizing it."""
    if characters > _MAX_CHARACTERS_PER_TOKEN * model.served_context:
        message = f"the prompt has {characters:,} characters, and the context holds {model.served_context:,} tokens."
        raise refusal("context-overflow", message)


def check_images(urls: Sequence[str], model: ModelInfo) -> None:
    if urls and not model.max_images:
        raise refusal("image", f"this model takes no images, and the prompt has one: {urls[0].partition(',')[0][:200]}")
    if (count := len(urls)) > model.max_images:
        raise refusal("image", f"the prompt has {count} images, and the limit is {model.max_images}.", "raise --images")

"""Refuses a prompt that is too large for a model, before any work is spent on it."""

from spanwise.engine.events import ModelInfo
from spanwise.findings import refusal

_MAX_CHARACTERS_PER_TOKEN = 64


def check_length(characters: int, model: ModelInfo) -> None:
    """Refuse a text too long for the context under any tokenizer, without tokenizing it."""
    if characters > _MAX_CHARACTERS_PER_TOKEN * model.served_context:
        message = f"the prompt has {characters:,} characters, and the context holds {model.served_context:,} tokens."
        raise refusal("context-overflow", message)


def check_image_count(count: int, model: ModelInfo) -> None:
    if count and not model.max_images:
        raise refusal("image", "this model takes no images.")
    if count > model.max_images:
        raise refusal("image", f"the prompt has {count} images, and the limit is {model.max_images}.", "raise --images")

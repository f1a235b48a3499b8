"""Lets the engine call a model's own `generate()` as it calls transformers', with all of a processor's outputs."""

from typing import Any

from spanwise.compat.legacy.classes import parameters_of
from spanwise.compat.own_code import is_own_code
from spanwise.utils.override import Override


def fit_generate(model: Any, tokenizer: Any, processor_outputs: set[str]) -> None:
    """One that wraps a language model may want the tokenizer, and hands on any input that it doesn't name."""
    generate = model.generate
    named = parameters_of(generate).keys() if is_own_code(type(model)) else set()
    if {"tokenizer", "pixel_values"} <= named:
        unnamed = processor_outputs - named - {"attention_mask"}

        def fitted(**inputs: Any) -> Any:
            kept = {name: value for name, value in inputs.items() if name not in unnamed}
            return generate(tokenizer=tokenizer, **kept)

        Override(model, "generate", fitted)

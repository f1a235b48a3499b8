"""Prompts for vision models that come with no processor, recognised by what their code has."""

from typing import Any

from spanwise.compat.families.cogvlm import CogVlm
from spanwise.compat.families.family import Family
from spanwise.compat.families.internvl import InternVl


def family_of(model_class: Any, config: Any, tokenizer: Any, max_tiles: int | None) -> Family | None:
    if hasattr(model_class, "build_conversation_input_ids"):
        return CogVlm(model_class, config, tokenizer)
    if hasattr(model_class, "extract_feature") and hasattr(config, "template"):
        return InternVl(model_class, config, tokenizer, max_tiles)
    return None

"""CogVLM and CogVLM2: one picture, no system role, and a prompt that the model's own code builds."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from spanwise.compat.families.family import Family, Turn


class CogVlm(Family):
    max_images = 1

    def __init__(self, model_class: Any, config: Any, tokenizer: Any) -> None:
        self._build, self._config, self._tokenizer = model_class.build_conversation_input_ids, config, tokenizer

    def encode(self, system: str | None, turns: Sequence[Turn]) -> dict[str, Any]:
        texts = [turn.text for turn in turns]
        if system:
            texts[0] = f"{system}\n\n{texts[0]}"
        images = [image for turn in turns for image in turn.images]
        built = self._build(
            SimpleNamespace(config=self._config),  # all that it reads of the model
            self._tokenizer,
            query=texts[-1],
            history=list(zip(texts[::2], texts[1::2], strict=False)),
            images=images or None,
        )
        inputs = {name: built[name][None] for name in ("input_ids", "token_type_ids", "attention_mask")}
        return inputs | {name: [built[name]] for name in ("images", "cross_images") if built.get(name)}

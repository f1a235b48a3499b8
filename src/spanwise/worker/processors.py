"""transformers' logits processors, for the settings of a generation config that the batched sampler doesn't have."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from spanwise.config import LoadOptions
from spanwise.findings import Finding, summary
from spanwise.runtime.generation_config import PROCESSED, in_force, plain_decoding, unapplied
from spanwise.runtime.recording import ORDINARY_TOKEN, language_model_of


class Processors:
    """Those that `generate()` would make for one sequence. The model builds them, since it may have its own."""

    def __init__(self, model: Any, config: Any, arguments: dict[str, Any], prompt: Sequence[int]) -> None:
        """`arguments` are those of `generate()`, with `max_new_tokens`."""
        self._model, self._config, self._prompt = language_model_of(model), copy(config), list(prompt)
        vars(self._config).update(plain_decoding(model) | arguments, guidance_scale=None)
        self.new_tokens = list(prompt)  # those that the processors haven't seen yet
        self._ids: Tensor | None = None
        self._early, self._late = list[Any](), list[Any]()

    def apply_early(self, scores: Tensor) -> None:
        """Apply those before the temperature to a row, in place."""
        ids = torch.tensor([self.new_tokens], dtype=torch.long, device="cpu").to(scores.device, non_blocking=True)
        if self._ids is None:
            self._build(ids)
        self._ids, self.new_tokens = ids if self._ids is None else torch.cat([self._ids, ids], dim=1), []
        self._apply(self._early, scores.nan_to_num_(posinf=0, neginf=-math.inf))  # the sampler reports such logits

    def apply_late(self, scores: Tensor) -> None:
        """Then apply the others."""
        self._apply(self._late, scores)

    def _apply(self, processors: list[Any], scores: Tensor) -> None:
        for processor in processors:
            scores.copy_(processor(self._ids, scores[None])[0])

    def _build(self, ids: Tensor) -> None:
        config, length, device = self._config, ids.shape[1], ids.device
        config.max_length = length + config.max_new_tokens
        config.min_length = config.min_length if config.min_new_tokens is None else 0
        end = config.eos_token_id
        config._eos_token_tensor = None if end is None else torch.tensor(end, device=device).reshape(-1)
        prompt = torch.tensor([self._prompt], device=device)

        def build(**changes: Any) -> list[Any]:
            vars(changed := copy(config)).update(changes)
            return list(self._model._get_logits_processor(changed, length, prompt, None, LogitsProcessorList(), device))

        self._early = build(do_sample=False, watermarking_config=None)
        self._late = build()[len(self._early) :]


def drop_invalid(model: Any, vocabulary: int, options: LoadOptions) -> Iterator[Finding]:
    """Try each processor of the model's generation config, and turn off those that would fail every request."""
    config = model.generation_config
    for name, value in in_force(config, PROCESSED).items():
        arguments = {name: value, "do_sample": True, "max_new_tokens": 1, "eos_token_id": config.eos_token_id}
        processors = Processors(model, GenerationConfig(), arguments, [ORDINARY_TOKEN])
        scores = torch.zeros(vocabulary, device="cpu")
        try:
            processors.apply_early(scores)
            processors.apply_late(scores)
        except Exception as error:  # a bad value fails in any way
            setattr(config, name, PROCESSED[name])
            yield unapplied(name, f"transformers can't apply its value ({summary(error)})", options)

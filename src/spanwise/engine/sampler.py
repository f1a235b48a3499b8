"""Samples one sequence's tokens: penalties and bias, then temperature, top-k, top-p and min-p."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from spanwise.config import SamplingParams


class Sampler:
    def __init__(self, params: SamplingParams, generation_config: Any, prompt: Sequence[int]) -> None:
        def setting(name: str, default: Any) -> Any:
            choices = getattr(params, name), getattr(generation_config, name, None), default
            return next(choice for choice in choices if choice is not None)

        sets_sampling = any(getattr(params, name) is not None for name in ("temperature", "top_p", "top_k", "min_p"))
        samples = sets_sampling or getattr(generation_config, "do_sample", False)
        self._temperature = setting("temperature", 1.0) if samples else 0.0
        self._top_k, self._top_p, self._min_p = setting("top_k", 0), setting("top_p", 1.0), setting("min_p", 0.0)
        self._repetition = setting("repetition_penalty", 1.0)
        self._params, self._prompt = params, set(prompt)
        self._generated: Counter[int] = Counter()
        self._generator: torch.Generator | None = None

    @property
    def is_plain_greedy(self) -> bool:
        """Whether sampling is just an argmax of the logits, which can be taken for a whole batch at once."""
        params = self._params
        adjusts = params.logit_bias or params.presence_penalty or params.frequency_penalty or self._repetition != 1
        return self._temperature < 1e-5 and not adjusts

    def sample(self, logits: torch.Tensor) -> int:
        scores = self._adjusted(logits.to(torch.float32, copy=True))
        token = int(scores.argmax() if self._temperature < 1e-5 else self._multinomial(scores / self._temperature))
        self._generated[token] += 1
        return token

    def _adjusted(self, scores: torch.Tensor) -> torch.Tensor:
        params = self._params
        if self._repetition != 1:
            seen = [token for token in self._prompt | self._generated.keys() if token < len(scores)]
            scores[seen] = torch.where(
                scores[seen] < 0, scores[seen] * self._repetition, scores[seen] / self._repetition
            )
        shifts = {token: bias for token, bias in params.logit_bias.items() if token < len(scores)}
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._generated.items():
                shifts[token] = shifts.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        if shifts:
            scores[list(shifts)] += scores.new_tensor(list(shifts.values()))
        return scores

    def _multinomial(self, scores: torch.Tensor) -> torch.Tensor:
        """Draw from this sequence's own generator, so that a seed gives one answer whatever else is in the batch."""
        if self._generator is None:
            self._generator = torch.Generator(scores.device)
            self._generator.seed() if self._params.seed is None else self._generator.manual_seed(self._params.seed)
        if 0 < self._top_k < len(scores):
            scores = scores.masked_fill(scores < scores.topk(self._top_k).values[-1], -math.inf)
        probabilities = scores.softmax(0)
        if self._top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            beyond = ranked.cumsum(0) - ranked >= self._top_p
            beyond[0] = False
            probabilities = probabilities.scatter(0, order, ranked.masked_fill(beyond, 0))
        if self._min_p:
            probabilities = probabilities.masked_fill(probabilities < self._min_p * probabilities.max(), 0)
        return torch.multinomial(probabilities, 1, generator=self._generator)

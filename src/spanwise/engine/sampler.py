"""Chooses one answer's tokens from its logits."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from spanwise.engine.messages import Sampling


class Sampler:
    def __init__(self, asked: Sampling, model_settings: Any, prompt: Sequence[int]) -> None:
        def setting(name: str, default: Any) -> Any:
            choices = getattr(asked, name), getattr(model_settings, name, None), default
            return next(choice for choice in choices if choice is not None)

        shaped = any(getattr(asked, name) is not None for name in ("temperature", "top_p", "top_k", "min_p"))
        samples = shaped or getattr(model_settings, "do_sample", False)
        self._temperature = setting("temperature", 1.0) if samples else 0.0
        self._top_k, self._top_p, self._min_p = setting("top_k", 0), setting("top_p", 1.0), setting("min_p", 0.0)
        self._repetition = setting("repetition_penalty", 1.0)
        self._asked, self._prompt = asked, set(prompt)
        self._written: Counter[int] = Counter()
        self._generator: torch.Generator | None = None

    @property
    def takes_the_likeliest(self) -> bool:
        """Whether the choice is a plain argmax, which a whole batch can have at once."""
        asked = self._asked
        adjusts = asked.logit_bias or asked.presence_penalty or asked.frequency_penalty or self._repetition != 1
        return self._temperature < 1e-5 and not adjusts

    def choose(self, logits: torch.Tensor) -> int:
        scores = self._adjusted(logits.to(torch.float32, copy=True))
        token = int(scores.argmax() if self._temperature < 1e-5 else self._draw(scores / self._temperature))
        self._written[token] += 1
        return token

    def _adjusted(self, scores: torch.Tensor) -> torch.Tensor:
        asked = self._asked
        if self._repetition != 1:
            seen = [token for token in self._prompt | self._written.keys() if token < len(scores)]
            scores[seen] = torch.where(
                scores[seen] < 0, scores[seen] * self._repetition, scores[seen] / self._repetition
            )
        shifts = {token: bias for token, bias in asked.logit_bias.items() if token < len(scores)}
        if asked.presence_penalty or asked.frequency_penalty:
            for token, count in self._written.items():
                shifts[token] = shifts.get(token, 0) - asked.presence_penalty - asked.frequency_penalty * count
        if shifts:
            scores[list(shifts)] += scores.new_tensor(list(shifts.values()))
        return scores

    def _draw(self, scores: torch.Tensor) -> torch.Tensor:
        """From its own generator, so that a seed gives one answer whatever else is in the batch."""
        if self._generator is None:
            self._generator = torch.Generator(scores.device)
            self._generator.seed() if self._asked.seed is None else self._generator.manual_seed(self._asked.seed)
        if 0 < self._top_k < len(scores):
            scores = scores.masked_fill(scores < scores.topk(self._top_k).values[-1], -math.inf)
        chances = scores.softmax(0)
        if self._top_p < 1:
            ranked, order = chances.sort(descending=True)
            beyond = ranked.cumsum(0) - ranked >= self._top_p
            beyond[0] = False
            chances = chances.scatter(0, order, ranked.masked_fill(beyond, 0))
        if self._min_p:
            chances = chances.masked_fill(chances < self._min_p * chances.max(), 0)
        return torch.multinomial(chances, 1, generator=self._generator)

"""Samples a batch's next tokens on the logits' device: penalties and bias, then temperature, top-k, top-p and min-p."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.config import SamplingParams

_UNAPPLIED = (
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_length", "exponential_decay_length_penalty"),
)
_GREEDY_BELOW = 1e-5
_MIN_LOGPROB = -9999.0  # JSON has no -inf
_LOGITS_AT_ONCE = 2**21  # sorting takes about 30 bytes for each, so a large batch is sampled in slices


def unapplied_settings(generation_config: Any) -> list[str]:
    """Those of a model's settings that change what `generate()` chooses, and that sampling here doesn't know."""
    return [name for name in _UNAPPLIED if getattr(generation_config, name, None)]


class SamplingState:
    """One sequence's settings, with the model's defaults filled in, and what its penalties count."""

    def __init__(self, params: SamplingParams, generation_config: Any, prompt: Sequence[int]) -> None:
        def setting(name: str, default: Any) -> Any:
            choices = getattr(params, name), getattr(generation_config, name, None), default
            return next(choice for choice in choices if choice is not None)

        sets_sampling = any(getattr(params, name) is not None for name in ("temperature", "top_p", "top_k", "min_p"))
        samples = sets_sampling or getattr(generation_config, "do_sample", False)
        self.params, self.temperature = params, setting("temperature", 1.0) if samples else 0.0
        self.top_k, self.top_p, self.min_p = setting("top_k", 0), setting("top_p", 1.0), setting("min_p", 0.0)
        self.repetition_penalty = setting("repetition_penalty", 1.0)
        self._suppressed = dict.fromkeys(getattr(generation_config, "suppress_tokens", None) or (), -math.inf)
        self.generated: Counter[int] = Counter()
        self._prompt = np.unique(np.asarray(prompt, np.int64))
        self._generator: torch.Generator | None = None

    def repeats(self) -> np.ndarray:
        """The tokens that the repetition penalty falls on. One may be there twice."""
        if self.repetition_penalty == 1:
            return self._prompt[:0]
        return np.concatenate([self._prompt, np.fromiter(self.generated, self._prompt.dtype)])

    def shifts(self) -> dict[int, float]:
        """What the bias, the presence and frequency penalties, and the model's ban on a token add to its logit."""
        params, shifts = self.params, {**self.params.logit_bias, **self._suppressed}
        for token, count in self.generated.items() if params.presence_penalty or params.frequency_penalty else ():
            shifts[token] = shifts.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        return shifts

    def generator(self, device: torch.device) -> torch.Generator | None:
        """Its own, if it has a seed, so that the seed gives one answer whatever else is in the batch."""
        if self._generator is None and self.params.seed is not None:
            self._generator = torch.Generator(device).manual_seed(self.params.seed)
        return self._generator


@dataclass(frozen=True)
class Sample:
    """A token. If they were asked for, the log probabilities are the model's own, before penalties and temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


def sample(logits: Tensor, states: Sequence[SamplingState]) -> list[Sample | None]:
    """A token for each row of `logits`, in one download. None for a row whose highest logit is infinite or NaN."""
    wanted = [state.params.logprobs for state in states if state.params.logprobs is not None]
    width = min(max(wanted), logits.shape[1]) if wanted else None
    rows = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
    parts = [_sample_slice(logits[at : at + rows], states[at : at + rows], width) for at in range(0, len(states), rows)]
    return [_unpack(row, state) for row, state in zip(torch.cat(parts).tolist(), states, strict=True)]


def probabilities(scores: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """After temperature, top-k, top-p and min-p, in that order. A row's needn't add up to 1."""
    vocabulary = scores.shape[1]
    limits = [state.top_k if state.top_k < vocabulary else 0 for state in states]
    settings = [[state.temperature, state.top_p, state.min_p] for state in states]
    temperature, top_p, min_p = scores.new_tensor(settings).split(1, dim=1)
    scores = scores / temperature
    if any(limits):
        top_k = torch.tensor(limits, device=scores.device)[:, None]
        lowest = scores.topk(max(limits)).values.gather(1, (top_k - 1).clamp(min=0))
        scores.masked_fill_((scores < lowest) & (top_k > 0), -math.inf)
    shares = scores.softmax(1)
    if any(state.top_p < 1 for state in states):
        ranked, order = shares.sort(descending=True, stable=True)
        beyond = (ranked.cumsum(1) - ranked >= top_p) & (top_p < 1)
        beyond[:, 0] = False
        shares.scatter_(1, order, ranked.masked_fill_(beyond, 0))
    if any(state.min_p for state in states):
        shares.masked_fill_(shares < min_p * shares.amax(1, keepdim=True), 0)
    return shares


def penalized(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """A copy in float32, with the repetition penalty, and then the bias and the other penalties."""
    scores = logits.to(torch.float32, copy=True)
    if where := _indices([state.repeats() for state in states], scores):
        penalty, seen = scores.new_tensor([state.repetition_penalty for state in states])[where[0]], scores[where]
        scores[where] = torch.where(seen < 0, seen * penalty, seen / penalty)
    shifts = [{token: by for token, by in state.shifts().items() if token < scores.shape[1]} for state in states]
    if where := _indices([np.fromiter(each, np.int64) for each in shifts], scores):
        scores[where] += scores.new_tensor([by for each in shifts for by in each.values()])
    return scores


def _indices(tokens_by_row: list[np.ndarray], scores: Tensor) -> tuple[Tensor, ...]:
    """The rows and columns of these tokens in `scores`, or nothing. A picture's placeholder may have no column."""
    rows = np.repeat(np.arange(len(tokens_by_row)), [len(tokens) for tokens in tokens_by_row])
    pairs = np.stack([rows, np.concatenate(tokens_by_row)])
    pairs = pairs[:, pairs[1] < scores.shape[1]]
    return torch.from_numpy(pairs).to(scores.device).unbind() if pairs.size else ()


def _sample_slice(logits: Tensor, states: Sequence[SamplingState], width: int | None) -> Tensor:
    """Each row's token, or -1. With `width`, its log probability follows, then the likeliest tokens, then theirs."""
    scores = penalized(logits, states)
    tokens = scores.argmax(1)
    if rows := [row for row, state in enumerate(states) if state.temperature >= _GREEDY_BELOW]:
        index, drawing = torch.tensor(rows, device=scores.device), [states[row] for row in rows]
        tokens[index] = _draw(probabilities(scores[index], drawing), drawing)
    columns = [tokens.where(logits.amax(1).isfinite(), -1)[:, None]]
    if width is not None:
        logprobs = logits.float().log_softmax(1).clamp(min=_MIN_LOGPROB)
        values, others = logprobs.topk(width)
        columns += [logprobs.gather(1, tokens[:, None]), others, values]
    return torch.cat([column.double() for column in columns], dim=1)


def _draw(shares: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """The exponential race that `torch.multinomial` runs, without its device-side assert on a row of NaN."""
    noise, generators = torch.empty_like(shares), [state.generator(shares.device) for state in states]
    if None in generators:
        noise.exponential_()
    for row, generator in zip(noise, generators, strict=True):
        if generator:
            row.exponential_(generator=generator)
    return shares.div_(noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(1)


def _unpack(row: list[float], state: SamplingState) -> Sample | None:
    if row[0] < 0:
        return None
    if state.params.logprobs is None:
        return Sample(int(row[0]))
    token, logprob, *likeliest = row
    others, values = likeliest[: len(likeliest) // 2], likeliest[len(likeliest) // 2 :]
    return Sample(int(token), logprob, tuple(zip(map(int, others), values, strict=True))[: state.params.logprobs])

"""Draws a token for each row of scores: temperature, top-k, top-p and min-p, in that order. No op waits for a GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

GREEDY_BELOW = 1e-5
_LOGITS_AT_ONCE = 2**21  # sorting takes about 30 bytes for each, so a large batch is sampled in slices


class Filters(NamedTuple):
    """Those that some row uses. Leaving the others out only saves time."""

    top_k: int  # the highest
    top_p: bool
    min_p: bool


Draw = Callable[[Tensor, Tensor, Tensor, Filters], Tensor]


def rows_at_once(vocabulary: int) -> int:
    return max(_LOGITS_AT_ONCE // vocabulary, 1)


def draw(scores: Tensor, settings: Tensor, noise: Tensor, filters: Filters) -> Tensor:
    """The exponential race that `torch.multinomial` runs, without its device-side assert on a row of NaN.

    `settings` is on the host, and has each row's temperature, top-k, top-p and min-p.
    """
    settings = settings.to(scores.device, non_blocking=True)
    drawn = probabilities(scores, settings, filters).div_(noise.clamp(min=torch.finfo(noise.dtype).tiny)).argmax(1)
    return drawn.where(settings[:, 0] >= GREEDY_BELOW, scores.argmax(1))


def probabilities(scores: Tensor, settings: Tensor, filters: Filters) -> Tensor:
    """A row's needn't add up to 1."""
    temperature, top_k, top_p, min_p = settings.split(1, dim=1)
    scores, order = scores / temperature.clamp(min=GREEDY_BELOW), None
    if filters.top_p:
        scores, order = scores.sort(descending=True, stable=True)
    if filters.top_k:
        ranked = scores.topk(filters.top_k).values if order is None else scores
        lowest = ranked.gather(1, (top_k.long() - 1).clamp(min=0))
        scores.masked_fill_((scores < lowest) & (top_k > 0), -math.inf)
    shares = scores.softmax(1)
    if order is not None:
        beyond = (shares.cumsum(1) - shares >= top_p) & (top_p < 1)
        beyond[:, 0] = False
        shares = scores.scatter_(1, order, shares.masked_fill_(beyond, 0))
    if filters.min_p:
        shares.masked_fill_(shares < min_p * shares.amax(1, keepdim=True), 0)
    return shares

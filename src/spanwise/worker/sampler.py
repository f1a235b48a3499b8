"""Samples a batch's next tokens on the logits' device: penalties, bias and grammar, then temperature and filters."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise.config import SamplingParams
from spanwise.engine.batch import Sample
from spanwise.frontend.generation import ThinkingBudget
from spanwise.frontend.grammar.compiler import Matcher
from spanwise.worker.processors import Processors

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
    """Unnormalized probabilities, after the temperature, top-k, top-p and min-p."""
    temperature, top_k, top_p, min_p = settings.split(1, dim=1)
    scores, order = scores / temperature.clamp(min=GREEDY_BELOW), None
    if filters.top_p and not scores.is_cpu:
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
    elif filters.top_p:
        for row, limit in zip(shares, top_p[:, 0].tolist(), strict=True):
            _keep_nucleus(row, limit)
    if filters.min_p:
        shares.masked_fill_(shares < min_p * shares.amax(1, keepdim=True), 0)
    return shares


def _keep_nucleus(shares: Tensor, top_p: float) -> None:
    """Top-p for one row on the CPU, in place. Sorting a whole vocabulary there can take as long as the step.

    So the tokens are left out that together have less than `1 - top_p`, however many they are.
    """
    if top_p < 1:
        likely = (shares > (1 - top_p) / (2 * len(shares))).nonzero()[:, 0]
        ranked, order = shares[likely].sort(descending=True, stable=True)
        count = max(int((ranked.cumsum(0) - ranked < top_p).sum()), 1)
        shares.zero_()[likely[order[:count]]] = ranked[:count]


_MIN_LOGPROB = -9999.0  # JSON has no -inf


class _SeededNoise:
    """A seeded sequence's random numbers, so that the seed gives one answer whatever else is in the batch.

    A token that is drawn again gets the same ones: its step was repeated, or it came after a rejected draft token.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: torch.Generator | None = None
        self._before: dict[int, Tensor] = {}  # the generator's state before each token that may be drawn again

    def fill(self, noise: Tensor, index: int) -> None:
        """For the answer's token at `index`. Its first draw must follow one of the token before."""
        generator = self._generator = self._generator or torch.Generator(noise.device).manual_seed(self._seed)
        if index in self._before:
            generator.set_state(self._before[index])
        else:
            self._before[index] = generator.get_state()
        noise.exponential_(generator=generator)

    def forget(self, index: int) -> None:
        self._before.pop(index, None)


class SamplingState:
    """One sequence's settings, with the model's defaults filled in, and what its penalties count."""

    def __init__(
        self, params: SamplingParams, generation_config: Any, prompt: Sequence[int], end_tokens: Collection[int] = ()
    ) -> None:
        """`end_tokens` are held back for `min_tokens`."""

        def setting(name: str, default: Any) -> Any:
            choices = getattr(params, name), getattr(generation_config, name, None), default
            return next(choice for choice in choices if choice is not None)

        sets_sampling = any(getattr(params, name) is not None for name in ("temperature", "top_p", "top_k", "min_p"))
        samples = sets_sampling or getattr(generation_config, "do_sample", False)
        self.params, self.temperature = params, setting("temperature", 1.0) if samples else 0.0
        self.top_k, self.top_p, self.min_p = setting("top_k", 0), setting("top_p", 1.0), setting("min_p", 0.0)
        self.repetition_penalty = setting("repetition_penalty", 1.0)
        # Raising the noise of the exponential race to a power applies that temperature to what the filters have left.
        self.noise_power = 1.0
        if params.temperature_last and self.temperature >= GREEDY_BELOW:
            self.noise_power, self.temperature = self.temperature, 1.0
        self.length = 0  # of the answer
        self.generated: Counter[int] = Counter()
        self.window: deque[int] | None = None  # the tokens that the penalties look at, with `repeat_last_n`
        if params.repeat_last_n is not None:
            self.window = deque(prompt, None if params.repeat_last_n < 0 else params.repeat_last_n)
        self._end_tokens = np.fromiter(end_tokens, np.int64)
        self._allowed_tokens = np.asarray(params.allowed_token_ids, np.int64)
        self.grammar: Matcher | None = None
        self._mask: np.ndarray | None = None  # the grammar's, in a copy that has gone on with draft tokens
        self.budget: ThinkingBudget | None = None
        self.processors: Processors | None = None
        suppressed = dict.fromkeys(getattr(generation_config, "suppress_tokens", None) or (), -math.inf)
        bias = {**params.logit_bias, **suppressed}
        self._bias = (np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)) if bias else None
        self._bias_on_device: tuple[Tensor, Tensor] | None = None
        self._prompt = np.unique(np.asarray(prompt, np.int64))
        self.seeded = None if params.seed is None else _SeededNoise(params.seed)

    def generate_arguments(self) -> dict[str, Any]:
        """The same settings, for `generate()`."""
        penalty = self.repetition_penalty if self.window is None else 1  # transformers' has no window
        arguments: dict[str, Any] = {"do_sample": False, "repetition_penalty": float(penalty)}
        if self.temperature >= GREEDY_BELOW:
            arguments |= {"do_sample": True, "temperature": float(self.temperature), "top_k": max(self.top_k, 0)}
            arguments |= {"top_p": float(self.top_p), "min_p": self.min_p or None}
        return arguments

    def hand_over(self, processors: Processors, filters: bool) -> None:
        """Leave the repetition penalty to transformers' processors. With `filters`, the temperature and those too."""
        self.processors = processors
        if self.window is None:
            self.repetition_penalty = 1.0
        if filters:
            self.temperature, self.top_k, self.top_p, self.min_p = float(self.temperature >= GREEDY_BELOW), 0, 1.0, 0.0

    def start_decoder(self, tokens: list[int]) -> None:
        """An encoder reads the prompt, so it is these tokens that the answer follows."""
        self._prompt = np.unique(np.asarray(tokens, np.int64))
        if self.window is not None:
            self.window = deque(tokens, self.window.maxlen)
        if self.processors:
            self.processors.new_tokens = tokens

    def add(self, token: int) -> None:
        if self.seeded:
            self.seeded.forget(self.length)
        if self.processors:
            self.processors.new_tokens.append(token)
        self._count(token)

    def after(self, token: int) -> "SamplingState":
        """A copy for a beam that goes on with `token`."""
        state = self._copy_with(token)
        state.grammar = self.grammar and self.grammar.after(token)
        return state

    def along(self, drafts: list[int], vocabulary: int) -> list["SamplingState"]:
        """This state, and a copy after each draft token, so that all those positions can be sampled at once.

        They end where a grammar doesn't go on. transformers' processors can't take a token back, and get no copies.
        """
        states = [self]
        if drafts and not self.processors:
            masks: Sequence[np.ndarray | None]
            masks = self.grammar.allowed_after(drafts, vocabulary) if self.grammar else [None] * len(drafts)
            for token, mask in zip(drafts, masks, strict=False):
                states.append(states[-1]._copy_with(token))
                states[-1]._mask = mask
        return states

    def _copy_with(self, token: int) -> "SamplingState":
        state = copy(self)
        state.generated, state.window = self.generated.copy(), copy(self.window)
        state._count(token)
        return state

    def _count(self, token: int) -> None:
        self.length += 1
        self.generated[token] += 1
        self.budget = self.budget and self.budget.after(token)
        if self.window is not None:
            self.window.append(token)

    def repeats(self) -> np.ndarray:
        """The tokens that the repetition penalty falls on. One may be there twice."""
        if self.repetition_penalty == 1:
            return self._prompt[:0]
        if self.window is not None:
            return np.fromiter(self.window, np.int64)
        return np.concatenate([self._prompt, np.fromiter(self.generated, self._prompt.dtype)])

    def penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the presence and frequency penalties fall on, and what those add to their logits."""
        presence, frequency = self.params.presence_penalty, self.params.frequency_penalty
        if not presence and not frequency:
            return self._prompt[:0], self._prompt[:0]
        counts = self.generated if self.window is None else Counter(self.window)
        return np.fromiter(counts, np.int64), -presence - frequency * np.fromiter(counts.values(), np.float64)

    def allowed(self, vocabulary: int) -> np.ndarray | None:
        """Whether its grammar or `allowed_token_ids` lets each token come next. None if it has neither."""
        if self.grammar:
            return self.grammar.allowed(vocabulary) if self._mask is None else self._mask
        return np.isin(np.arange(vocabulary), self._allowed_tokens) if self._allowed_tokens.size else None

    def held_back(self, allowed: np.ndarray | None) -> np.ndarray:
        """The end tokens while `min_tokens` isn't reached, unless nothing else is allowed."""
        ends = self._end_tokens if self.length < self.params.min_tokens else self._end_tokens[:0]
        if ends.size and allowed is not None and allowed[ends[ends < len(allowed)]].sum() == allowed.sum():
            return ends[:0]
        return ends

    def forced_token(self, allowed: np.ndarray | None) -> int | None:
        """The thinking budget's, which waits for a grammar to allow it."""
        token = self.budget.forced_token if self.budget else None
        return None if token is not None and self.grammar and allowed is not None and not allowed[token] else token

    def add_bias(self, scores: Tensor, row: int) -> None:
        """The request's bias, and the model's ban on some tokens. They are uploaded once, as they may be many."""
        if self._bias is None:
            return
        if self._bias_on_device is None:
            tokens, values = (each[self._bias[0] < scores.shape[1]] for each in self._bias)
            self._bias_on_device = _upload(tokens, torch.long, scores), _upload(values, scores.dtype, scores)
        scores[row].index_add_(0, *self._bias_on_device)


def sample(logits: Tensor, states: Sequence[SamplingState]) -> list[Sample | None]:
    """A token for each row of `logits`. None for a row whose highest logit is infinite or NaN."""
    return start_sampling(logits, states)()


def start_sampling(
    logits: Tensor, states: Sequence[SamplingState], draw: Draw = draw
) -> Callable[[], list[Sample | None]]:
    """Launch the sampling, and return the function that waits for the tokens, in one download."""
    wanted = [state.params.logprobs for state in states if state.params.logprobs is not None]
    width = min(max(wanted), logits.shape[1]) if wanted else None
    rows = rows_at_once(logits.shape[1])
    parts = [
        _sample_slice(logits[at : at + rows], states[at : at + rows], width, draw) for at in range(0, len(states), rows)
    ]
    report = torch.cat(parts) if parts[1:] else parts[0]
    return lambda: [_unpack(row, state) for row, state in zip(report.tolist(), states, strict=True)]


def score(logits: Tensor, tokens: list[int], state: SamplingState) -> list[Sample | None]:
    """Like `sample`, for rows whose tokens are given, as those of a prompt are."""
    width, rows = min(state.params.logprobs or 0, logits.shape[1]), rows_at_once(logits.shape[1])
    slices = zip(logits.split(rows), _upload(tokens, torch.long, logits).split(rows), strict=True)
    return [_unpack(row, state) for row in torch.cat([_report(*each, width) for each in slices]).tolist()]


def penalized(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """A copy in float32. The bias, the penalties and the grammar come where `generate()` puts a caller's processors."""
    scores = logits.to(torch.float32, copy=True)
    processed = [(row, state.processors) for row, state in enumerate(states) if state.processors]
    for row, processors in processed:
        processors.apply_early(scores[row])
    penalize_repeats(scores, states)
    shift_and_mask(scores, states)
    for row, processors in processed:
        if (
            states[row].grammar or states[row].params.allowed_token_ids
        ):  # if the processors have ruled out all that it allows, they give way
            shift_and_mask(unprocessed := logits[row : row + 1].to(torch.float32, copy=True), [states[row]])
            scores[row] = torch.where(scores[row].amax() > -math.inf, scores[row], unprocessed[0])
        processors.apply_late(scores[row])
    return scores


def penalize_repeats(scores: Tensor, states: Sequence[SamplingState]) -> None:
    """Apply the repetition penalty, in place."""
    if where := _indices([state.repeats() for state in states], scores):
        penalty = _upload([state.repetition_penalty for state in states], scores.dtype, scores)[where[0]]
        seen = scores[where]
        scores[where] = torch.where(seen < 0, seen * penalty, seen / penalty)


def shift_and_mask(scores: Tensor, states: Sequence[SamplingState]) -> None:
    """Apply the bias and the presence and frequency penalties, and rule out what may not come next, in place."""
    for row, state in enumerate(states):
        state.add_bias(scores, row)
    tokens, shifts = zip(*(state.penalties() for state in states), strict=True)
    if where := _indices(tokens, scores):
        scores[where] += _upload(np.concatenate(shifts), scores.dtype, scores)
    masks = [state.allowed(scores.shape[1]) for state in states]
    if any(mask is not None for mask in masks):
        anything = np.ones(scores.shape[1], bool)
        allowed = np.stack([anything if mask is None else mask for mask in masks])
        scores.masked_fill_(_upload(~allowed, torch.bool, scores), -math.inf)
    if where := _indices([state.held_back(mask) for state, mask in zip(states, masks, strict=True)], scores):
        scores[where] = scores.new_full((), -math.inf)
    for row, (state, mask) in enumerate(zip(states, masks, strict=True)):
        if (token := state.forced_token(mask)) is not None:
            scores[row].fill_(-math.inf)[token].fill_(0)


def _indices(tokens_by_row: Sequence[np.ndarray], scores: Tensor) -> tuple[Tensor, ...]:
    """The rows and columns of these tokens in `scores`, or nothing. A picture's placeholder may have no column."""
    if not any(map(len, tokens_by_row)):
        return ()
    rows = np.repeat(np.arange(len(tokens_by_row)), [len(tokens) for tokens in tokens_by_row])
    pairs = np.stack([rows, np.concatenate(tokens_by_row)])
    pairs = pairs[:, pairs[1] < scores.shape[1]]
    return _upload(pairs, torch.long, scores).unbind() if pairs.size else ()


def _sample_slice(logits: Tensor, states: Sequence[SamplingState], width: int | None, draw: Draw) -> Tensor:
    scores = penalized(logits, states)
    if any(state.temperature >= GREEDY_BELOW for state in states):
        settings, filters = settings_of(states, scores.shape[1])
        tokens = draw(scores, settings, _noise(scores, states), filters)
    else:
        tokens = scores.argmax(1)
    return _report(logits, tokens, width)


def _report(logits: Tensor, tokens: Tensor, width: int | None) -> Tensor:
    """Columns: the token (-1 if the logits aren't finite); with `width`, its logprob, top ids and top logprobs."""
    columns = [tokens.where(logits.amax(1).abs() < math.inf, -1)[:, None]]
    if width is not None:
        logprobs = logits.float().log_softmax(1).clamp(min=_MIN_LOGPROB)
        values, others = logprobs.topk(width)
        columns += [logprobs.gather(1, tokens[:, None]), others, values]
    return columns[0] if width is None else torch.cat([column.double() for column in columns], dim=1)


def settings_of(states: Sequence[SamplingState], vocabulary: int) -> tuple[Tensor, Filters]:
    limits = [state.top_k if 0 < state.top_k < vocabulary else 0 for state in states]
    rows = [[state.temperature, top_k, state.top_p, state.min_p] for state, top_k in zip(states, limits, strict=True)]
    filters = Filters(max(limits), any(state.top_p < 1 for state in states), any(state.min_p for state in states))
    return torch.tensor(rows, dtype=torch.float32, device="cpu"), filters


def _noise(like: Tensor, states: Sequence[SamplingState]) -> Tensor:
    noise = torch.empty_like(like)
    if not all(state.seeded for state in states):
        noise.exponential_()
    for row, state in zip(noise, states, strict=True):
        if state.seeded:
            state.seeded.fill(row, state.length)
        if state.noise_power != 1:
            row.pow_(state.noise_power)
    return noise


def _upload(values: Any, dtype: torch.dtype, beside: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(beside.device, non_blocking=True)


def _unpack(row: list[float], state: SamplingState) -> Sample | None:
    if row[0] < 0:
        return None
    if state.params.logprobs is None:
        return Sample(int(row[0]))
    token, logprob, *likeliest = row
    others, values = likeliest[: len(likeliest) // 2], likeliest[len(likeliest) // 2 :]
    return Sample(int(token), logprob, tuple(zip(map(int, others), values, strict=True))[: state.params.logprobs])

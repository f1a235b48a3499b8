"""The start-up trial: a model is batched only as far as its batched logits are those of its own `generate()`.

An 8-bit cache can't give those. So batching is proved before the cache is quantized, and later checks compare with the
plain path on the same 8-bit entries. The tolerance is that of rounding throughout.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from spanwise.engine.batch import PAGE_SIZE, CacheLocation, CacheSize, Row, pages_for
from spanwise.findings import Finding
from spanwise.runtime.recording import (
    ORDINARY_TOKEN,
    is_per_token,
    language_model_of,
    record,
    rounding_noise,
    trial_tokens,
)
from spanwise.utils.scoped import patched
from spanwise.verify import ATTEMPTS, is_fatal, kl_divergence, logits_error, tolerance_for
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.backends.ragged import HAS_ATTENTION_INTERFACE
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import KVCache, Unbatchable, spec_of
from spanwise.worker.long_context import length_limit
from spanwise.worker.model_runner import CallConvention, ModelRunner
from spanwise.worker.rank_group import RankGroup, rpc
from spanwise.worker.replacements import Replacements
from spanwise.worker.step_graphs import Shape

_LONG, _SHORT, _DECODED = 21, 7, 2  # the lengths of two prompts, and of their answers
TRIAL_LENGTH = _LONG + _DECODED  # no count or size of heads is likely to be this
_PAGES = pages_for(TRIAL_LENGTH)
_EARLY = 3
WRONG_LOGITS = "gave other logits than generate()"
_SCORED, _SCORED_AT_ONCE = 32, 8  # tokens, over which an 8-bit cache is compared with a full one
_HARMFUL = 0.02  # nats of KL divergence, far beyond rounding's and SmolLM2's


@dataclass(frozen=True)
class _Reference:
    sequences: list[list[int]]  # the long one, and the short one
    logits: Tensor  # (sequences, steps, vocabulary), from `generate()`


class Trial:
    """Checks prefill and decode in a batch. The constructor raises `Unbatchable` or whatever the model's code does.

    What the plain path has passed is remembered. The checks of the fast paths, `decodes_in`, never are.
    """

    def __init__(self, model: Any, example: dict[str, Any], ranks: RankGroup) -> None:
        inner, tokens = language_model_of(model), trial_tokens(TRIAL_LENGTH)
        cached = record(model, example, tokens, _DECODED + 1)
        if len(cached.logits) != _DECODED + 1:
            raise Unbatchable("its generate() doesn't call its forward pass once for each token")
        spec = spec_of(cached.cache, TRIAL_LENGTH)
        convention = CallConvention(inner, cached.last_call, TRIAL_LENGTH - 1, spec.has_keys)
        last_logits, known = cached.logits[-1], {(*tokens,): cached.logits} if inner is model else {}
        self.vocabulary = len(last_logits)
        del cached  # whose cache there may be no room to keep
        memo = ranks.memo.under(_last_entries(example))
        self.tolerance, self.is_causal = memo.under("rounding").get(lambda: _rounding(model, example, last_logits))
        self._reference = cache(partial(_reference, model, example, known))
        self.divergence = 0.0  # of the predictions with an 8-bit cache from those with a full one
        self._scores_drafts = True  # as far as is known
        self._is_repeating = False
        size = CacheSize(dict.fromkeys(spec.windows, 2 * _PAGES), states=2)
        self.runner = ModelRunner(model, convention, KVCache(spec, size), ranks)
        ranks.lead(self.runner)
        self._replacements_failed = memo.under("replacements failed")
        if self._replacements_failed.recall():
            self._give_up_replacements()
        self.memo = memo.under(self.runner.replacements.is_on)
        verdict = self.memo.under("batches")
        if verdict.recall():
            self._shape_cache()
        elif self._passes(lambda reference: self._prefills(reference) and self._decodes(reference)):
            verdict.keep(True)
        else:
            raise Unbatchable("its logits in a padded batch are not those of generate()")

    def takes_chunks(self) -> bool:
        """Whether prefill may be chunked, and batched with other prompts'."""

        def check(reference: _Reference) -> bool:
            self._step(reference, {0: 0, 1: 0}, 4)
            self._step(reference, {0: 4}, _LONG - _SHORT)
            logits = self._step(reference, {0: _LONG - _SHORT + 4, 1: 4}, _SHORT - 4)
            return self._agree(logits, reference.logits[:, 0]) and self._decodes(reference)

        try:
            return self.memo.under("chunks").get(lambda: self._passes(check) and self._chunk_reads_state())
        except (RuntimeError, ValueError, AssertionError, Unbatchable):  # code that expects one token after a prompt
            return False

    def try_ragged(self) -> None:
        """Turn the ragged backend on, if prefill and decode give the right logits in one pass, and apart."""

        def mixed(reference: _Reference, *pieces: tuple[int, int, int]) -> Tensor:
            """Each piece is a sequence's number, its start, and its count."""
            rows = (self._rows(reference, [(index, start)], count) for index, start, count in pieces)
            rectangles = [Rectangle((Row(0, metadata.rows[0], tokens),)) for [tokens], metadata in rows]
            return torch.cat(self.runner.forward_ragged(rectangles)).cpu()

        def check(reference: _Reference) -> bool:
            short = mixed(reference, (0, 0, _EARLY), (1, 0, _SHORT))[1]
            long, decoded = mixed(reference, (0, _EARLY, _LONG - _EARLY), (1, _SHORT, 1))
            if not self._agree(torch.stack([long, short, decoded]), reference.logits[[0, 1, 1], [0, 0, 1]]):
                return False
            if not self._agree(mixed(reference, (1, _SHORT + 1, 1), (0, _LONG, 1)), reference.logits[[1, 0], [2, 1]]):
                return False
            return self._prefills(reference) and self._decodes(reference)

        def passes() -> bool:
            try:
                return self._passes(check)
            except Exception as error:  # code that uses its mask or its keys itself fails in any way
                if is_fatal(error) or isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
                return False

        self.runner.is_ragged = HAS_ATTENTION_INTERFACE
        self.runner.is_ragged = HAS_ATTENTION_INTERFACE and self.memo.under("ragged").get(passes)
        self.memo = self.memo.under(self.runner.is_ragged)
        self.runner.ranks.collective_rpc(_set_ragged, self.runner.kv_cache, self.runner.is_ragged)

    def quantize_cache(self, chunks: bool) -> None:
        """Make the KV cache an 8-bit one, and measure what that costs. `chunks` is what `takes_chunks` gave."""
        runner, remembered = self.runner, self.memo.under("divergence")
        if chunks and not runner.kv_cache.states:  # only now can that be compared with `generate()`
            self._scores_drafts = self.memo.under("drafts").get(lambda: self.decodes_in(2, count=4))
        divergence = remembered.recall()
        exact = self._last_logits(chunks) if divergence is None else None
        runner.ranks.collective_rpc(_quantize, runner.kv_cache)
        self.memo = self.memo.under("8bit")
        self._shape_cache()
        if exact is not None:
            remembered.keep(divergence := kl_divergence(self._last_logits(chunks), exact))
        self.divergence = divergence

    @property
    def warning(self) -> Finding | None:
        if self.divergence <= _HARMFUL:
            return None
        message = (
            "this model suffers from the 8-bit KV cache. On a short test its predictions differ from those with a full "
            f"one by a KL divergence of {self.divergence:.2g}, where up to {_HARMFUL} counts as harmless."
        )
        return Finding(
            "quantization", message, "leave --kv-cache out, with a shorter --context or more GPUs", "warning"
        )

    def longest_batched(self, context: int) -> int:
        """The longest sequence that may be in a batch. A few models treat all the rows of a wider one otherwise."""

        def check(length: int, reference: _Reference) -> bool:
            def run(padding: int = 0) -> Tensor:
                self._step(reference, {1: 0}, _SHORT)
                return self._step(reference, {1: _SHORT}, 1, padding)

            return self._agree(run(length - _SHORT - 1), self._expected(reference.logits[1:, 1], run))

        def passes(length: int) -> bool:
            return self.memo.under("length", length).get(lambda: self._passes(partial(check, length)))

        length = min(context, length_limit(self.runner.language_model.config) or context)
        while length > TRIAL_LENGTH and not passes(length):
            length //= 2
        return length

    @torch.inference_mode()
    def prefill_example(self) -> CacheLocation:
        """Prefill a short sequence in the trial's pages. Returns the location of its next token."""
        unchecked = _Reference([trial_tokens(TRIAL_LENGTH)], torch.empty(0))
        self._step(unchecked, {0: 0}, _LONG)
        return self._rows(unchecked, [(0, _LONG)], 1)[1].rows[0]

    def prepare_proofs(self) -> None:
        """Run `generate()` for the logits that they compare with, before the KV cache takes the memory for that."""
        self._reference(0)

    @contextmanager
    def keeping_cache(self) -> Iterator[None]:
        """Around a capture or a check while sequences are in the KV cache. What it writes to waits on the host."""
        self.runner.ranks.collective_rpc(_set_aside, self.runner.kv_cache)
        try:
            yield
        finally:
            self.runner.ranks.collective_rpc(_put_back, self.runner.kv_cache)

    def capture(self, shape: Shape) -> None:
        """Capture a graph with other tokens and positions than those with which `decodes_in` checks it."""
        reference = self._reference(0)
        self._step(reference, {0: 0}, _EARLY)
        self.runner.capture(shape, *self._rows(reference, [(0, _EARLY)], shape.count, verifies=shape.count > 1))

    def decodes_in(self, rows: int, count: int = 1, shape: Shape | None = None) -> bool:
        """Whether steps of this size give the right logits in every row. With `shape`, as that graph."""
        size = self.runner.kv_cache.size
        holds_both = rows > 1 and size.states != 1 and all(pages >= 2 * _PAGES for pages in size.pages.values())
        order = [row % 2 * holds_both for row in range(rows)]

        def run(reference: _Reference, order: list[int], shape: Shape | None = None) -> Tensor:
            firsts = [len(sequence) - max(count, _DECODED) for sequence in reference.sequences]
            for index in set(order):
                self._step(reference, {index: 0}, firsts[index])
            logits = []
            for step in range(_DECODED if count == 1 else 1):
                starts = [(index, firsts[index] + step) for index in order]
                tokens, metadata = self._rows(reference, starts, count, padding=1, verifies=count > 1)
                logits.append(self.runner.forward(tokens, metadata, shape=shape).to("cpu", copy=True))
            return torch.stack(logits, dim=1) if count == 1 else logits[0][:, -_DECODED:]

        def check(reference: _Reference) -> bool:
            actual = run(reference, order, shape)
            expected = self._expected(reference.logits[:, 1:], partial(run, reference, sorted(set(order))))
            return self._agree(actual, expected[order])

        return (count == 1 or self._scores_drafts) and self._passes(check)

    def takes_states_back(self, count: int = 4, shape: Shape | None = None) -> bool:
        """Whether a sequence goes on rightly after steps of `count` tokens, of which all, half and one were kept.

        The states after rejected tokens go to the second slot. With `shape`, the steps are replays of that graph.
        """
        accepted = count, count // 2, 1

        def verify(reference: _Reference, start: int, kept: int) -> Tensor:
            [tokens], metadata = self._rows(reference, [(0, start)], kept, padding=1, verifies=True)
            *before_drafts, last = [0] * kept + [1] * (count - kept)
            row = replace(metadata.rows[0], state_to=last, states_before_drafts=tuple(before_drafts))
            metadata, wrong = replace(metadata, rows=(row,), count=count), reference.sequences[0][: count - kept]
            graph = shape if shape and shape.holds(metadata) else None
            return self.runner.forward([tokens + wrong], metadata, shape=graph)[:, kept - 1].to("cpu", copy=True)

        def plainly(reference: _Reference) -> Tensor:
            return torch.cat([self._step(reference, {0: 0}, _LONG), self._step(reference, {0: _LONG}, 1)])

        def check(reference: _Reference) -> bool:
            starts = list(itertools.accumulate(accepted, initial=_LONG - sum(accepted)))
            self._step(reference, {0: 0}, starts[0])
            *_, last = map(partial(verify, reference), starts, accepted)
            actual = torch.cat([last, self._step(reference, {0: _LONG}, 1)])
            return self._agree(actual, self._expected(reference.logits[0, :2], partial(plainly, reference)))

        return self.runner.kv_cache.size.states < 2 or self._passes(check)

    def _expected(self, of_generate: Tensor, run: Callable[[], Tensor]) -> Tensor:
        """What the steps that have just run should have given. For an 8-bit cache, `run` repeats them plainly."""
        kv_cache = self.runner.kv_cache
        if not kv_cache.is_8bit:
            return of_generate
        with patched(self, _is_repeating=True), patched(kv_cache, has_gathered=kv_cache.has_gathered):
            return run()

    def _last_logits(self, chunks: bool) -> Tensor:
        """Those of the last tokens of one sequence that has all the trial's pages."""
        runner = self.runner
        tokens = trial_tokens(min(2 * _PAGES * PAGE_SIZE, runner.ranks.plan.context))
        tables = {window: list(range(2 * _PAGES)) for window in runner.kv_cache.size.pages}
        starts = range(max(len(tokens) - _SCORED, _SHORT), len(tokens), _SCORED_AT_ONCE if chunks else 1)

        def step(start: int, stop: int) -> Tensor:
            row = CacheLocation(start, tables, state_to=0)
            metadata = AttentionMetadata((row,), stop - start, scores=bool(start))
            return runner.forward([tokens[start:stop]], metadata)[0].cpu()

        logits = [step(*piece) for piece in itertools.pairwise([0, *starts, len(tokens)])]
        return torch.cat(logits[1:])

    def _chunk_reads_state(self) -> bool:
        """Some scans start afresh for several tokens. In a short trial, the error may be within the tolerance."""
        reference = self._reference(0)
        add = partial(self.runner.ranks.collective_rpc, _add_to_states, self.runner.kv_cache)

        def logits_after_adding(offset: int) -> Tensor:
            self._step(reference, {0: 0}, _EARLY)
            add(offset)
            return self._step(reference, {0: _EARLY}, 2)

        return not any(add(0)) or not torch.equal(logits_after_adding(0), logits_after_adding(100))

    def _shape_cache(self) -> None:
        """Prefill and a padded decode step, since a layer's tensors are made when it first writes to them."""
        self.runner.forward([[ORDINARY_TOKEN]], AttentionMetadata((self.prefill_example(),), 1, extra_padding=1))

    def _passes(self, check: Callable[[_Reference], bool]) -> bool:
        """If it passes only with the model's own code in place of the replacements, those are turned off."""
        if any(check(self._reference(variant)) for variant in range(ATTEMPTS)):
            return True
        if not any(self.runner.ranks.collective_rpc(_are_in_use, self.runner.replacements)):
            return False
        is_their_fault = False
        self._replace(False)
        try:
            is_their_fault = check(self._reference(0))
        finally:
            self._replace(True)
        if is_their_fault:
            self._replacements_failed.keep(True)
            self._give_up_replacements()
        return is_their_fault

    def _replace(self, is_on: bool) -> None:
        self.runner.ranks.collective_rpc(_turn, self.runner.replacements, is_on)

    def _give_up_replacements(self) -> None:
        if self.runner.replacements.is_on:
            self._replace(False)
            self.runner.replacements.verifier.note("the set of fused kernels", self.runner.device, WRONG_LOGITS)

    def _prefills(self, reference: _Reference) -> bool:
        logits = [self._step(reference, {index: 0}, length) for index, length in enumerate((_LONG, _SHORT))]
        return self._agree(torch.cat(logits), reference.logits[:, 0])

    def _decodes(self, reference: _Reference) -> bool:
        logits = [self._step(reference, {0: _LONG + step, 1: _SHORT + step}, 1) for step in range(_DECODED)]
        return self._agree(torch.stack(logits, dim=1), reference.logits[:, 1:])

    def _agree(self, actual: Tensor, expected: Tensor) -> bool:
        return logits_error(actual, expected) <= self.tolerance

    def _step(self, reference: _Reference, starts: dict[int, int], count: int, padding: int = 0) -> Tensor:
        return self.runner.forward(*self._rows(reference, starts.items(), count, padding)).cpu()

    def _rows(
        self,
        reference: _Reference,
        starts: Iterable[tuple[int, int]],
        count: int,
        padding: int = 0,
        verifies: bool = False,
    ) -> tuple[list[list[int]], AttentionMetadata]:
        """A step with `count` new tokens of the sequences that `starts` numbers, each from its start."""
        tokens, rows = [], []
        for index, start in starts:
            table = list(range(index * _PAGES, (index + 1) * _PAGES))
            tokens.append(reference.sequences[index][start : start + count])
            rows.append(CacheLocation(start, dict.fromkeys(self.runner.kv_cache.size.pages, table), {}, index, index))
        metadata = AttentionMetadata(tuple(rows), count, padding, verifies)
        if self._is_repeating:
            metadata = replace(metadata, is_plain=True, repeats_within=self.tolerance)
        return tokens, metadata


@rpc
def _set_aside(plan: object, kv_cache: KVCache) -> None:
    used = [pages[: 2 * _PAGES] for pages in kv_cache.pages.values()]
    used += [states[:2] for states in kv_cache.states.values()]
    kv_cache.set_aside = [(part, part.to("cpu", copy=True)) for part in used]


@rpc
def _put_back(plan: object, kv_cache: KVCache) -> None:
    while kv_cache.set_aside:
        part, copy = kv_cache.set_aside.pop()
        part.copy_(copy)


@rpc
def _add_to_states(plan: object, kv_cache: KVCache, offset: int) -> bool:
    """To the recurrent states in the first slot. Returns whether there are any."""
    states = [
        each[0] for (_, kind), each in kv_cache.states.items() if "recurrent" in kind and each.is_floating_point()
    ]
    for state in states:
        state.add_(offset)
    return bool(states)


@rpc
def _set_ragged(plan: object, kv_cache: KVCache, is_ragged: bool) -> None:
    kv_cache.is_ragged = is_ragged


@rpc
def _are_in_use(plan: object, replacements: Replacements) -> bool:
    return bool(replacements.in_use)


@rpc
def _turn(plan: object, replacements: Replacements, is_on: bool) -> None:
    replacements.is_on = is_on


@rpc
def _quantize(plan: object, kv_cache: KVCache) -> None:
    kv_cache.is_8bit, kv_cache.pages = True, {}


def _last_entries(example: dict[str, Any]) -> dict[str, Any]:
    """All that `record` takes from an example. The rest of it may have today's date."""
    tensors = {name: value for name, value in example.items() if is_per_token(name) and isinstance(value, Tensor)}
    return {name: value[:, -1:].tolist() for name, value in tensors.items()}


def _rounding(model: Any, example: dict[str, Any], last_logits: Tensor) -> tuple[float, bool]:
    """The tolerance, and whether the model is causal: a prompt's tokens don't attend to later ones."""
    tokens = trial_tokens(TRIAL_LENGTH)
    tolerance = tolerance_for(language_model_of(model), rounding_noise(model, example, tokens))
    return tolerance, logits_error(record(model, example, tokens, 1).logits[0], last_logits) <= tolerance


def _reference(
    model: Any, example: dict[str, Any], known: dict[tuple[int, ...], list[Tensor]], variant: int
) -> _Reference:
    """`known` has the logits that have been recorded already, by their tokens."""
    sequences = [trial_tokens(length + _DECODED, variant) for length in (_LONG, _SHORT)]

    def logits(outer: bool) -> Tensor:
        steps = (known.get((*each,)) or record(model, example, each, _DECODED + 1, outer).logits for each in sequences)
        return torch.stack([*map(torch.stack, steps)])

    try:
        return _Reference(sequences, logits(outer=True))  # a wrapper may bring a mask or positions of its own
    except (TypeError, ValueError, AssertionError):  # it takes no prompt without a picture
        return _Reference(sequences, logits(outer=False))

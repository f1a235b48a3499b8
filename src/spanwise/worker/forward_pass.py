"""One forward pass of a step, from its launch to its rows' tokens."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor

from spanwise.config import SamplingParams
from spanwise.engine.batch import Row, Sample
from spanwise.frontend.failures import failure_of
from spanwise.runtime.nan_tracker import NanReport
from spanwise.verify import is_fatal
from spanwise.worker import sampler
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.request_state import RequestState
from spanwise.worker.sampler import Draw, SamplingState

Logits = Callable[[], list[Tensor]]  # waits for those of each rectangle: (rows, vocabulary), or every token's
Samples = Callable[[], list[tuple[Row, RequestState, list[Sample | None]]]]  # waits for those of each row's positions
_GREEDY = SamplingState(SamplingParams(), None, ())  # for a row whose logits need only be finite


class ForwardPass:
    """A forward pass and its sampling. An error in it fails or retries only its own requests."""

    def __init__(
        self, rectangles: Sequence[Rectangle], requests: Mapping[int, RequestState], draw: Draw, debug: bool
    ) -> None:
        self.rectangles, self._draw, self._debug = rectangles, draw, debug
        self.rows = [(row, requests[row.id]) for rectangle in rectangles for row in rectangle.rows]
        self.nans, self.is_replay = NanReport(), False
        self.error: Exception | None = None
        self._logits: Logits | None = None
        self._samples: Samples | None = None
        self._every_token: dict[int, Tensor] = {}  # the logits of the rows that have drafts or are scored, by id
        self._due: set[int] = set()  # the ids of the rows that are being sampled

    def launch(self, start: Callable[[], Logits]) -> None:
        with self._guarded():
            self._logits = start()

    def wait(self) -> None:
        """For the logits, which are sampled later."""
        wait, self._logits = self._logits, None
        with self._guarded():
            self._logits = wait and wait().copy

    def start_sampling(self) -> None:
        """Wait for the logits if another stage has them, and launch the sampling. That waits for no GPU."""
        if self._logits:
            with self._guarded():
                self._start_sampling()

    def finish(self) -> None:
        """Give a token to each sequence whose prefill is complete, and one more for each accepted draft token."""
        self.start_sampling()
        if self._samples:
            with self._guarded():
                self._take_samples()
        self._samples, self._every_token = None, {}
        if self.error:
            self._recover(self.error)

    def _start_sampling(self) -> None:
        assert self._logits
        wait, self._logits, parts, samplings = self._logits, None, [], []
        self._due = {row.id for row, state in self.rows if state.needs(row) and _ends_at_last_token(row, state)}
        states = (state for _, state in self.rows)
        for rectangle, logits in zip(self.rectangles, wait(), strict=True):
            own = [self._samplings(row, next(states), logits) for row in rectangle.rows]
            samplings += own
            if logits.dim() == 3:
                self._every_token |= {row.id: each for row, each in zip(rectangle.rows, logits, strict=True)}
                verified = logits[:, -1 - rectangle.rows[0].drafts :]
                parts += [each[: len(positions)] for each, positions in zip(verified, own, strict=True)]
            else:
                if rectangle.scores:
                    self._every_token |= {row.id: each[None] for row, each in zip(rectangle.rows, logits, strict=True)}
                parts.append(logits)
        self._samples = self._sample(self.rows, samplings, parts)

    def _samplings(self, row: Row, state: RequestState, logits: Tensor) -> list[SamplingState]:
        """One for each of the row's positions that is sampled now."""
        if row.id not in self._due:
            return [_GREEDY]
        return state.sampling.along(_drafts_left(row, state) if _samples_ahead(logits) else [], logits.shape[-1])

    def _sample(
        self, rows: list[tuple[Row, RequestState]], samplings: list[list[SamplingState]], logits: list[Tensor]
    ) -> Samples:
        """Each position is sampled as it would be without drafts, from the same random numbers."""
        joined = torch.cat(logits) if logits[1:] else logits[0]
        wait = sampler.start_sampling(joined, [each for own in samplings for each in own], self._draw)

        def by_row() -> list[tuple[Row, RequestState, list[Sample | None]]]:
            samples = iter(wait())
            return [(*row, [*islice(samples, len(own))]) for row, own in zip(rows, samplings, strict=True)]

        return by_row

    def _take_samples(self) -> None:
        """Positions that weren't sampled with the first follow in further rounds, while drafts are accepted."""
        assert self._samples
        sampled = self._samples()
        for row, state in self.rows:
            if state.next_to_score and state.needs(row):
                self._score(row, state)
            if state.needs(row):
                state.output.drafted = row.drafts - row.padding
        while rows := [(row, state) for row, state, samples in sampled if self._verify(row, state, samples)]:
            samplings, logits = [], []
            for row, state in rows:
                left = self._every_token[row.id][len(state.tokens) - 1 - row.stop :]
                samplings.append(self._samplings(row, state, left))
                logits.append(left[: len(samplings[-1])])
            sampled = self._sample(rows, samplings, logits)()

    def _verify(self, row: Row, state: RequestState, samples: list[Sample | None]) -> bool:
        """Take the samples, up to the first that isn't the draft token. Returns whether the row has more positions."""
        for chosen in samples:
            is_accepted = bool(chosen and state.needs(row) and _drafts_left(row, state)[:1] == [chosen.token])
            state.output.accepted += is_accepted
            self._take(row, state, chosen)
            if not (is_accepted and state.needs(row)):
                return False
        return True

    def _score(self, row: Row, state: RequestState) -> None:
        """Take the prompt logprobs: each of the row's tokens predicts the prompt's next."""
        first = state.next_to_score
        assert first
        if tokens := state.tokens[first : min(row.stop + 1, state.prompt.length)]:
            logits = self._every_token[row.id]
            start = first - 1 - (row.stop - len(logits))
            for scored in sampler.score(logits[start : start + len(tokens)], tokens, state.sampling):
                if scored is None:
                    self._take(row, state, None)
                    return
                state.add_score(scored)

    def _take(self, row: Row, state: RequestState, chosen: Sample | None) -> None:
        """`chosen` is None if the logits aren't finite. Only a plain pass can tell why."""
        try:
            if not state.needs(row):
                return
            if chosen is None and (row.drafts or self.is_replay):
                state.graph_gave_nan |= not row.drafts
                state.retry(row)
            elif chosen is None:
                raise self.nans.explain()
            elif row.id in self._due:
                state.append(chosen)
        except Exception as error:
            self._fail(state, error)

    def _recover(self, error: Exception) -> None:
        """An error is a request's own only if the pass had no other, and no drafts."""
        for row, state in self.rows:
            if not state.needs(row):
                continue
            if len(self.rows) > 1 or row.drafts:
                state.retry(row)
            elif isinstance(error, Unbatchable | torch.cuda.OutOfMemoryError):
                state.retry(row, with_generate=True)
            else:
                self._fail(state, error)

    def _fail(self, state: RequestState, error: Exception) -> None:
        if is_fatal(error):
            raise error
        state.end(failure_of(error, self._debug))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_fatal(error):
                raise
            self.error = error
            traceback.clear_frames(error.__traceback__)  # they hold the pass's activations


def _samples_ahead(logits: Tensor) -> bool:
    """On a GPU that saves launches and waits. On the CPU it would only add the positions after a rejected token."""
    return not logits.is_cpu


def _ends_at_last_token(row: Row, state: RequestState) -> bool:
    return row.stop - row.drafts == len(state.tokens)


def _drafts_left(row: Row, state: RequestState) -> list[int]:
    """The row's draft tokens that come after the sequence's last."""
    return row.tokens[len(state.tokens) - row.location.start : row.count - row.padding]

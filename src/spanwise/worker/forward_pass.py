"""One forward pass of a step, from its launch to its rows' tokens."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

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
from spanwise.worker.sampler import Draw

Logits = Callable[[], list[Tensor]]  # waits for those of each rectangle: (rows, vocabulary), or every token's
_GREEDY = sampler.SamplingState(SamplingParams(), None, ())  # for a row whose logits need only be finite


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
        self._samples: Callable[[], list[Sample | None]] | None = None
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
        wait, self._logits, firsts = self._logits, None, []
        for rectangle, logits in zip(self.rectangles, wait(), strict=True):
            if logits.dim() == 3:
                self._every_token |= {row.id: own for row, own in zip(rectangle.rows, logits, strict=True)}
                logits = logits[:, -1 - rectangle.rows[0].drafts]
            elif rectangle.scores:
                self._every_token |= {row.id: own[None] for row, own in zip(rectangle.rows, logits, strict=True)}
            firsts.append(logits)
        self._due = {row.id for row, state in self.rows if state.needs(row) and _ends_at_last_token(row, state)}
        self._samples = self._sample(torch.cat(firsts) if firsts[1:] else firsts[0], self.rows)

    def _sample(self, logits: Tensor, rows: list[tuple[Row, RequestState]]) -> Callable[[], list[Sample | None]]:
        states = [state.sampling if row.id in self._due else _GREEDY for row, state in rows]
        return sampler.start_sampling(logits, states, self._draw)

    def _take_samples(self) -> None:
        """Each position is sampled as it would be without drafts, from the same random numbers."""
        assert self._samples
        for (row, state), chosen in zip(self.rows, self._samples(), strict=True):
            if state.next_to_score and state.needs(row):
                self._score(row, state)
            self._take(row, state, chosen)
        rows = [(row, state) for row, state in self.rows if row.drafts]
        for position in range(1, 1 + max((row.drafts for row, _ in rows), default=0)):
            self._due &= {row.id for row, state in rows if _has_accepted(row, state, position)}
            if not (rows := [(row, state) for row, state in rows if row.id in self._due]):
                return
            logits = torch.stack([self._every_token[row.id][position] for row, _ in rows])
            for (row, state), chosen in zip(rows, self._sample(logits, rows)(), strict=True):
                self._take(row, state, chosen)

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


def _ends_at_last_token(row: Row, state: RequestState) -> bool:
    return row.stop - row.drafts == len(state.tokens)


def _has_accepted(row: Row, state: RequestState, position: int) -> bool:
    """Whether the token that was just sampled is the row's draft token at this position."""
    return state.needs(row) and row.tokens[position : position + 1] == state.tokens[-1:]

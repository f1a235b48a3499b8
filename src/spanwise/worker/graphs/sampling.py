"""Sampling as a CUDA graph, for a few padded batch sizes."""

from functools import partial

import torch
from torch import Tensor

from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.recorder import Program
from spanwise.worker.sampler import Filters, draw, rows_at_once

NAME = "sampling by graph replay"
_WRONG = "gave other tokens"
_ROWS = (1, 4, 16)
_DRAFT_ROWS = (4, 8)  # the positions of one sequence's draft
_EVERY_FILTER = Filters(top_k=1, top_p=True, min_p=True)
_BYTES = 64  # for each logit, in the inputs and the sorting
_SETTINGS = ([0.7, 0, 0.9, 0], [1.3, 5, 1, 0], [1, 0, 1, 0.2], [0, 0, 1, 0])


class SamplingGraphs:
    """Takes the place of `draw`."""

    def __init__(self, pool: GraphPool, device: torch.device, vocabulary: int, most_rows: int, postpones: bool) -> None:
        """With `postpones`, the graphs for several rows are captured when they are first needed."""
        self._pool = pool
        self._programs: dict[int, Program] = {}
        self._device, self._vocabulary, self._chance = device, vocabulary, torch.Generator().manual_seed(0)
        self._uncaptured = {min(rows, most_rows, rows_at_once(vocabulary)) for rows in _ROWS}
        self._capture_all(sorted(self._uncaptured)[: 1 if postpones else None])

    @property
    def in_use(self) -> set[tuple[str, str]]:
        return {(NAME, str(self._device))} if self._programs else set()

    def expect_drafts(self) -> None:
        """One sequence then has several rows, even if a step has no room for so many sequences."""
        if self._programs:
            sizes = {min(rows, rows_at_once(self._vocabulary)) for rows in _DRAFT_ROWS}
            self._uncaptured |= sizes - self._programs.keys()

    def __call__(self, scores: Tensor, settings: Tensor, noise: Tensor, filters: Filters) -> Tensor:
        sizes = sorted(rows for rows in (*self._programs, *self._uncaptured) if rows >= len(scores))
        if sizes and sizes[0] in self._uncaptured:
            self._capture_all(sizes[:1])
        program = next((self._programs[rows] for rows in sizes if rows in self._programs), None)
        if program is None or (scores.device, scores.shape[1]) != (self._device, self._vocabulary):
            return draw(scores, settings, noise, filters)
        return program(scores, settings, noise)[: len(scores)]

    def _capture_all(self, sizes: list[int]) -> None:
        """The largest first. One that is wrong turns them all off."""
        self._uncaptured -= set(sizes)
        for rows in reversed(sizes):
            if self._pool.attempt(NAME, rows, partial(self._capture, rows), [self._device]) == _WRONG:
                self._programs, self._uncaptured = {}, set()
                self._pool.turn_off(NAME, _WRONG)
                return

    def _capture(self, rows: int) -> str | None:
        self._pool.require_room(NAME, self._device, rows * self._vocabulary * _BYTES)
        function = partial(draw, filters=_EVERY_FILTER)
        program = self._pool.record(function, self._example(rows, 0), lane=NAME)
        examples = (self._example(rows, turn) for turn in range(1, 3))
        if not all(torch.equal(program(*example), function(*example)) for example in examples):
            return _WRONG
        self._programs[rows] = program
        return None

    def _example(self, rows: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        scores, noise = torch.rand(2, rows, self._vocabulary, generator=self._chance, device="cpu").to(self._device)
        settings = torch.tensor([_SETTINGS[(row + turn) % len(_SETTINGS)] for row in range(rows)], device="cpu")
        return scores, settings.float(), noise

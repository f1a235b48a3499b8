"""Runs a drafter's passes over the model's own KV cache, as graphs where those have proved themselves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.runtime.hooks import guarded
from spanwise.utils.scoped import scoped_value
from spanwise.worker.batching import Batching
from spanwise.worker.cache.access import AttentionMetadata, pack_locations
from spanwise.worker.cache.views import CacheView, current_view, view_of
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.step_graphs import Shape, StepProgram, record_step

NAME = "drafting by graph replay"
_WRONG = "gave other logits than the plain path"


@dataclass
class _Graph:
    program: StepProgram
    captured_for: AttentionMetadata
    attempts_left: int = verify.ATTEMPTS
    is_proved: bool = False


class DraftPasses:
    """A graph is one pass, so it serves every depth. A shape is captured when it first comes, with that pass's rows.

    It is used once it has given the plain path's logits for a later pass, with other tokens and positions.
    """

    def __init__(self, batching: Batching, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        """`forward(view, *inputs)` runs `module` and returns each row's logits. It must do no harm to repeat it."""
        self._batching, self._runner, self._module, self._forward = batching, batching.runner, module, forward

    def __call__(self, metadata: AttentionMetadata, *inputs: Tensor) -> Tensor:
        """`inputs` have a row for each of the metadata's. The result holds until the next pass."""
        pool, device = self._runner.kv_cache.graphs, self._runner.device
        may_replay = not (any(row.copies for row in metadata.rows) or verify.is_barred(NAME, device))
        if not (pool and may_replay and (shape := self._batching.fast.draft_shape(metadata))):
            return self._run(view_of(self._runner.kv_cache, metadata), *inputs)
        if (key := (NAME, shape)) not in pool.steps:
            pool.steps[key] = None
            pool.attempt(NAME, shape.rows, partial(self._capture, pool, shape, metadata, inputs), [device])
        graph: _Graph | None = pool.steps[key]
        if graph and graph.is_proved:
            return _replay(graph, shape, metadata, inputs)
        expected = self._run(view_of(self._runner.kv_cache, metadata), *inputs)
        if graph and metadata != graph.captured_for:
            check = partial(self._check, graph, partial(_replay, graph, shape, metadata, inputs), expected)
            pool.steps[key] = None if pool.attempt(NAME, shape.rows, check, [device]) else graph
        return expected

    def _run(self, view: CacheView, *inputs: Tensor) -> Tensor:
        with scoped_value(current_view, view), guarded(self._runner.language_model.forward):
            return self._forward(view, *inputs)

    def _capture(self, pool: GraphPool, shape: Shape, metadata: AttentionMetadata, inputs: Sequence[Tensor]) -> None:
        padded, example = _padded(shape, metadata, inputs)

        def prepare(locations: Tensor, *fixed: Tensor) -> tuple[CacheView, Callable[[], Tensor]]:
            return (view := view_of(self._runner.kv_cache, padded, locations)), partial(self._run, view, *fixed)

        program = record_step(pool, NAME, self._module, example, prepare, (shape.rows, 1))
        pool.steps[NAME, shape] = _Graph(replace(program, model=self._runner.language_model), metadata)

    def _check(self, graph: _Graph, replay: Callable[[], Tensor], expected: Tensor) -> str | None:
        graph.is_proved = verify.logits_error(replay(), expected) <= self._batching.trial.tolerance
        graph.attempts_left -= 1
        return None if graph.is_proved or graph.attempts_left else _WRONG


def _replay(graph: _Graph, shape: Shape, metadata: AttentionMetadata, inputs: Sequence[Tensor]) -> Tensor:
    return graph.program(*_padded(shape, metadata, inputs)[1])[: len(metadata.rows)]


def _padded(
    shape: Shape, metadata: AttentionMetadata, inputs: Sequence[Tensor]
) -> tuple[AttentionMetadata, list[Tensor]]:
    """A pass in the shape of a graph, and all that differs between two replays."""
    padded, rows = shape.padded(metadata)
    further = rows[len(metadata.rows) :]
    if further:
        inputs = [torch.cat([each, each[further[0]].expand(len(further), *each.shape[1:])]) for each in inputs]
    return padded, [pack_locations(padded), *inputs]

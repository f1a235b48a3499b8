"""Runs a model's own forward pass on a batch, with a view of the KV cache in place of the cache that it would make."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from spanwise.worker.cache.access import places_of
from spanwise.worker.cache.kv_cache import KVCache
from spanwise.worker.cache.views import CacheView, current_view, hook_blocks, view_of
from spanwise.worker.graphs.steps import Shape, StepProgram, record_step
from spanwise.worker.convention import CallConvention, Shift
from spanwise.worker.cpu_linear import CpuProducts
from spanwise.worker.rank_group import Executor, rpc
from spanwise.engine.batch import AttentionMetadata, CacheSize
from spanwise.engine.scheduler import Batch
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import language_model_of
from spanwise.utils.memo import Memo
from spanwise.utils.scoped import scoped_value


class ModelRunner:
    def __init__(self, model: Any, convention: CallConvention, kv_cache: KVCache, executor: Executor) -> None:
        self.model, self.convention, self.kv_cache, self.executor = model, convention, kv_cache, executor
        self.language_model = language_model_of(model)
        self.device = self.language_model.device
        # Each has a program for each step that may be in flight.
        self.graphs: dict[Shape, list[StepProgram]] = {}
        self._lanes = itertools.cycle(range(executor.depth))
        self.cpu_products = prepare_blocks(model, executor.memo)
        if (head := self.language_model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(_only_last_token)

    def start(self, batch: Batch, nans: NanReport, shape: Shape | None) -> Callable[[], Tensor]:
        """Start a step. Returns the function that finishes it and gives the logits, finite or not."""
        tokens, shifts = [row.tokens for row in batch.rows], [row.sequence.position_shift for row in batch.rows]
        return self.executor.start(lambda: self.forward(tokens, batch.metadata, shifts, nans, shape))

    def shape_for(
        self, metadata: AttentionMetadata, shifts: Iterable[Shift] = (), further: Iterable[Shape] = ()
    ) -> Shape | None:
        """The smallest graph that can take this step, or of `further` shapes."""
        if not metadata.past or metadata.verifies != (metadata.count > 1) or any(row.copies for row in metadata.rows):
            return None
        if any(len(shift) > len(self.convention.text_shift) for shift in shifts):
            return None
        return min((shape for shape in (*self.graphs, *further) if shape.holds(metadata)), default=None)

    def forward(
        self,
        tokens: list[list[int]],
        metadata: AttentionMetadata,
        shifts: list[Shift] | None = None,
        nans: NanReport | None = None,
        shape: Shape | None = None,
    ) -> Tensor:
        """Each row's last logits, or all of them if the step keeps them. With `shape`, from that graph."""
        inputs = self.convention.inputs(tokens, shifts or [()] * len(tokens), metadata)
        with (nans or NanReport()).in_place_of_errors():
            if shape is None:
                return self._run(view_of(self.kv_cache, metadata), inputs)
            padded, rows = shape.padded(metadata)
            return self.graphs[shape][next(self._lanes)](inputs[rows], places_of(padded))[: len(tokens)]

    def capture(self, shape: Shape, tokens: list[list[int]], metadata: AttentionMetadata) -> None:
        """Add a graph, if there is room for it. The given step is run several times."""
        assert self.kv_cache.graphs
        (padded, rows), programs = shape.padded(metadata), []
        example = self.convention.inputs(tokens, [()] * len(tokens), metadata)[rows], places_of(padded)

        def prepare(inputs: Tensor, places: Tensor) -> tuple[CacheView, Callable[[], Tensor]]:
            return (view := view_of(self.kv_cache, padded, places)), lambda: self._run(view, inputs)

        for lane in range(self.executor.depth):
            with NanReport().in_place_of_errors():
                size = shape.rows * shape.count
                program = record_step(self.kv_cache.graphs, lane, self.language_model, example, prepare, size)
            if program is None:
                return
            programs.append(program)
        self.graphs[shape] = programs

    def resize_cache(self, size: CacheSize) -> None:
        self.graphs = {}
        self.executor.collective_rpc(_resize, self.kv_cache, size)

    def _run(self, view: CacheView, inputs: Tensor) -> Tensor:
        metadata = view.access.metadata
        arguments = self.convention.arguments(inputs.to(self.device, non_blocking=True), metadata, view.as_argument())
        with scoped_value(current_view, view):
            logits = self.language_model(**arguments).logits
        view.end_step()
        return logits if metadata.keeps_all_logits else logits[:, -1]


def prepare_blocks(model: Any, memo: Memo) -> CpuProducts:
    """What each process does to its part of a model before it runs steps."""
    hook_blocks(model)
    return CpuProducts(() if model.forward.config.enforce_eager else model.modules(), memo)


def _only_last_token(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In a step, the logits of the other tokens would only take memory."""
    view = current_view.get()
    if view is None or view.access.metadata.keeps_all_logits or args[0].dim() != 3:
        return args
    return args[0][:, -1:], *args[1:]


@rpc
def _resize(plan: object, kv_cache: KVCache, size: CacheSize) -> None:
    kv_cache.resize(size)

"""Turns paged attention and graphs on, each once it has given the trial's logits on these GPUs.

A model's first start captures all its graphs. A later one captures the first, and each other when a step needs it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import astuple

import torch

from spanwise.engine.batch import Shift
from spanwise.findings import Finding
from spanwise.kernels import proof
from spanwise.kernels.paged.op import runs_on
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.utils.units import counted
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.backends.ragged import HAS_ATTENTION_INTERFACE
from spanwise.worker.budget import Budget
from spanwise.worker.cache import paged_attention
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import KVCache
from spanwise.worker.graphs import pool, sampling
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.sampling import SamplingGraphs
from spanwise.worker.graphs.steps import Shape, shapes_for
from spanwise.worker.rank_group import rpc
from spanwise.worker.trial import TRIAL_LENGTH, Trial

_WRONG = "gave other logits than generate()"


class FastDecoding:
    def __init__(self, trial: Trial, is_allowed: bool) -> None:
        self._trial, self._runner = trial, trial.runner
        self._may_capture = is_allowed and trial.runner.device.type == "cuda"
        self._notes = list(trial.runner.cpu_products.notes)
        if is_allowed and not self._may_capture and any(gpu.index >= 0 for gpu in trial.runner.ranks.plan.gpus):
            self._notes.append(proof.turned_off(pool.NAME, "these GPUs", "needs the embeddings on one of them"))
        self.gathers = True  # a decode step copies keys out of their pages
        self.sampling: SamplingGraphs | None = None
        self._postponed: set[Shape] = set()
        if self._may_capture:
            trial.prepare_proofs()
        if is_allowed and HAS_ATTENTION_INTERFACE:
            self._try_paged_attention()

    @property
    def in_use(self) -> set[tuple[str, str]]:
        """Each fast path's name, with a device of this process."""
        attention, graphs = self._runner.kv_cache.paged_attention, self._runner.graphs.values()
        used = {(pool.NAME, str(device)) for programs in graphs for device in programs[0].program.devices}
        used |= self._runner.cpu_products.in_use
        return used | (attention.in_use if attention else set()) | (self.sampling.in_use if self.sampling else set())

    def take_notes(self, from_all_ranks: bool = False) -> list[Finding]:
        """What has been turned off since the last call."""
        ranks, kv_cache = self._runner.ranks, self._runner.kv_cache
        by_rank = ranks.collective_rpc(_take_notes, kv_cache) if from_all_ranks else [_take_notes(None, kv_cache)]
        notes, self._notes = self._notes, []
        return [*(note for rank in by_rank for note in rank), *notes]

    def capture(self, budget: Budget, context: int, counts: Sequence[int]) -> None:
        """For steps of `counts` tokens in a row. The KV cache must be empty, since the proofs write to it."""
        runner = self._runner
        if not self._may_capture or context <= TRIAL_LENGTH + 1:
            return
        runner.ranks.collective_rpc(_open_pool, runner.kv_cache, budget.graph_room)
        graphs = runner.kv_cache.graphs
        if not graphs:  # they are blamed for a crash
            return
        if attention := runner.kv_cache.paged_attention:  # it may have failed a proof since the start
            self.gathers |= attention.devices != _gpus_of(runner.kv_cache)
        pads_freely = not self.gathers and (runner.is_ragged or runner.ranks.depth == 1)  # a mask goes to every stage
        shapes = shapes_for(budget.rows, counts, context, pads_freely, has_masks=not runner.is_ragged)
        have_passed = self._trial.memo.under("graphs", [*map(astuple, shapes)], self.gathers)
        self._postponed = set()
        if have_passed.recall():
            self._capture_all(graphs, shapes[:1])
            self._postponed = set(shapes[1:] if runner.graphs else ())
        if not (self._postponed or graphs.has_failed):
            self._capture_all(graphs, [shape for shape in shapes if shape not in runner.graphs])
        if not (runner.graphs or graphs.has_failed):
            self.stop_replaying("has no room beside the KV cache")
        if graphs.has_failed:
            return
        have_passed.keep(True)
        if not proof.is_barred(sampling.NAME, runner.device):
            vocabulary, postpones = self._trial.vocabulary, bool(self._postponed)
            self.sampling = SamplingGraphs(graphs, runner.device, vocabulary, budget.rows, postpones)
        self._note_eager_blocks()

    def shape_for(self, metadata: AttentionMetadata, shifts: Iterable[Shift] = ()) -> Shape | None:
        """The smallest graph that can take this step. If that was postponed, it is captured and proved now."""
        shifts, graphs = list(shifts), self._runner.kv_cache.graphs
        while graphs and (shape := self._runner.shape_for(metadata, shifts, self._postponed)):
            if shape not in self._postponed:
                return shape
            self._postponed.remove(shape)
            with self._trial.keeping_cache():
                self._capture_all(graphs, [shape])
        return None

    def shape_for_rows(self, rectangle: Rectangle) -> Shape | None:
        return self.shape_for(rectangle.metadata, (row.position_shift for row in rectangle.rows))

    def stop_replaying(self, failure: str) -> None:
        if self._may_capture and (graphs := self._runner.kv_cache.graphs):
            graphs.turn_off(failure)
        self._stay_eager()

    def _stay_eager(self) -> None:
        self._runner.graphs, self.sampling, self._may_capture = {}, None, False
        self._postponed = set()

    def _capture_all(self, graphs: GraphPool, shapes: Iterable[Shape]) -> None:
        """One that is wrong turns them all off."""
        with proof.proving(pool.NAME, graphs.devices):
            try:
                if not all(map(self._capture, shapes)):
                    graphs.turn_off(_WRONG + ", here or in a later stage" * (self._runner.ranks.depth > 1))
            except Exception as error:
                graphs.give_up(error)
        if graphs.has_failed:
            self._stay_eager()

    def _capture(self, shape: Shape) -> bool:
        """False if its graph is wrong. A shape that there is no room for stays eager."""
        self._trial.capture(shape)
        return shape not in self._runner.graphs or self._trial.decodes_in(shape.rows, shape.count, shape)

    def _try_paged_attention(self) -> None:
        runner, kv_cache = self._runner, self._runner.kv_cache
        if not any(runner.ranks.collective_rpc(_set_paged_attention, kv_cache, True)):
            self.gathers = bool(kv_cache.pages)
            return
        with proof.proving(paged_attention.NAME, kv_cache.paged_attention.devices if kv_cache.paged_attention else ()):
            try:
                self._trial.decodes_in(2)  # in which each layer compares the kernel with its own code
                before = kv_cache.gathers
                failure = None if self._trial.decodes_in(2) else _WRONG
                self.gathers = kv_cache.gathers > before
            except Exception as error:
                failure = proof.failed(paged_attention.NAME, _gpus_of(kv_cache), error)
        if failure:
            self._notes += [*self.take_notes(True), proof.turned_off(paged_attention.NAME, runner.device, failure)]
            self.gathers = True
            runner.ranks.collective_rpc(_set_paged_attention, kv_cache, False)

    def _note_eager_blocks(self) -> None:
        eager = next(iter(self._runner.graphs.values()))[0].program.eager
        names = [name for name, module in self._runner.model.named_modules() if module in eager]
        if names and not self._runner.ranks.plan.cpu_weights:
            which = names[0] + f" and {counted(len(names) - 1, 'other module')}" * (len(names) > 1)
            message = f"the code of {which} waits for the GPU, so it runs eagerly between the graphs."
            self._notes.append(Finding("fast-path", message, severity="note"))


def _gpus_of(kv_cache: KVCache) -> set[torch.device]:
    return {pages.device for pages in kv_cache.pages.values() if pages.is_cuda}


@rpc
def _set_paged_attention(plan: Plan, kv_cache: KVCache, is_on: bool) -> bool:
    gpus = _gpus_of(kv_cache) if is_on else ()
    devices = {device for device in gpus if runs_on(device) and not proof.is_barred(paged_attention.NAME, device)}
    longest = plan.longest_context or plan.context
    kv_cache.paged_attention = paged_attention.PagedAttention(devices, longest) if devices else None
    return bool(devices)


@rpc
def _open_pool(plan: Plan, kv_cache: KVCache, room: dict[GpuAllocation, int]) -> None:
    own = {gpu.index: room[gpu] for gpu in plan.gpus if gpu in room}
    is_barred = any(proof.is_barred(pool.NAME, torch.device("cuda", index)) for index in own)
    kv_cache.graphs = GraphPool(own) if own and not is_barred else None


@rpc
def _take_notes(plan: Plan | None, kv_cache: KVCache) -> list[Finding]:
    notes = []
    for source in (kv_cache.paged_attention, kv_cache.graphs):
        if source:
            notes += source.notes
            source.notes = []
    return notes

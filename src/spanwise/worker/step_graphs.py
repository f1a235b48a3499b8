"""Decode steps as graphs: the padded shapes that are captured, and the capture and replay of one."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from spanwise.engine.batch import MAX_SEQUENCES
from spanwise.planning.blocks import find_blocks
from spanwise.planning.experts import routed_experts
from spanwise.quantization.layers.experts import is_experts, is_packed
from spanwise.runtime.hooks import guarded
from spanwise.utils.scoped import patched, scoped_value
from spanwise.utils.units import MiB
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.views import CacheView, current_view
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.recorder import Program, Uncapturable

ROWS = (1, 4, 16, 32, MAX_SEQUENCES)
MASKED_KEYS = 2**20  # in a step that reads pages in place, where padding only lengthens the mask
_GATHERED_KEYS = 2**15  # in one that gathers them. With more, the GPU is slower than the launching
_SHORTEST = 512
_COPIED_EXPERTS = 128 * MiB  # in a layer. Copying more takes longer than waiting for the GPU


@dataclass(frozen=True, order=True)
class Shape:
    rows: int
    count: int  # of new tokens in a row
    length: int  # to which each row is padded, with those

    @property
    def size(self) -> tuple[int, int]:
        """Its new tokens and its keys, which is how its memory grows."""
        return self.rows * self.count, self.rows * self.length

    def holds(self, metadata: AttentionMetadata) -> bool:
        """Some padding must remain, since a model may take another branch without any."""
        return (
            self.count == metadata.count
            and len(metadata.rows) <= self.rows
            and metadata.past + self.count < self.length
        )

    def padded(self, metadata: AttentionMetadata) -> tuple[AttentionMetadata, list[int]]:
        """The step padded to this shape, and for each of its rows the index of the original one.

        The further ones repeat the shortest. They write what it does, to the same places, so they need no pages.
        """
        rows = list(range(len(metadata.rows)))
        rows += [min(rows, key=lambda row: metadata.rows[row].start)] * (self.rows - len(rows))
        padding = metadata.extra_padding + self.length - self.count - metadata.past
        return replace(
            metadata, rows=tuple(metadata.rows[row] for row in rows), extra_padding=padding, is_captured=True
        ), rows


def shapes_for(most_rows: int, counts: Sequence[int], context: int, pads_freely: bool, has_masks: bool) -> list[Shape]:
    """The smallest first. Unless padding is nearly free, there is a shape for each doubling of the length."""
    shapes = []
    for count in counts:
        for rows in sorted({min(rows, most_rows) for rows in ROWS if rows * count <= ROWS[-1]}):
            lengths = {longest := min(context, (MASKED_KEYS if pads_freely else _GATHERED_KEYS) // rows)}
            if not pads_freely:
                lengths |= {_SHORTEST << power for power in range((longest // _SHORTEST).bit_length())}
            elif not has_masks:  # only the block tables grow
                lengths.add(context)
            shapes += [Shape(rows, count, length) for length in sorted(lengths)]
    return shapes


@dataclass(frozen=True)
class StepProgram:
    program: Program
    view: CacheView  # that was recorded, and that eager blocks are given again
    model: Any

    def __call__(self, *inputs: Tensor) -> Any:
        with (
            scoped_value(current_view, self.view),
            guarded(self.model.forward) if self.program.eager else nullcontext(),
        ):
            return self.program(*inputs)


def record_step(
    pool: GraphPool,
    lane: Hashable,
    model: Any,
    inputs: Sequence[Tensor],
    prepare: Callable[..., tuple[CacheView, Callable[[], Any]]],
    size: tuple[int, int],
) -> StepProgram:
    """`prepare(*inputs)` gives a view of the KV cache, and the work of a step of that `size`.

    That is its rows, and each one's new tokens. The memory that the plan keeps for graphs is for those of one row.
    """
    views: list[CacheView] = []

    def step(*fixed: Tensor) -> Any:
        view, work = prepare(*fixed)
        views[:] = [view]
        return work()

    blocks = [block for block in find_blocks(model) if not any(each.is_meta for each in block.module.parameters())]
    experts = [model.get_submodule(name) for block in blocks for name in routed_experts(block)]
    rows, count = size
    if rows == 1:
        pool.use_reserve()
    with _without_waits(experts, rows * count) if pool.devices[0].type == "cuda" else nullcontext():
        modules = [*(block.module for block in blocks), *experts]
        program = pool.record(step, inputs, lane, modules, lambda: views[0].afresh())
    stacks = itertools.groupby(blocks, key=lambda block: block.name.rpartition(".")[0])
    if any(all(block.module in program.eager for block in stack) for _, stack in stacks):
        raise Uncapturable("each of the model's blocks waits for the GPU")
    return StepProgram(program, views[0], model)


@contextmanager
def _without_waits(experts: list[nn.Module], tokens: int) -> Iterator[None]:
    """On most cards `grouped_mm` waits for the GPU. `batched_mm` doesn't, but copies an expert for each token."""
    with ExitStack() as stack:
        layers: list[Any] = [module for module in experts if is_experts(module) and not is_packed(module)]
        for layer in (
            each for each in layers if each.config._experts_implementation == "grouped_mm" and len(each.down_proj)
        ):
            chosen = getattr(layer.config, "num_experts_per_tok", None) or len(layer.down_proj)
            if tokens * chosen * sum(weight[0].nbytes for weight in layer.parameters(recurse=False)) <= _COPIED_EXPERTS:
                stack.enter_context(patched(layer.config, _experts_implementation_internal="batched_mm"))
        yield

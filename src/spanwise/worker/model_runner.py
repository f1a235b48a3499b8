"""Runs a model's own forward pass on a batch, with a view of the KV cache in place of the cache that it would make."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.batch import CacheSize, Row, Shift
from spanwise.kernels.paged.entries import mask_maker
from spanwise.patches import attention_on_pages
from spanwise.runtime.host_embedding import gather, host_embeddings, prefetching
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import CACHE_NAMES, language_model_of
from spanwise.utils.scoped import scoped_value
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.backends.ragged import (
    HAS_ATTENTION_INTERFACE,
    CausalMask,
    RaggedView,
    hook_recurrent_layers,
    mask_unless_plain,
)
from spanwise.worker.cache.access import AttentionMetadata, CacheAccess, pack_locations
from spanwise.worker.cache.kv_cache import DynamicCacheSpec, KVCache, Unbatchable
from spanwise.worker.cache.views import CacheView, DynamicCacheView, StepView, current_view, hook_blocks, view_of
from spanwise.worker.cpu_linear import replace_float32_linears
from spanwise.worker.fusion import fuse_small_ops
from spanwise.worker.rank_group import RankGroup, rpc
from spanwise.worker.recurrence import fuse_recurrences
from spanwise.worker.replacements import Replacements
from spanwise.worker.step_graphs import Shape, StepProgram, record_step

_BUILT = frozenset({"input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_NAMES})
_LOGITS_KEPT = ("logits_to_keep", "num_logits_to_keep")


class CallConvention:
    def __init__(self, model: Any, call: dict[str, Any], index: int, has_keys: bool) -> None:
        """`call` has the keyword arguments that read the token at `index`. Raises `Unbatchable`.

        Without `has_keys`, the layers keep only states, and so there is no padding to mask.
        """
        self._has_keys = has_keys
        given = {name: value for name, value in call.items() if value is not None}
        self.cache_name = next((name for name in CACHE_NAMES if name in given), "")
        if not self.cache_name or getattr(given.get("input_ids"), "shape", None) != (1, 1):
            raise Unbatchable("it doesn't decode one token at a time from a cache")
        self._others = {name: value for name, value in given.items() if name not in _BUILT}
        for name, value in self._others.items():
            if isinstance(value, Tensor) and value.shape != (1, 1):
                raise Unbatchable(f"each of its steps takes {name}")
        self._needs_mask, self._needs_cache_position = "attention_mask" in given, "cache_position" in given
        parameters = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in parameters or any(
            each.kind is each.VAR_KEYWORD for each in parameters.values()
        )
        self.text_shift = shift_of(given["position_ids"], index) if "position_ids" in given else (0,)

    def inputs(self, tokens: list[list[int]], shifts: list[Shift], metadata: AttentionMetadata) -> Tensor:
        """A line for each row: its tokens, its start, and its shift. An empty shift stands for that of text."""
        by_axis = np.broadcast_arrays(*(shift or self.text_shift for shift in shifts))
        return torch.from_numpy(np.hstack([tokens, [[row.start] for row in metadata.rows], by_axis]).astype(np.int64))

    def arguments(self, inputs: Tensor, metadata: AttentionMetadata, cache: Any, is_ragged: bool) -> dict[str, Any]:
        """They are computed from `inputs` on its device, so that a graph can be replayed for other rows."""
        past, count, device = metadata.past, metadata.count, inputs.device
        starts, built = inputs[:, count : count + 1], {"input_ids": inputs[:, :count].contiguous()}
        if not is_ragged and (self._needs_mask or (self._has_keys and metadata.is_padded)):
            built["attention_mask"] = (torch.arange(past + count, device=device) >= past - starts).long()
        if self._takes_positions:
            firsts = (inputs[:, count + 1 :] + starts).T.contiguous()
            built["position_ids"] = firsts[..., None] + torch.arange(count, device=device)
        return self._completed(built, cache, past, trims_logits=not (is_ragged or metadata.keeps_all_logits))

    def ragged_arguments(self, rows: Sequence[Row], cache: Any, device: torch.device) -> dict[str, Any]:
        """For all these rows' tokens in one row."""
        shifts = np.broadcast_arrays(*(row.position_shift or self.text_shift for row in rows))
        positions = [
            shift[:, None] + np.arange(row.location.start, row.stop) for row, shift in zip(rows, shifts, strict=True)
        ]
        lines = np.vstack([np.concatenate([row.tokens for row in rows]), np.hstack(positions)]).astype(np.int64)
        inputs = torch.from_numpy(lines).to(device, non_blocking=True)
        built = {"input_ids": inputs[:1]} | ({"position_ids": inputs[1:, None]} if self._takes_positions else {})
        return self._completed(built, cache, cache.get_seq_length(), trims_logits=False)

    def _completed(self, built: dict[str, Tensor], cache: Any, past: int, trims_logits: bool) -> dict[str, Any]:
        """`built` has the ids, and positions with an axis for their kinds."""
        ids = built["input_ids"]
        if len(built.get("position_ids", ())) == 1:
            built["position_ids"] = built["position_ids"][0]
        if self._needs_cache_position:
            built["cache_position"] = torch.arange(past, past + ids.shape[1], device=ids.device)
        others = {
            name: value.repeat(*ids.shape) if isinstance(value, Tensor) else value
            for name, value in self._others.items()
            if trims_logits or name not in _LOGITS_KEPT
        }
        return others | built | {self.cache_name: cache}


def shift_of(position_ids: Tensor, index: int) -> Shift:
    """From the positions of the one token at `index`."""
    return tuple(position - index for position in position_ids.flatten().tolist())


class ModelRunner:
    def __init__(self, model: Any, convention: CallConvention, kv_cache: KVCache, ranks: RankGroup) -> None:
        self.model, self.convention, self.kv_cache, self.ranks = model, convention, kv_cache, ranks
        self.language_model = language_model_of(model)
        self.device = self.language_model.device
        self._host_tables = [each.weight for each in host_embeddings(self.language_model, self.device).values()]
        self.is_ragged = False  # the model has passed the ragged backend's trial, or is in it
        self.defers_masks = False  # in the padded backend too, a plain mask is left to the paged kernel
        # Each has a program for each step that may be in flight.
        self.graphs: dict[Shape, list[StepProgram]] = {}
        self._lanes = itertools.cycle(range(ranks.depth))
        self.replacements = Replacements(is_on=not model.forward.config.enforce_eager)
        prepare_blocks(model, self.replacements)
        if (head := self.language_model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(trim_logits)

    def start(
        self, rectangles: Sequence[Rectangle], nans: NanReport, shape: Shape | None
    ) -> Callable[[], list[Tensor]]:
        """Start a forward pass. Returns the function that waits for each rectangle's logits, finite or not."""
        if len(rectangles) > 1:
            return self.ranks.start(lambda: self.forward_ragged(rectangles, nans))
        rows, metadata = rectangles[0].rows, rectangles[0].metadata
        tokens, shifts = [row.tokens for row in rows], [row.position_shift for row in rows]
        return self.ranks.start(lambda: [self.forward(tokens, metadata, shifts, nans, shape)])

    def shape_for(
        self, metadata: AttentionMetadata, shifts: Iterable[Shift] = (), further: Iterable[Shape] = ()
    ) -> Shape | None:
        """The smallest shape that can take this step, of those that are captured and the `further` ones."""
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
        """One rectangle's logits: each row's last, or all of them if it keeps them. With `shape`, from that graph."""
        inputs = self.convention.inputs(tokens, shifts or [()] * len(tokens), metadata)
        with (nans or NanReport()).in_place_of_errors():
            if shape is None:
                return self._run(view_of(self.kv_cache, metadata), inputs)
            padded, rows = shape.padded(metadata)
            return self.graphs[shape][next(self._lanes)](*self._graph_inputs(inputs[rows], padded))[: len(tokens)]

    def forward_ragged(self, rectangles: Sequence[Rectangle], nans: NanReport | None = None) -> list[Tensor]:
        """Those of several rectangles, from one pass."""
        spec, metadata = self.kv_cache.spec, [rectangle.metadata for rectangle in rectangles]
        assert isinstance(spec, DynamicCacheSpec)
        view = RaggedView([DynamicCacheView(CacheAccess(self.kv_cache, each), spec) for each in metadata])
        rows = [row for rectangle in rectangles for row in rectangle.rows]
        with (nans or NanReport()).in_place_of_errors():
            logits = self._logits(view, self.convention.ragged_arguments(rows, view, self.device))
        sizes = [*map(len, view.logit_positions())]
        wanted = logits if logits.shape[1] == sum(sizes) else view.for_logits(logits)  # some code doesn't call its head
        return [
            part.unflatten(0, (len(each.rows), -1)) if each.keeps_all_logits else part
            for part, each in zip(wanted[0].split(sizes), metadata, strict=True)
        ]

    def capture(self, shape: Shape, tokens: list[list[int]], metadata: AttentionMetadata) -> None:
        """Add a graph, or raise `Uncapturable`. The given step is run several times."""
        assert self.kv_cache.graphs
        (padded, rows), programs = shape.padded(metadata), []
        example = self._graph_inputs(self.convention.inputs(tokens, [()] * len(tokens), metadata)[rows], padded)

        def prepare(inputs: Tensor, locations: Tensor, *embedded: Tensor) -> tuple[CacheView, Callable[[], Tensor]]:
            return (view := view_of(self.kv_cache, padded, locations)), lambda: self._run(view, inputs, embedded)

        for lane in range(self.ranks.depth):
            with NanReport().in_place_of_errors():
                size = shape.rows, shape.count
                programs.append(record_step(self.kv_cache.graphs, lane, self.language_model, example, prepare, size))
        self.graphs[shape] = programs

    def resize_cache(self, size: CacheSize) -> None:
        self.graphs = {}
        try:
            self.ranks.collective_rpc(_resize, self.kv_cache, size)
        except Exception:
            self.kv_cache.size = CacheSize()  # even if only another rank has failed, so that the next step tries again
            raise

    def _graph_inputs(self, inputs: Tensor, padded: AttentionMetadata) -> tuple[Tensor, ...]:
        """All that differs between two replays. That includes the tokens' rows of an embedding in host memory."""
        return inputs, pack_locations(padded), *gather(self._host_tables, inputs[:, : padded.count])

    def _run(self, view: CacheView, inputs: Tensor, embedded: Sequence[Tensor] = ()) -> Tensor:
        metadata = view.access.metadata
        inputs, *embedded = (each.to(self.device, non_blocking=True) for each in (inputs, *embedded))
        with prefetching(self._host_tables, inputs[:, : metadata.count], embedded) if embedded else nullcontext():
            logits = self._logits(view, self.convention.arguments(inputs, metadata, view.as_argument(), self.is_ragged))
        return logits if metadata.keeps_all_logits else logits[:, -1]

    def _logits(self, view: StepView, arguments: dict[str, Any]) -> Tensor:
        padded_maker = partial(mask_unless_plain, None) if self.defers_masks else None
        maker: Any = CausalMask.in_place_of if self.is_ragged else padded_maker
        self.kv_cache.has_gathered = False
        with scoped_value(current_view, view), scoped_value(mask_maker, maker):
            logits = self.language_model(**arguments).logits
        view.end_step()
        return logits


def prepare_blocks(model: Any, replacements: Replacements) -> None:
    """What each process does to its part of a model before it runs steps."""
    hook_blocks(model)
    fuse_recurrences(model, replacements)
    if HAS_ATTENTION_INTERFACE:
        hook_recurrent_layers(model)
        weakref.finalize(model, attention_on_pages.hold())
    fuse_small_ops(model, replacements)
    replace_float32_linears(model, replacements)


def trim_logits(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In a step, the logits of the other tokens would only take memory."""
    if (view := current_view.get()) is None or args[0].dim() != 3:
        return args
    if isinstance(view, RaggedView):
        return view.for_logits(args[0]), *args[1:]
    return args if view.access.metadata.keeps_all_logits else (args[0][:, -1:], *args[1:])


@rpc
def _resize(plan: object, kv_cache: KVCache, size: CacheSize) -> None:
    kv_cache.resize(size)

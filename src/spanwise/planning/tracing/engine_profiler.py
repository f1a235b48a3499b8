"""Finds the footprint of the engine: its KV cache, and a prefill chunk at the end of the context or one picture."""

from collections.abc import Callable
from copy import copy
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from typing import Any, Protocol

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import summary
from spanwise.hardware.attention import AMPERE, Capability
from spanwise.kernels.paged.ranked import MOST_DECODED
from spanwise.patches import quiet_libraries
from spanwise.planning.tracing.footprint import Footprint, HiddenStates, MemoryUse
from spanwise.planning.tracing.profiler import MemoryProfiler
from spanwise.planning.tracing.tracer import Tracer

_DECODE_ROWS = 16  # that a plan has room to sample for. A short context gets fewer
_TOKENS_FOR_A_ROW = 256
_MASK_BYTES = 5  # for a query and a key: the boolean mask, an additive one, and SDPA's aligned copy
_DRAFTED_ROWS = 32  # the most sequences that have drafts in one step
_DRAFT_COPIES = 8  # of a row's logits and its widest activation, in a pass and in its graph
_PENALTY_BYTES = 32  # for each token of a sequence, whose ids the penalties take to the GPU


@dataclass(frozen=True)
class NotChunked:
    """The engine may read this model's prompts in one piece, and is budgeted for that."""

    reason: str
    uses_generate: bool = False  # it is sure to answer every request with that


class ChunkTracer(Protocol):
    """Runs the engine's own steps on a skeleton. The worker has the one implementation, `StepTracer`."""

    traces: int

    def not_chunked(self, context: int, has_pictures: bool) -> NotChunked | None: ...

    def footprint(self, context: int, capability: Capability, batch: int, stages: int, picture: int) -> Footprint:
        """The KV cache for `batch` sequences, and the end of a prompt: a chunk, or a `picture` of that many tokens."""


# Takes the checkpoint, its skeleton, the tracer of that, and the inputs of some text prompt.
Engine = Callable[[Checkpoint, Any, Tracer, dict[str, Any]], ChunkTracer]


class EngineProfiler:
    def __init__(
        self,
        checkpoint: Checkpoint,
        chunks: ChunkTracer | None,
        whole: MemoryProfiler,
        one_picture: MemoryProfiler | None,
        stages: int,
    ) -> None:
        """`whole` has the footprint of a model that reads its prompts in one piece."""
        self._checkpoint, self._chunks, self._whole, self._one_picture = checkpoint, chunks, whole, one_picture
        self._stages = stages
        self._found: dict[tuple[int, bool], Footprint | NotChunked] = {}
        self._hidden_states: HiddenStates | None = None

    def footprint(self, context: int, capability: Capability) -> Footprint:
        found = self._chunked(context, capability)
        if isinstance(found, Footprint):
            return self._with_speculation(found, context)
        whole = self._whole.footprint(context, capability)
        if found.uses_generate:
            return whole
        return self._with_speculation(whole.in_one_step(self._checkpoint.options.batch), context)

    def with_hidden_states(self, hidden_states: HiddenStates) -> "EngineProfiler":
        """For an engine whose drafter reads those. It shares this one's traces."""
        profiler = copy(self)
        profiler._hidden_states = hidden_states
        return profiler

    def without_chunks(self) -> "EngineProfiler":
        """For a model that has failed that part of the start-up trial."""
        profiler = copy(self)
        profiler._chunks = None
        return profiler

    def not_chunked(self, context: int, capability: Capability) -> NotChunked | None:
        found = self._chunked(context, capability)
        return found if isinstance(found, NotChunked) else None

    def _with_speculation(self, found: Footprint, context: int) -> Footprint:
        if not self._hidden_states:
            return found
        rows, own = self._sampled_rows(context), found.non_block
        verifying = self._whole.sampling(max(MOST_DECODED, rows)) - self._whole.sampling(rows)
        found = replace(found, non_block=replace(own, held=own.held + verifying))
        return found.with_hidden_states(self._hidden_states, context, self._checkpoint.options.batch)

    def _sampled_rows(self, context: int) -> int:
        return max(self._checkpoint.options.batch, min(context // _TOKENS_FOR_A_ROW, _DECODE_ROWS))

    def _chunked(self, context: int, capability: Capability) -> Footprint | NotChunked:
        if self._chunks is None:
            return NotChunked("its chunks don't give the logits of generate()")
        key = context, capability >= AMPERE
        if key not in self._found:
            with quiet_libraries.held():
                self._found[key] = self._recall_or_measure(self._chunks, context, capability)
        return self._found[key]

    def _recall_or_measure(self, chunks: ChunkTracer, context: int, capability: Capability) -> Footprint | NotChunked:
        memo = self._whole.memo.under("engine", self._checkpoint.options.kv_cache, self._stages, context, capability)
        if known := memo.recall():
            return NotChunked(**known) if isinstance(known, dict) else Footprint.from_fields(*known)
        try:
            if verdict := chunks.not_chunked(context, bool(self._one_picture)):
                memo.keep(asdict(verdict))
                return verdict
            found = self._measure(chunks, context, capability)
        except Exception as error:  # a model's code can fail on a fake tensor in any way, which may not last
            return NotChunked(f"a chunk of a prompt can't be traced ({summary(error)})")
        if not found.caveats:
            memo.keep(astuple(found))
        return found

    def _measure(self, chunks: ChunkTracer, context: int, capability: Capability) -> Footprint:
        batch = self._checkpoint.options.batch
        picture = self._one_picture and self._one_picture.picture(context, capability)
        tokens = picture.picture_tokens if picture else 0
        text = chunks.footprint(context, capability, batch, self._stages, tokens)
        sampling = self._whole.sampling(self._sampled_rows(context)) + context * _PENALTY_BYTES
        found = text.mapped(lambda use: replace(use, on_main_gpu=use.on_main_gpu + sampling))  # they share its step
        if picture and self._one_picture:
            mask = tokens * context * _MASK_BYTES * self._one_picture.has_picture_mask(context)
            found = found.combined(picture.mapped(partial(_in_engine, mask)))
        return replace(found, in_order=False, is_step=True).with_margins(sampling)


class AssistantProfiler:
    """An assistant can't be traced without its target. It has no KV cache, and a pass has one token for each row."""

    def __init__(self, model: Any, blocks: int) -> None:
        config, text = model.config, model.config.get_text_config()
        widest = text.intermediate_size
        if config.use_ordered_embeddings:  # it copies the embeddings of the tokens that it scores
            scored = text.vocab_size // config.num_centroids * config.centroid_intermediate_top_k
            widest = max(widest, scored * text.hidden_size // _DRAFT_COPIES)
        working = _DRAFTED_ROWS * _DRAFT_COPIES * (text.vocab_size + widest) * model.dtype.itemsize
        self._footprint = Footprint(MemoryUse(working=working), (MemoryUse(),) * blocks, is_step=True).with_margins(0)

    def footprint(self, context: int, capability: Capability) -> Footprint:
        return self._footprint


def _in_engine(mask: int, use: MemoryUse) -> MemoryUse:
    """What `generate()` keeps of a picture is copied into a KV cache that is already there. Any `mask` is longer."""
    return replace(use, working=use.working + use.cache + mask, cache=0, state=0)

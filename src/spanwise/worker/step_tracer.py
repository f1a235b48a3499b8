"""Runs the engine's steps on fake tensors, so that a plan knows before loading what the start-up trial will find.

The KV cache, its views and the attention are the worker's own, so a plan follows whatever those allocate.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from spanwise.checkpoint.adapters import needs_wrapper, read_adapter_config
from spanwise.checkpoint.model import Checkpoint
from spanwise.engine.batch import PAGE_SIZE, CacheLocation, CacheSize, pages_for
from spanwise.engine.scheduler import IDLE_PREFILL_CHUNK, PREFILL_CHUNK
from spanwise.hardware.attention import AMPERE, Capability
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.entries import mask_maker
from spanwise.kernels.paged.ranked import TRITON, PagedKernel
from spanwise.patches import attention_on_pages
from spanwise.planning.pictures import reads_pictures_apart
from spanwise.planning.tracing.allocations import AllocationTrace
from spanwise.planning.tracing.engine_profiler import NotChunked
from spanwise.planning.tracing.fake_tensors import CPU, TooManyOps, fake_tensor_mode
from spanwise.planning.tracing.footprint import Footprint, MemoryUse
from spanwise.planning.tracing.tracer import Tracer
from spanwise.runtime.generation_config import has_beams, stored_config
from spanwise.runtime.recording import ORDINARY_TOKEN, Recording, language_model_of, record, trial_tokens
from spanwise.utils.lazy_tensor import LazyTensor
from spanwise.utils.override import Override
from spanwise.utils.scoped import scoped_value
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker.backends.ragged import HAS_ATTENTION_INTERFACE, CausalMask
from spanwise.worker.budget import CacheSizes, largest_chunk
from spanwise.worker.cache.access import AttentionMetadata, CacheAccess
from spanwise.worker.cache.kv_cache import CacheCost, KVCache, Name, Unbatchable, spec_of
from spanwise.worker.cache.paged_attention import PagedAttention
from spanwise.worker.cache.views import current_view, view_of
from spanwise.worker.long_context import length_limit
from spanwise.worker.model_runner import CallConvention, trim_logits
from spanwise.worker.trial import TRIAL_LENGTH

_SMALLEST_CHUNK = 64
_EXACT_CONTEXT = 8192
_MASK_ENTRIES = 2**24  # of a chunk in the padded backend: its tokens times the context
_TABLE_BYTES = 2  # for each token of the context: the block tables, as they are uploaded and as indices


@dataclass(frozen=True)
class _Started:
    convention: CallConvention
    kv_cache: KVCache
    costs: dict[int, CacheCost]  # by block


@dataclass(frozen=True)
class _Chunk:
    footprint: Footprint
    gathers: bool  # attention copies its keys out of their pages, so the footprint is that of one context only


class StepTracer:
    def __init__(self, checkpoint: Checkpoint, model: Any, tracer: Tracer, example: dict[str, Any]) -> None:
        """`model` is the skeleton, and `example` has the inputs of a text prompt."""
        self._checkpoint, self._model, self._tracer, self._example = checkpoint, model, tracer, example
        self._language_model = language_model_of(model)
        self._is_ragged = HAS_ATTENTION_INTERFACE
        self._longest_chunk = IDLE_PREFILL_CHUNK
        self._chunks: dict[tuple[int, bool], dict[int, _Chunk]] = defaultdict(dict)  # by tokens and card, then context
        self.traces = 0

    def not_chunked(self, context: int, has_pictures: bool) -> NotChunked | None:
        checkpoint, config = self._checkpoint, self._language_model.config
        try:
            if checkpoint.adapter and needs_wrapper(read_adapter_config(checkpoint.adapter)):
                raise Unbatchable("its adapter works on each prompt as a whole")
            if config.is_encoder_decoder:
                raise Unbatchable("it has an encoder")
            if has_beams(stored_config(checkpoint)):
                raise Unbatchable("its generation config asks for beam search")
            if context <= TRIAL_LENGTH:
                raise Unbatchable("its context is tiny")
            if has_pictures and not reads_pictures_apart(self._model):
                return NotChunked("a prompt is read in one step up to its last picture")
            if (limit := length_limit(config)) and context > limit:
                return NotChunked(f"beyond {limit:,} tokens its positions depend on the length of the prompt")
            if self._drops_state:
                return NotChunked("its code starts its recurrent state afresh when it is given several tokens")
        except Unbatchable as reason:
            return NotChunked(str(reason), uses_generate=True)
        return None

    def footprint(self, context: int, capability: Capability, batch: int, stages: int, picture: int) -> Footprint:
        """The KV cache for `batch` sequences, and the end of a prompt: a chunk, or a `picture` of that many tokens."""
        costs, chunk = self._started.costs, self._chunk(context, capability)
        step = chunk.footprint
        if chunk.gathers and step.chunk < picture < context:  # otherwise the picture's own trace has all that it takes
            step = step.combined(replace(self._trace_chunk(picture, context, capability).footprint, chunk=0))
        sizes = CacheSizes.of(costs.values(), batch, max(largest_chunk(context, stages) * stages, picture))
        size = sizes.planned(context)

        def with_cache(use: MemoryUse, cost: CacheCost) -> MemoryUse:
            return replace(
                use,
                cache=cost.of(size),
                state=cost.state * batch,
                per_token=cost.page.total() // PAGE_SIZE,
                window=max((window or 0 for window in cost.page), default=0),
                on_main_gpu=use.on_main_gpu + context * _TABLE_BYTES,
                shared=use.shared + context * _TABLE_BYTES,
            )

        blocks = tuple(use and with_cache(use, costs[index]) for index, use in enumerate(step.blocks))
        return replace(step, blocks=blocks)

    @property
    def _started(self) -> _Started:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    @cached_property
    def _outcome(self) -> _Started | Exception:
        """A failure is kept too, since it would be the same at every context."""
        try:
            return self._start()
        except Exception as error:  # a model's code can fail on a fake tensor in any way
            return error

    def _start(self) -> _Started:
        """As in the trial. Raises `Unbatchable`."""
        tokens, seen = trial_tokens(TRIAL_LENGTH), list[Recording]()
        settings: dict[str, Any] = {"use_cache": True} | ({"cache_implementation": None} if TRANSFORMERS_5 else {})
        self._tracer.measure_with_fallback(
            lambda: seen.append(record(self._model, self._example, tokens, 2, **settings)), AMPERE
        )
        if len(seen[-1].logits) != 2:
            raise Unbatchable("its generate() doesn't call its forward pass once for each token")
        spec = spec_of(seen[-1].cache, TRIAL_LENGTH)
        with fake_tensor_mode(AllocationTrace(), AMPERE):  # in which the call's positions have values
            convention = CallConvention(self._language_model, seen[-1].last_call, TRIAL_LENGTH - 1, spec.has_keys)
        size = CacheSize(dict.fromkeys(spec.windows, 1), states=1)
        kv_cache = KVCache(spec, size, is_8bit=bool(self._checkpoint.options.kv_cache))
        self._step(convention, kv_cache, TRIAL_LENGTH - 1, 0, AMPERE)  # a layer's tensors are made when it first writes
        return _Started(convention, kv_cache, self._costs_by_block(kv_cache))

    @cached_property
    def _drops_state(self) -> bool:
        """Whether a chunk ignores the state that the tokens before it have left, as Mamba's scan does."""
        started, states = self._started, list[_WatchedState]()

        def read_state(access: CacheAccess, name: Name) -> Tensor | None:
            if (state := CacheAccess.read_state(access, name)) is not None and name[1].startswith("recurrent_states"):
                states.append(state := _WatchedState.of(state))
            return state

        if any(kind.startswith("recurrent_states") for _, kind in started.kv_cache.states):
            self._step(started.convention, started.kv_cache, 2, 1, AMPERE, read_state)
        return not all(state.was_read for state in states)

    def _costs_by_block(self, kv_cache: KVCache) -> dict[int, CacheCost]:
        """A block that the last trace has skipped keeps as much as the one of its kind that ran."""

        def made_by(block: int, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
            allocations = {name: AllocationTrace.allocation_of(tensor) for name, tensor in tensors.items()}
            return {name: tensors[name] for name, each in allocations.items() if each and each.block == block}

        parts = {
            block: replace(kv_cache, pages=made_by(ran, kv_cache.pages), states=made_by(ran, kv_cache.states))
            for block, ran in self._tracer.stand_ins.items()
        }
        found = {name for part in parts.values() for name in (*part.pages, *part.states)}
        if found != {*kv_cache.pages, *kv_cache.states}:
            raise LookupError("its cache is written outside its blocks")
        return {block: part.costs()[-1] for block, part in parts.items()}

    def _chunk(self, context: int, capability: Capability) -> _Chunk:
        """In the ragged backend if the model's code allows that, and with fewer tokens if it loops over them."""
        tokens, wanted = min(largest_chunk(context, 1), self._longest_chunk), context
        if not (self._is_ragged and self._has_kernel(capability)):  # masks grow with the chunk times the context
            tokens = min(tokens, PREFILL_CHUNK, context // 4)
        if not self._is_ragged:  # and nothing bounds them
            tokens = min(tokens, max(_MASK_ENTRIES // context, _SMALLEST_CHUNK))
        elif context > _EXACT_CONTEXT:  # attention is cut into parts there, so a trace of a longer one adds little
            context = 1 << (context - 1).bit_length()
        known = self._chunks[tokens, capability >= AMPERE]
        if found := known.get(context) or next((each for each in known.values() if not each.gathers), None):
            return found
        try:
            known[context] = self._trace_chunk(tokens, context, capability)
        except TooManyOps:
            if tokens <= _SMALLEST_CHUNK:
                raise
            self._longest_chunk = _SMALLEST_CHUNK
        except Exception:  # code that uses its mask or its keys itself fails in any way
            if not self._is_ragged:
                raise
            self._is_ragged = False
        return self._chunk(wanted, capability)

    def _has_kernel(self, capability: Capability) -> bool:
        can_run = HAS_ATTENTION_INTERFACE and capability >= AMPERE and bool(find_spec("triton"))
        return can_run and not self._checkpoint.options.enforce_eager

    def _trace_chunk(self, tokens: int, context: int, capability: Capability) -> _Chunk:
        is_paged, kv_cache = self._has_kernel(capability), self._started.kv_cache
        kv_cache.paged_attention = _AssumedProved({CPU}, context) if is_paged else None
        kv_cache.is_ragged, kv_cache.has_gathered = self._is_ragged, False
        self.traces += 1
        footprint = self._step(self._started.convention, kv_cache, tokens, context - tokens, capability)
        gathers = kv_cache.has_gathered or not self._is_ragged
        if is_paged:  # a prompt's first chunk has nothing in pages, so the model's own attention runs
            footprint = footprint.combined(self._step(self._started.convention, kv_cache, tokens, 0, capability))
        return _Chunk(replace(footprint, chunk=tokens), gathers)

    def _step(
        self,
        convention: CallConvention,
        kv_cache: KVCache,
        tokens: int,
        past: int,
        capability: Capability,
        read_state: Callable[[CacheAccess, Name], Tensor | None] = CacheAccess.read_state,
    ) -> Footprint:
        """One row, whose every page is the first."""
        tables = dict.fromkeys(kv_cache.size.pages, [0] * pages_for(1 + tokens))
        location = CacheLocation(min(past, 1), tables, state_to=0)
        metadata = AttentionMetadata((location,), tokens, extra_padding=max(past - 1, 0))
        inputs = convention.inputs([[ORDINARY_TOKEN] * tokens], [()], metadata)
        view, is_ragged = view_of(kv_cache, metadata), kv_cache.is_ragged

        Override(view.access, "read_state", partial(read_state, view.access))
        Override(view.access, "read_for_attention", partial(_marked_as_cached, view.access))

        def run() -> None:
            self._language_model(**convention.arguments(inputs.clone(), metadata, view.as_argument(), is_ragged))

        maker = (_MaskOverPages if past else CausalMask).in_place_of if is_ragged else None
        with self._hooked(view.run_block), scoped_value(current_view, view), scoped_value(mask_maker, maker):
            return self._tracer.measure(run, capability)

    @contextmanager
    def _hooked(self, run_block: Callable[..., Any]) -> Iterator[None]:
        """The hooks that a loaded model gets from the `ModelRunner`. A skeleton keeps none."""

        def call(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return run_block(layer, forward, args, kwargs)

        with ExitStack() as stack:
            layer = 0
            for block in self._tracer.blocks:
                stack.enter_context(Override(block.module, "forward", partial(call, layer, block.module.forward)))
                layer = 0 if block.ends_stack else layer + 1
            if (head := self._language_model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(trim_logits))
            if HAS_ATTENTION_INTERFACE:
                stack.enter_context(attention_on_pages.held())
            yield


class _WatchedState(LazyTensor):
    """Notes whether its values are used before they are written over."""

    state: Tensor
    was_read = was_written = False

    @classmethod
    def of(cls, state: Tensor) -> "_WatchedState":
        watched = state.as_subclass(cls)
        watched.state = state
        return watched

    def resolved(self) -> Tensor:
        self.was_read |= not self.was_written
        return self.state

    def copy_(self, *args: Any, **kwargs: Any) -> Tensor:
        self.was_written = True
        return self.state.copy_(*args, **kwargs)


def _marked_as_cached(access: CacheAccess, name: Name) -> Tensor:
    """Whatever a model's code makes of these keys or values is another object, without the mark."""
    entries = CacheAccess.read_for_attention(access, name)
    vars(entries)["is_as_cached"] = True
    return entries


class _MaskOverPages(CausalMask):
    """A ragged pass has no one tensor of cached keys, so they must reach the attention function untouched."""

    def attend(self, own: Any, layer: Any, query: Tensor, key: Any, value: Any, **options: Any) -> Any:
        if not getattr(key, "is_as_cached", False):
            raise Unbatchable("its own code reads the cached keys")
        return super().attend(own, layer, query, key, value, **options)


class _AssumedProved(PagedAttention):
    """If the kernel fails a proof on the card, the worker finds the context that the plain path has room for."""

    def attend(self, *args: Any, **kwargs: Any) -> Any:
        self._is_standard[args[3]] = True
        return super().attend(*args, **kwargs)

    def reads_pages(self, device: object, count: int) -> bool:
        return True

    def _proved_kernel(self, call: PagedCall) -> PagedKernel:
        return TRITON

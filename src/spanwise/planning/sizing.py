"""What one checkpoint needs, and where it fits, under any options. Skeletons and traces are made once."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from spanwise.checkpoint.adapters import resize_embeddings
from spanwise.checkpoint.assistant import is_assistant
from spanwise.checkpoint.draft import read_draft
from spanwise.checkpoint.memo import memo_of
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.weights import match_weights
from spanwise.compat.dtypes import main_dtype
from spanwise.compat.own_code import is_own_code
from spanwise.config import MTP, LoadOptions
from spanwise.findings import raise_errors
from spanwise.hardware.attention import requested_attention
from spanwise.hardware.gpus import Gpu
from spanwise.kernels.sinks import attend_in_parts
from spanwise.planning.blocks import blocks_by_name
from spanwise.planning.checks import check_checkpoint
from spanwise.planning.layout import Layout, PlacementProblem, planned_context
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.pipeline import split_points_for
from spanwise.planning.precision import Decision, as_built, choose_dtype
from spanwise.planning.shard_sizes import ShardSizes
from spanwise.planning.tensor_parallel import ShardedProblem, require_shardable
from spanwise.planning.tracing.dummy_inputs import DummyInputs
from spanwise.planning.tracing.engine_profiler import Engine, EngineProfiler
from spanwise.quantization.loading import pack_skeleton
from spanwise.quantization.mtp import head_skeleton
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.selection import quantization_of, while_loading
from spanwise.sharding.loading import require_sliceable
from spanwise.sharding.packed import alignment
from spanwise.sharding.search import find_sharding, require_enough
from spanwise.sharding.sharding import Sharding
from spanwise.utils.scoped import scoped_value

Placement = tuple[PlacementProblem, Layout]
DraftSize = Callable[[Checkpoint, Sequence[Gpu]], int]  # all that a draft model takes on these GPUs


class Sizer:
    def __init__(self, checkpoint: Checkpoint, draft_size: DraftSize, engine: Engine | None = None) -> None:
        """Without an `engine`, the needs are those of `generate()`. A pooling model's are the same either way."""
        self.checkpoint, self._draft_size, options = checkpoint, draft_size, checkpoint.options
        self._engine = None if options.pools else engine
        self._known: dict[tuple[Any, ...], Any] = {}
        dtype = self.dtype(options, ()).value
        self.model = self._skeleton(options, dtype)
        # An adapter may resize the embedding, and loading it changes the model, so it gets a skeleton of its own.
        base = checkpoint.skeleton(dtype) if checkpoint.adapter else self.model
        self._stored = quantization_of(checkpoint)
        self._recipe: Recipe | None = None
        if isinstance(self._stored, PackedCheckpoint):
            self._recipe, self._matches = self._stored.recipe(checkpoint, base, blocks_by_name(base))
        else:
            self._matches = match_weights(checkpoint, base, checkpoint.headers.tensors)
        self.findings = tuple(check_checkpoint(checkpoint, self._stored, base, self._matches))

    @property
    def is_quantized_already(self) -> bool:
        return bool(self._stored)

    @property
    def traces(self) -> int:
        """How many have been made. They take most of the time."""
        whole = sum(each.whole_profiler.traces for (kind, *_), each in self._known.items() if kind == "needs")
        return whole + sum(each.traces for (kind, *_), each in self._known.items() if kind == "chunks")

    def forget_pictures(self) -> None:
        """Free the pixels of the pictures that were traced, since a plan's needs outlive the planning."""
        for inputs in (each for each in self._known.values() if isinstance(each, DummyInputs)):
            inputs.forget_pictures()

    def context(self, options: LoadOptions) -> int:
        return planned_context(self.checkpoint, options)

    def images(self, options: LoadOptions) -> int:
        return (1 if options.images is None else options.images) if self.checkpoint.takes_images else 0

    def dtype(self, options: LoadOptions, gpus: Sequence[Gpu]) -> Decision:
        wanted = choose_dtype(self._checkpoint(options), gpus)
        return as_built(wanted, main_dtype(self._skeleton(options, wanted.value)), options.dtype)

    def on_cpu(self, options: LoadOptions) -> Placement:
        problem = self.problem(options, ())
        if isinstance(problem, ShardedProblem):
            return problem, problem.on_cpu()
        return problem, Layout({"": "cpu"}, (), problem.needs.host_weights.total + problem.draft)

    def problem(self, options: LoadOptions, gpus: Sequence[Gpu]) -> PlacementProblem:
        needs, stages, context = self.needs(options, gpus), _stages(gpus), self.context(options)
        if stages > 1 and needs.split_points is None:
            raise_errors(self.findings)  # damaged files would be taken for a model that can't be traced
            find = partial(split_points_for, self.checkpoint, needs.of_load, stages, context)
            needs.split_points = self._once(("split points", stages), find)
        if options.shard_count == 1:
            return PlacementProblem(needs, gpus, options, self._drafter_size(needs, options, gpus))
        sharding = self._once(("sharding",), self._sharding)
        sizes = self._once(("shard sizes", id(needs.model)), lambda: ShardSizes(needs, sharding))
        together = partial(alignment, needs.model, needs.recipe, sharding)
        divide = self._once(
            ("divide", id(needs.recipe)), lambda: cache(partial(sharding.divide, alignment=cache(together())))
        )
        drafter = self._drafter_size(needs, options, gpus)
        return ShardedProblem(needs, gpus, options, drafter, by_speed=True, sizes=sizes, divide=divide)

    def _sharding(self) -> Sharding:
        raise_errors(self.findings)  # damaged files would be taken for a model that can't be sharded
        require_shardable(self.checkpoint)
        require_sliceable(self.checkpoint, self._stored)
        sharding = find_sharding(self.model, memo_of(self.checkpoint))
        require_enough(sharding, self.checkpoint.name)
        return sharding

    def _drafter_size(self, needs: MemoryNeeds, options: LoadOptions, gpus: Sequence[Gpu]) -> int:
        if not options.draft_model:
            return needs.head_weights(on_cpu=not gpus)
        draft, roomy = self._draft(options, gpus), [replace(g, free=sys.maxsize, unified=False) for g in gpus[:1]]
        key = "draft size", draft.options.dtype, self.context(options), *(gpu.capability for gpu in roomy)
        return self._once(key, lambda: self._draft_size(draft, roomy))

    def needs(self, options: LoadOptions, gpus: Sequence[Gpu]) -> MemoryNeeds:
        plain = self._plain_needs(options, gpus)
        if options.speculate == MTP:
            head = self._head(options, gpus)
            return self._once(("with head", id(plain)), lambda: plain.drafting_from(head.state_size, head))
        if options.draft_model and is_assistant(draft := self._draft(options, gpus)):
            state_size = draft.config.backbone_hidden_size
            return self._once(("with assistant", id(plain)), lambda: plain.drafting_from(state_size))
        return plain

    def _draft(self, options: LoadOptions, gpus: Sequence[Gpu]) -> Checkpoint:
        context, dtype = self.context(options), self.dtype(options, gpus).value
        key = "draft", options.dtype, context, dtype
        return self._once(key, lambda: read_draft(self._checkpoint(options), context, dtype))

    def _head(self, options: LoadOptions, gpus: Sequence[Gpu]) -> Any:
        dtype, quantize = self.dtype(options, gpus).value, None if self.is_quantized_already else options.quantize
        return self._once(("head", dtype, quantize), lambda: head_skeleton(self._checkpoint(options), dtype, quantize))

    def _plain_needs(self, options: LoadOptions, gpus: Sequence[Gpu]) -> MemoryNeeds:
        """Without speculation."""
        whole = self._whole_needs(options, gpus)
        if (engine := self._engine) is None:
            return whole
        if is_assistant(self.checkpoint):
            return whole.as_assistant()
        checkpoint, stages, profiler = self._checkpoint(options), _stages(gpus), whole.whole_profiler

        def find() -> MemoryNeeds:
            key = "chunks", id(whole.model), bool(whole.library_layers), options.kv_cache
            chunks = self._once(key, lambda: engine(checkpoint, whole.model, profiler.tracer, profiler.text_example()))
            has_pictures = self.images(options) and not checkpoint.has_damaged_processor
            one = replace(options, batch=1, images=1)
            picture = self._whole_needs(one, gpus).whole_profiler if has_pictures else None
            in_engine = EngineProfiler(checkpoint, chunks, profiler, picture, stages)
            of_load = self._whole_needs(replace(options, images=min(self.images(options), 1)), gpus)
            return whole.in_engine(checkpoint, in_engine, of_load)

        return self._once(("engine", id(whole), options.kv_cache, stages), find)

    def _whole_needs(self, options: LoadOptions, gpus: Sequence[Gpu]) -> MemoryNeeds:
        dtype, quantize = self.dtype(options, gpus).value, None if self.is_quantized_already else options.quantize
        checkpoint = self._checkpoint(options)
        # A guess at the pictures' memory, for want of a processor that loads, would give a false verdict.
        images = 0 if checkpoint.has_damaged_processor else self.images(options)
        workload = options.batch, images, options.picture_limits

        def find() -> MemoryNeeds:
            quantization, recipe = self._stored, self._recipe
            if quantize:
                quantization = asked = while_loading(quantize)
                blocks = blocks_by_name(self.model)
                recipe = self._once((quantize,), lambda: asked.recipe(checkpoint, self.model, blocks, self._matches))
            inputs = self._once(("inputs", *workload), lambda: DummyInputs(checkpoint, options.batch, images))
            model = self._skeleton(options, dtype, recipe)
            return MemoryNeeds(checkpoint, model, quantization, recipe, self._matches, inputs)

        return self._once(("needs", dtype, quantize, *self._attention(options), *workload), find)

    def _checkpoint(self, options: LoadOptions) -> Checkpoint:
        limited = self._once(("pictures", options.picture_limits), lambda: self.checkpoint.with_picture_limits(options))
        return limited.with_options(options)

    def _skeleton(self, options: LoadOptions, dtype: str, recipe: Recipe | None = None) -> Any:
        is_eager, has_plain_branch = self._attention(options)

        def build() -> Any:
            with scoped_value(
                requested_attention, "eager" if has_plain_branch else options.attention.replace("flash", "auto")
            ):
                model = self.checkpoint.skeleton(dtype, "eager" if is_eager else None)
            resize_embeddings(model, self.checkpoint.adapter_headers.tensors)
            if not is_eager:
                attend_in_parts(model)
            if recipe:
                pack_skeleton(model, recipe)
            return model

        return self._once(("skeleton", dtype, is_eager, has_plain_branch, id(recipe)), build)

    def _attention(self, options: LoadOptions) -> tuple[bool, bool]:
        """Whether it is eager, and whether a model's own code is kept from its FlashAttention branch by the CPU."""
        return options.attention == "eager", options.may_use_cpu and is_own_code(self.checkpoint.model_class)

    def _once(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


def _stages(gpus: Sequence[Gpu]) -> int:
    return gpus[-1].stage + 1 if gpus else 1

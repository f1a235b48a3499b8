"""The memory that a model needs, in one dtype and one quantization, before it is divided among GPUs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.adapters import adapter_sizes
from spanwise.checkpoint.host_embedding import movable_embedding
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.checkpoint.weights import WeightMatch
from spanwise.config import DEFAULT_CONTEXT
from spanwise.hardware.attention import Capability
from spanwise.kernels.kv_quantization import stored_bytes
from spanwise.kernels.paged.ranked import MOST_DECODED
from spanwise.planning.blocks import blocks_by_name, find_blocks, place_of
from spanwise.planning.experts import largest_merged_weight, routed_experts
from spanwise.planning.tracing.dummy_inputs import DummyInputs
from spanwise.planning.tracing.engine_profiler import AssistantProfiler, EngineProfiler, NotChunked
from spanwise.planning.tracing.footprint import BlockCache, GpuUsage, HiddenStates
from spanwise.planning.tracing.profiler import MemoryProfiler
from spanwise.planning.tracing.split_points import SplitPoints
from spanwise.planning.weight_sizes import WeightSizes, table_sizes, tensor_sizes
from spanwise.quantization.layers.experts import is_experts
from spanwise.quantization.layers.linear import JoinedLinear, PackedLinear
from spanwise.quantization.library import LibraryQuantization
from spanwise.quantization.linear import is_linear, widths
from spanwise.quantization.loading import scratch_to_load
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.scheme import Quantization
from spanwise.utils.torch_internals import allocation_size

_GRAPH_TOKENS = 2
_STATE_COPIES = 6  # of a layer's recurrent state, while a token updates it
_LOGIT_BYTES = 16  # in float32, before and after the guards' check, and with room for a pool's fragments


class MemoryNeeds:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        quantization: Quantization | None,
        recipe: Recipe | None,
        matches: Sequence[WeightMatch],
        dummy_inputs: DummyInputs,
    ) -> None:
        """`model` has the packed layers of `recipe` already. Those of a library are accounted for here."""
        self.model, self.quantization, self.recipe = model, quantization, recipe
        self.matches = matches
        self.blocks = find_blocks(model)
        self.library_tensors: Sequence[WeightMatch] = ()  # of a checkpoint that a library keeps quantized
        self.library_layers: dict[str, nn.Module] = {}
        self.can_offload = True
        self.options, self._vocabulary = checkpoint.options, embedding_rows(model) or 0

        sizes, itemsize = tensor_sizes(model), model.dtype.itemsize
        adapted = adapter_sizes(checkpoint, model)  # counted in float32, which PEFT may keep an adapter in
        in_adapter = {name: allocation_size(count * torch.float32.itemsize) for name, count in adapted.items()}
        self.host_weights = WeightSizes.of(sizes | in_adapter | table_sizes(model), self.blocks)
        self.while_loading = max(
            largest_merged_weight(model, matches, sizes), scratch_to_load(recipe, itemsize) if recipe else 0
        )
        scratch: dict[nn.Module, tuple[int, int]] = {}
        if isinstance(quantization, LibraryQuantization):
            sizes, scratch = self._in_library(quantization, matches, sizes)
        for layer in _adapted_layers(adapted, model):  # LoRA's branch, scaled, then added
            per_row, per_call = scratch.get(layer, (0, 0))
            scratch[layer] = per_row + 3 * itemsize * widths(layer)[1], per_call
        self.weights = WeightSizes.of(sizes | in_adapter, self.blocks)
        self.split_points: SplitPoints | None = None  # for a pipeline
        self.whole_profiler = MemoryProfiler(checkpoint, model, self.blocks, scratch, dummy_inputs)
        self.profiler: MemoryProfiler | EngineProfiler | AssistantProfiler = self.whole_profiler
        self.embedding = movable_embedding(checkpoint, model)  # the name of a table that can be in host memory
        self.drafts_from_states = False  # an MTP head or an assistant reads the model's hidden states
        self.head: Any = None  # the skeleton of an MTP head that drafts
        self._of_load: MemoryNeeds | None = None

    def in_engine(self, checkpoint: Checkpoint, profiler: EngineProfiler, of_load: "MemoryNeeds") -> "MemoryNeeds":
        """The needs of the same weights in the engine."""
        needs = copy(self)
        needs.profiler, needs.options, needs._of_load = profiler, checkpoint.options, of_load
        return needs

    def drafting_from(self, state_size: int, head: Any = None) -> "MemoryNeeds":
        """With a drafter that reads hidden states of that size: an MTP `head`, or else an assistant."""
        needs, dtype = copy(self), self.model.dtype
        needs.drafts_from_states, needs.head = True, head
        if isinstance(self.profiler, EngineProfiler):
            computed = state_size * dtype.itemsize
            stored = stored_bytes(state_size, dtype) if self.options.kv_cache else computed
            needs.profiler = self.profiler.with_hidden_states(HiddenStates(computed, stored, bool(head)))
        return needs

    def as_assistant(self) -> "MemoryNeeds":
        """The needs of an assistant itself, while it drafts in the engine."""
        needs = copy(self)
        needs.profiler = AssistantProfiler(self.model, len(self.blocks))
        return needs

    def head_weights(self, on_cpu: bool) -> int:
        """The bytes of the MTP head's own weights, or 0."""
        if not self.head:
            return 0
        return sum((tensor_sizes(self.head) | (table_sizes(self.head) if on_cpu else {})).values())

    def without_chunks(self) -> "MemoryNeeds":
        """The engine's needs if it reads each prompt in one step."""
        needs = copy(self)
        if isinstance(self.profiler, EngineProfiler):
            needs.profiler = self.profiler.without_chunks()
        return needs

    @property
    def for_engine(self) -> bool:
        return self._of_load is not None

    @property
    def of_load(self) -> "MemoryNeeds":
        """The needs of `generate()`. Beside the engine's they are for one picture at most, which is quick to trace."""
        return self._of_load or self

    @property
    def host_embedding(self) -> str | None:
        """The embedding, if a plan may choose to leave it there. `load` puts nothing on the CPU unasked."""
        return self.embedding if self.for_engine and self.can_offload else None

    @property
    def least_weights(self) -> int:
        """The bytes that must be on GPUs, unless some are offloaded."""
        return self.weights.total - (self.weights.under(self.host_embedding) if self.host_embedding else 0)

    def not_chunked(self, context: int, capability: Capability) -> NotChunked | None:
        """Why prompts are read in one piece, or None if they are chunked."""
        if isinstance(self.profiler, EngineProfiler):
            return self.profiler.not_chunked(context, capability)
        return NotChunked("no engine runs it", uses_generate=True)

    def block_caches(self, context: int, capability: Capability) -> list[BlockCache | None]:
        """None for a block that text doesn't run through, which is one of a stack that keeps nothing."""
        uses, batch = self.profiler.footprint(context, capability).blocks, self.options.batch
        stacks = [block.name.rpartition(".")[0] for block in self.blocks]
        keeping = {stack for stack, use in zip(stacks, uses, strict=True) if use and use.cache} or set(stacks)
        return [
            BlockCache(use.per_token, use.window, use.state // batch) if use and stack in keeping else None
            for stack, use in zip(stacks, uses, strict=True)
        ]

    def _in_library(
        self, library: LibraryQuantization, matches: Sequence[WeightMatch], sizes: dict[str, int]
    ) -> tuple[dict[str, int], dict[nn.Module, tuple[int, int]]]:
        """The sizes of the weights on a GPU, and the scratch of each layer's kernel."""
        layers = library.targets(self.model, blocks_by_name(self.model))
        largest, itemsize = max((sizes[f"{name}.weight"] for name in layers), default=0), self.model.dtype.itemsize
        if library.is_expanded:  # a tensor is there in float32 twice meanwhile, and a stored byte may be two weights
            codes = (match.stored.size for match in matches if not match.stored.dtype.startswith(("float", "bfloat")))
            self.while_loading += 8 * max(2 * max(codes, default=0), largest // itemsize)
            return sizes, {}
        self.library_layers, self.can_offload = layers, not library.stored
        scratch = {layer: library.scratch(layer, itemsize) for layer in layers.values()}
        if library.stored and matches:
            self.library_tensors = matches
            return _stored_sizes(matches, itemsize), scratch
        # A matrix reaches its GPU at full size, and once more in 16 bits, before it is quantized.
        self.while_loading = max(self.while_loading, 2 * largest)
        return sizes | {f"{name}.weight": library.size(layer) for name, layer in layers.items()}, scratch

    def peak(self, usage: GpuUsage, context: int) -> int:
        """The most that a GPU needs at any moment beside its weights and its KV cache, loading included.

        A plan for `generate()` holds an engine too: its chunks of at most half a prompt leave room for graphs.
        """
        if usage.is_empty:
            return 0
        step = usage.activations if usage.footprint.is_step else usage.activations // 2
        in_engine = step + self.graphs(usage, context)
        return max(usage.activations, in_engine, self.while_loading - usage.cache)

    def graphs(self, usage: GpuUsage, context: int) -> int:
        """For one answer: twice a token's activations, a copy of one block's cache, and the logits.

        With an MTP head or an assistant, that is for each token of the longest draft.
        Graphs for more answers take memory that is left over.
        """
        if self.options.enforce_eager or self.options.pools:
            return 0
        batch, chunk = self.options.batch, usage.footprint.chunk
        if chunk:
            keys = max(2 * usage.largest_read, _STATE_COPIES * usage.largest_state // batch)
        else:
            keys = usage.largest_cache * min(context, DEFAULT_CONTEXT) // context // batch
        token = (
            _GRAPH_TOKENS * usage.activations // (chunk or context) + usage.is_main * _LOGIT_BYTES * self._vocabulary
        )
        return keys + token * (MOST_DECODED if self.drafts_from_states else 1)

    @cached_property
    def experts(self) -> list[dict[str, int]]:
        """For each block, the modules that hold its routed experts, with their bytes."""
        names = [routed_experts(block) for block in self.blocks]
        places = {name: name for own in names for name in own}
        sizes: Counter[object] = Counter()
        for name, size in self.weights.by_name.items():
            sizes[place_of(name, places)] += size
        return [{name: sizes[name] for name in own} for own in names]

    @cached_property
    def streamable(self) -> set[str]:
        """The names of the experts that can be streamed to a GPU: the fused ones."""
        return {name for own in self.experts for name in own if is_experts(self.model.get_submodule(name))}

    @property
    def stack_names(self) -> list[str]:
        """The names of the blocks among which a pipeline may be cut."""
        return [self.blocks[index].name for index in self.split_points.stack] if self.split_points else []


def _stored_sizes(matches: Sequence[WeightMatch], itemsize: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for match in matches:
        stored = match.stored
        size = max(stored.size, stored.numel * itemsize) if stored.dtype.endswith("float16") else stored.size
        sizes[match.names[0]] = sizes.get(match.names[0], 0) + allocation_size(size)
    return sizes


def _adapted_layers(adapter_weights: Iterable[str], model: nn.Module) -> set[nn.Module]:
    layers = set()
    for name in adapter_weights:
        with suppress(AttributeError):
            layers.add(model.get_submodule(name.partition(".lora_")[0]))
    return {layer for layer in layers if is_linear(layer) or isinstance(layer, PackedLinear | JoinedLinear)}

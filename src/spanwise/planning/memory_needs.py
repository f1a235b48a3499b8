"""The memory that a model needs, in one dtype and one quantization, before it is divided among GPUs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.weights import WeightMatch
from spanwise.planning.blocks import find_blocks
from spanwise.planning.experts import largest_merged_weight
from spanwise.planning.precision import overflows_float16
from spanwise.planning.tracing.dummy_inputs import DummyInputs
from spanwise.planning.tracing.footprint import GpuUsage
from spanwise.planning.tracing.profiler import MemoryProfiler
from spanwise.planning.tracing.split_points import SplitPoints
from spanwise.planning.weight_sizes import WeightSizes, tensor_sizes
from spanwise.quantization.linear import is_linear, widths
from spanwise.quantization.scheme import Quantization
from spanwise.utils.torch_internals import allocation_size


class MemoryNeeds:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        quantization: Quantization | None,
        matches: Sequence[WeightMatch],
        dummy_inputs: DummyInputs,
    ) -> None:
        self.model, self.quantization = model, quantization
        # The tensors of a quantized checkpoint.
        self.stored_quantized = matches if quantization and quantization.stored else ()
        self.stored_names = {name for match in matches for name in match.names}  # as the model calls them
        self.overflows_float16 = overflows_float16(checkpoint)
        self.blocks = find_blocks(model)
        self.quantized = (
            quantization.targets(model, {block.name: block.module for block in self.blocks}) if quantization else {}
        )
        itemsize = model.dtype.itemsize
        sizes = tensor_sizes(model) | _adapter_sizes(checkpoint)
        self.full_weights = WeightSizes.of(dict(sizes), self.blocks)  # a block on the CPU isn't quantized
        scratch: dict[nn.Module, tuple[int, int]] = {}
        self.while_loading = largest_merged_weight(model, matches, sizes)
        if quantization:
            scratch = {layer: quantization.scratch(layer, itemsize) for layer in self.quantized.values()}
            if quantization.stored and matches:
                sizes = _stored_sizes(matches, itemsize) | _adapter_sizes(checkpoint)
            else:
                # A matrix reaches its GPU at full size, and once more in 16 bits, before it is quantized.
                largest = max((sizes[f"{name}.weight"] for name in self.quantized), default=0)
                self.while_loading = max(self.while_loading, 2 * largest)
                sizes |= {f"{name}.weight": quantization.size(layer) for name, layer in self.quantized.items()}
        for layer in _adapted_layers(checkpoint, model):  # LoRA's branch, scaled, then added
            per_row, per_call = scratch.get(layer, (0, 0))
            scratch[layer] = per_row + 3 * itemsize * widths(layer)[1], per_call
        self.weights = WeightSizes.of(sizes, self.blocks)
        self.split_points: SplitPoints | None = None  # for a pipeline
        self.profiler = MemoryProfiler(checkpoint, model, self.blocks, scratch, dummy_inputs)

    def peak(self, usage: GpuUsage) -> int:
        """The most that a GPU needs at any moment beside its weights and its KV cache, loading included."""
        return max(usage.activations, self.while_loading - usage.cache)

    @cached_property
    def head_size(self) -> int:
        heads = (module.get_output_embeddings() for module in self.model.modules() if hasattr(module, "generate"))
        return next((sum(weight.nbytes for weight in head.parameters()) for head in heads if head is not None), 0)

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


def _adapter_names(checkpoint: Checkpoint) -> dict[str, int]:
    tensors = checkpoint.adapter_headers.tensors
    return {name.removeprefix("base_model.model."): stored.numel for name, stored in tensors.items()}


def _adapter_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """The bytes of each adapter weight, counted in float32, which PEFT may keep it in."""
    return {name: allocation_size(count * torch.float32.itemsize) for name, count in _adapter_names(checkpoint).items()}


def _adapted_layers(checkpoint: Checkpoint, model: nn.Module) -> set[nn.Module]:
    layers = set()
    for name in _adapter_names(checkpoint):
        with suppress(AttributeError):
            layers.add(model.get_submodule(name.partition(".lora_")[0]))
    return set(filter(is_linear, layers))

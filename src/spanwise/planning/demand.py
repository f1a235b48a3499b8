"""All that a model asks of memory, in one dtype and one quantization."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.weights import Match
from spanwise.options import Options
from spanwise.planning.blocks import find_blocks
from spanwise.planning.footprint import Tally
from spanwise.planning.quantization import Quantization, is_linear, widths
from spanwise.planning.samples import Samples
from spanwise.planning.seams import Seams
from spanwise.planning.weights import Weights, tensor_sizes
from spanwise.planning.workload import Workload
from spanwise.torch_internals import allocation_size


class Demand:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        quantization: Quantization | None,
        matches: Sequence[Match],
        samples: Samples,
    ) -> None:
        self.model, self.quantization = model, quantization
        self.packed = matches if quantization and quantization.stored else ()  # the tensors of a quantized checkpoint
        self.blocks = find_blocks(model)
        self.quantized = quantization.targets(model, self.blocks) if quantization else {}
        itemsize = model.dtype.itemsize
        sizes = tensor_sizes(model) | _adapter_sizes(checkpoint)
        self.full_weights = Weights.of(dict(sizes), self.blocks)  # a block on the CPU isn't quantized
        scratch: dict[nn.Module, tuple[int, int]] = {}
        self.while_loading = 0
        if quantization:
            scratch = {layer: quantization.scratch(layer, itemsize) for layer in self.quantized.values()}
            if quantization.stored and matches:
                sizes = _stored_sizes(matches, itemsize) | _adapter_sizes(checkpoint)
            else:
                # A matrix reaches its GPU at full size, and once more in 16 bits, before it is quantized.
                self.while_loading = 2 * max((sizes[f"{name}.weight"] for name in self.quantized), default=0)
                sizes |= {f"{name}.weight": quantization.size(layer) for name, layer in self.quantized.items()}
        for layer in _adapted_layers(checkpoint, model):  # LoRA's branch, scaled, then added
            per_row, per_call = scratch.get(layer, (0, 0))
            scratch[layer] = per_row + 3 * itemsize * widths(layer)[1], per_call
        self.weights = Weights.of(sizes, self.blocks)
        self.seams: Seams | None = None  # for a pipeline
        self.workload = Workload(checkpoint, model, self.blocks, scratch, samples)

    def peak(self, tally: Tally) -> int:
        """What a GPU needs beside its weights and its cache."""
        return max(tally.activations, self.while_loading - tally.cache)

    @cached_property
    def head_size(self) -> int:
        heads = (module.get_output_embeddings() for module in self.model.modules() if hasattr(module, "generate"))
        return next((sum(weight.nbytes for weight in head.parameters()) for head in heads if head is not None), 0)

    @property
    def stack_names(self) -> list[str]:
        """Of the blocks among which a pipeline's cuts are."""
        return [self.blocks[index].name for index in self.seams.stack] if self.seams else []


def pins_experts(model: nn.Module, options: Options) -> bool:
    """Whether the experts' kernel is chosen for the user."""
    return bool(undecided_experts(model)) and "experts_implementation" not in options.from_pretrained


def undecided_experts(model: nn.Module) -> list[Any]:
    """Left to choose its kernel, such a layer may copy an expert for each token of a short prompt, beyond any plan."""
    experts = (module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "config"))
    return [module for module in experts if getattr(module.config, "_experts_implementation", None) == "auto"]


def _stored_sizes(matches: Sequence[Match], itemsize: int) -> dict[str, int]:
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
    """PEFT may keep an adapter in float32."""
    return {name: allocation_size(count * torch.float32.itemsize) for name, count in _adapter_names(checkpoint).items()}


def _adapted_layers(checkpoint: Checkpoint, model: nn.Module) -> set[nn.Module]:
    layers = set()
    for name in _adapter_names(checkpoint):
        with suppress(AttributeError):
            layers.add(model.get_submodule(name.partition(".lora_")[0]))
    return set(filter(is_linear, layers))

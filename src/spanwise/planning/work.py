"""The bytes that a step moves and its FLOPs, for each part of a model, with the kernels that a device would run.

It counts matrix products, attention and recurrent states, with a rough share for the elementwise ops between them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from spanwise.hardware.attention import AMPERE, Capability
from spanwise.hardware.roofline import CPU_PEAKS, Peaks
from spanwise.kernels.packed import cuda
from spanwise.kernels.packed.blocks import CudaBlocks
from spanwise.kernels.packed.gpu import rows_to_expand
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import DECODED_TOKENS
from spanwise.kernels.packed.tiling import TILES, Tiling, tile_product
from spanwise.kernels.paged.ranked import MOST_DECODED
from spanwise.quantization.layers.matrix import PackedMatrix

# What the plain path moves for each packed weight, by its code: bytes while it widens the code, and passes over the
# expanded value. The costliest stands for GGUF's other codes, which take several steps too.
_EXPANSION = {"int8": (1, 3), "uint4": (9.5, 5), "fp8": (13, 3), "fp4": (23.5, 3)}
_NEVER_EXPANDED = 2**20  # weights, up to which the Triton kernel takes any number of inputs
_MULTIPROCESSORS = 80  # of a typical card. Only a small matrix's splits depend on it
_SPLIT_BYTES = 8  # for a partial sum, which is written and read in float32
_GATHERED_PASSES = 3  # over keys and values without the paged kernel: read from their pages, written, and read again
_STATE_RUN = 64  # tokens of a prefill for which transformers' own code updates a recurrent state together
_STATE_FLOPS = 6  # for a token and a number in the state: it is read for the key, written, and read for the query


class SmallOps(NamedTuple):
    """What the code between the products costs."""

    activation_passes: float  # of norms, activations and sums over each product's inputs and outputs
    state_passes: int  # over a recurrent state
    kernels: int  # for each matrix, with its product's


_FUSED, _UNFUSED = SmallOps(1.5, 2, 4), SmallOps(4, 12, 11)


class Step(NamedTuple):
    """One forward pass."""

    sequences: int
    tokens: int  # new ones, in each sequence
    start: int  # the tokens that each has before those
    drafts: int = 0  # how many of the new ones are draft tokens, whose logits are needed too


class Kernels(NamedTuple):
    """What decides how a device computes."""

    capability: Capability | None  # None for the CPU
    dtype: str
    fast: bool  # fast kernels aren't turned off
    paged: bool  # the KV cache is the engine's
    peaks: Peaks = CPU_PEAKS

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    @property
    def has_triton(self) -> bool:
        return self.fast and self.capability is not None and self.capability >= AMPERE

    @property
    def small_ops(self) -> SmallOps:
        return _FUSED if self.fast and self.paged else _UNFUSED

    def seconds(self, work: "Work") -> float:
        return self.peaks.seconds(*work, self.capability or AMPERE)


class Work(NamedTuple):
    bytes_moved: float
    flops: float
    dtype: str


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, or a stack of experts' matrices."""

    rows: int
    columns: int
    size: int  # in bytes, as it is stored
    packing: Packing | None = None
    stack: int = 1
    share: float = 1  # of the tokens that use each matrix
    name: str = field(default="", compare=False)  # of its weight, or of the module that holds it packed

    def work(self, tokens: int, kernels: Kernels) -> Iterator[Work]:
        inputs, weights = tokens * self.share * self.stack, self.rows * self.columns
        used = self.stack * (1 - (1 - self.share) ** tokens)  # if tokens choose their experts at random
        if self._is_fused(inputs / used, kernels):
            read = used * self.size / self.stack
            if kernels.has_triton and (self.packing or self.stack > 1):
                tiling = self._tiling(max(round(inputs), 1), kernels)  # an expert of its own has a share of a token
                read *= math.ceil(inputs / used / tiling.tile.inputs)
                yield Work((tiling.splits > 1) * tiling.splits * inputs * self.rows * _SPLIT_BYTES, 0, kernels.dtype)
        else:
            assert self.packing
            if kernels.fast and (self.packing.block_type or cuda.takes(self.packing, self.columns)):  # in one pass
                expanding = self.size / self.stack + weights * kernels.itemsize
            else:
                widening, passes = _EXPANSION.get(self.packing.code, _EXPANSION["fp4"])
                expanding = weights * (widening + passes * kernels.itemsize)
            # In a decode step the plain path reads an expert for each token, so as not to wait for the GPU.
            matrices = inputs if self.stack > 1 and tokens <= DECODED_TOKENS else used
            yield Work(matrices * expanding, 0, kernels.dtype)
            read = matrices * weights * kernels.itemsize
        activations = inputs * (self.rows + self.columns) * kernels.itemsize
        yield Work(read + activations, 2 * inputs * weights, kernels.dtype)
        yield Work(kernels.small_ops.activation_passes * activations, 0, kernels.dtype)

    def _is_fused(self, inputs: float, kernels: Kernels) -> bool:
        """Whether a product of this many inputs reads the matrix as it is stored. Otherwise that is expanded first."""
        if not (self.packing and kernels.capability):  # the CPU expands a piece that stays in its cache
            return True
        if self.packing.block_type:
            return kernels.fast and (self.stack > 1 or inputs <= CudaBlocks.most_fused)
        has_cuda = kernels.fast and cuda.takes(self.packing, self.columns)
        if kernels.has_triton:
            is_many = inputs > TILES[-1].inputs and inputs >= rows_to_expand(kernels.peaks, kernels.itemsize)
            return not (has_cuda and is_many and self.stack == 1 and self.rows * self.columns > _NEVER_EXPANDED)
        on_tensor_cores = cuda.has_tensor_cores("", kernels.capability, getattr(torch, kernels.dtype))
        kernel = cuda.ON_TENSOR_CORES if on_tensor_cores else cuda.ON_FLOAT32_CORES
        return has_cuda and (self.stack > 1 or inputs <= kernel.most_fused)

    def _tiling(self, inputs: int, kernels: Kernels) -> Tiling:
        bits, dtype = self.packing.bits if self.packing else 8 * kernels.itemsize, getattr(torch, kernels.dtype)
        experts = min(self.stack, inputs) if self.stack > 1 else 0
        return tile_product(inputs, self.rows, self.columns, bits, dtype, _MULTIPROCESSORS, experts)


@dataclass(frozen=True)
class Mixer:
    """What a block keeps for one sequence: keys and values, a recurrent state, or both."""

    per_token: int  # bytes of keys and values
    flops_per_key: int  # for one query
    window: int  # 0 for none
    state: int  # bytes

    def work(self, step: Step, kernels: Kernels) -> Iterator[Work]:
        sequences, tokens, start, drafts = step
        if self.per_token:
            reach = self.window or start + tokens
            seen, keys = min(start + (tokens + 1) / 2, reach), min(start + tokens, reach + tokens - 1)
            in_pages = kernels.paged and kernels.fast and (kernels.has_triton or tokens <= MOST_DECODED)
            passes = 1 if in_pages else _GATHERED_PASSES
            dtype = "float32" if in_pages and not kernels.has_triton else kernels.dtype
            flops = sequences * tokens * seen * self.flops_per_key
            yield Work(sequences * keys * self.per_token * passes, flops, dtype)
        if self.state:
            flops = sequences * tokens * _STATE_FLOPS * self.state / torch.float32.itemsize
            runs = 1 if kernels.small_ops is _FUSED else math.ceil(tokens / _STATE_RUN)
            passes = runs * kernels.small_ops.state_passes + drafts  # it is kept as it is after each draft token
            yield Work(sequences * passes * self.state, flops, "float32")


def matrices_of(module: nn.Module, path: str, sizes: Mapping[str, int], share: float = 1) -> dict[str, Matrix]:
    """By name. `sizes` has the bytes of the weights that a library will quantize. `share` is that of routed experts."""
    found = {}
    for name, layer in module.named_modules(prefix=path):
        if isinstance(layer, nn.Embedding):
            continue
        if isinstance(layer, PackedMatrix):
            packed = layer.packed
            size = sum(part.nbytes for part in packed.planes if part is not None)
            stack = len(packed.scales) if packed.scales.dim() == 3 else 1
            found[name] = Matrix(packed.rows, packed.columns, size, packed.packing, stack, share, name)
        else:
            for key, weight in layer.named_parameters(name, recurse=False):
                if weight.dim() > 1 and weight.numel() and not key.endswith("bias"):
                    stack = len(weight) if weight.dim() == 3 and share < 1 else 1
                    rows = weight.shape[stack > 1]
                    size = sizes.get(key, weight.nbytes)
                    found[key] = Matrix(rows, weight.numel() // stack // rows, size, None, stack, share, key)
    return found


def experts_share(block: nn.Module, experts: Any, config: Any) -> float:
    """The share of a block's routed experts that a token uses. All of them, if nothing says how many."""
    count = len(experts) if isinstance(experts, nn.ModuleList | nn.ModuleDict) else getattr(experts, "num_experts", 0)
    names = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
    given = [*(getattr(each, "top_k", None) for each in block.modules()), *(getattr(config, n, None) for n in names)]
    chosen = next((each for each in given if isinstance(each, int) and each), 0)
    return min(chosen / count, 1) if chosen and count else 1


def queries_per_key(block: nn.Module, config: Any) -> int:
    """How many query heads share a key head."""
    if own := next(filter(None, (getattr(each, "num_key_value_groups", 0) for each in block.modules())), 0):
        return own
    heads = getattr(config, "num_attention_heads", None) or 1
    return heads // (getattr(config, "num_key_value_heads", None) or heads)

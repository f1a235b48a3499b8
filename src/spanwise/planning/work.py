"""The bytes that a step moves and its FLOPs, for each part of a model, with the kernels that a device would run.

It counts matrix products, attention and recurrent states, with a rough share for the elementwise ops between them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from spanwise.hardware.attention import AMPERE, Capability
from spanwise.kernels.packed.before_ampere import BitsAndBytesGemv
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packing
from spanwise.quantization.layers.matrix import PackedMatrix

# What the plain path moves for each packed weight, by its code: bytes while it widens the code, and passes over the
# expanded value.
_EXPANSION = {"int8": (1, 3), "uint4": (9.5, 5), "fp8": (13, 3), "fp4": (23.5, 3)}
_ELEMENTWISE_PASSES = 4  # of norms, activations and sums over each product's inputs and outputs, none of them fused
_GATHERED_PASSES = 3  # over keys and values without the paged kernel: read from their pages, written, and read again
_STATE_PASSES = 12  # of transformers' plain code over a recurrent state, for a token or for a run of them
_STATE_RUN = 64  # tokens of a prefill that update a recurrent state together
_STATE_FLOPS = 6  # for a token and a number in the state: it is read for the key, written, and read for the query


class Step(NamedTuple):
    """One forward pass."""

    sequences: int
    tokens: int  # new ones, in each sequence
    start: int  # the tokens that each has before those


class Kernels(NamedTuple):
    """What decides how a device computes."""

    capability: Capability | None  # None for the CPU
    dtype: str
    fast: bool  # fast kernels aren't turned off
    paged: bool  # the KV cache is the engine's

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    @property
    def has_triton(self) -> bool:
        return self.fast and self.capability is not None and self.capability >= AMPERE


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

    def work(self, tokens: int, kernels: Kernels) -> Iterator[Work]:
        inputs, weights = tokens * self.share * self.stack, self.rows * self.columns
        used = self.stack * (1 - (1 - self.share) ** tokens)  # if tokens choose their experts at random
        by_token = self.packing and self.stack > 1 and tokens <= TritonProduct.most_rows and kernels.capability
        reads, rows = (inputs, 1) if by_token else (used, inputs / used)  # by token, an expert is read for each
        if not (self.packing and kernels.capability) or (kernels.has_triton and rows <= TritonProduct.most_rows):
            read = reads * self.size / self.stack  # the CPU expands a piece that stays in its cache
        elif kernels.fast and self._has_gemv(self.packing, rows):
            read = inputs * self.size
        else:
            widening, passes = _EXPANSION[self.packing.code]
            yield Work(reads * weights * (widening + passes * kernels.itemsize), 0, kernels.dtype)
            read = reads * weights * kernels.itemsize
        activations = inputs * (self.rows + self.columns) * kernels.itemsize
        yield Work(read + activations, 2 * inputs * weights, kernels.dtype)
        yield Work(_ELEMENTWISE_PASSES * activations, 0, kernels.dtype)

    def _has_gemv(self, packing: Packing, rows: float) -> bool:
        is_few = self.stack == 1 and rows <= BitsAndBytesGemv.most_rows
        return is_few and BitsAndBytesGemv.takes(packing, self.rows, self.columns)


@dataclass(frozen=True)
class Mixer:
    """What a block keeps for one sequence: keys and values, a recurrent state, or both."""

    per_token: int  # bytes of keys and values
    flops_per_key: int  # for one query
    window: int  # 0 for none
    state: int  # bytes

    def work(self, step: Step, kernels: Kernels) -> Iterator[Work]:
        sequences, tokens, start = step
        if self.per_token:
            reach = self.window or start + tokens
            seen, keys = min(start + (tokens + 1) / 2, reach), min(start + tokens, reach + tokens - 1)
            passes = 1 if kernels.paged and kernels.has_triton else _GATHERED_PASSES
            flops = sequences * tokens * seen * self.flops_per_key
            yield Work(sequences * keys * self.per_token * passes, flops, kernels.dtype)
        if self.state:
            flops = sequences * tokens * _STATE_FLOPS * self.state / torch.float32.itemsize
            yield Work(sequences * -(-tokens // _STATE_RUN) * _STATE_PASSES * self.state, flops, "float32")


def matrices_of(module: nn.Module, path: str, sizes: Mapping[str, int], share: float = 1) -> dict[str, Matrix]:
    """By name. `sizes` has the bytes of the weights that a library will quantize. `share` is that of routed experts."""
    found = {}
    for name, layer in module.named_modules(prefix=path):
        if isinstance(layer, PackedMatrix):
            packed = layer.packed
            size = sum(part.nbytes for part in (packed.codes, packed.scales, packed.zeros) if part is not None)
            stack = len(packed.scales) if packed.scales.dim() == 3 else 1
            found[name] = Matrix(packed.rows, packed.columns, size, packed.packing, stack, share)
        elif not isinstance(layer, nn.Embedding):
            for key, weight in layer.named_parameters(name, recurse=False):
                if weight.dim() > 1 and weight.numel() and not key.endswith("bias"):
                    stack = len(weight) if weight.dim() == 3 and share < 1 else 1
                    rows = weight.shape[stack > 1]
                    size = sizes.get(key, weight.nbytes)
                    found[key] = Matrix(rows, weight.numel() // stack // rows, size, None, stack, share)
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

"""The selective scan of Mamba and Mamba 2, in one launch for any number of tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from spanwise.kernels import cc, nvrtc
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.recurrent.proof import COUNTS, ROWS, Comparisons, Original, compare, empty_cache
from spanwise.kernels.recurrent.states import Slots, by_token, fits, to_advance, verifies_drafts

NAME = "the fused scan"
_PARTS, _THREADS = 8, 128  # the lanes of a channel, and of a block
_LARGEST_STATE = 256  # of a channel, that registers have room for
_UNLIMITED = 0.0, math.inf


@dataclass(frozen=True)
class Scan:
    """One of transformers' two functions. Both take a layer, some tensors and the cache."""

    run: Callable[..., Tensor]  # takes the layer, whether this step decodes or verifies, those tensors, and the slots
    state_shape: Callable[[Any], tuple[int, ...]]  # of a row, for this layer
    token_axes: tuple[int, ...]  # of those tensors
    continues_chunks: bool  # or else it starts afresh for several tokens, and the engine gives it only whole prompts

    def stand_in(self, original: Original, layer: Any, /, *arguments: Any, **options: Any) -> Tensor:
        *inputs, cache = arguments
        x, state = inputs[0], None if cache is None else cache.get_recurrent_state(layer.layer_idx)
        shape = self.state_shape(layer)
        decodes = verifies_drafts(state) or (state is not None and x.shape[self.token_axes[0]] == 1)
        layout = (len(x), *shape), torch.float32, x.device
        tensors, check = [*inputs, *layer.parameters(recurse=False)], partial(self._check, layer, inputs)
        if not (
            cache is not None
            and not cache.is_recording_past(layer.layer_idx)
            and (state is None or decodes or self.continues_chunks)
            and all(each.dtype == x.dtype for each in inputs)
            and shape[-1] <= _LARGEST_STATE
            and fits(state, *layout)
            and original.is_matched(NAME, tensors, shape, options, check)
        ):
            return original.function(layer, *arguments, **options)
        slots, state = to_advance(state, *layout)
        outputs = self.run(layer, decodes, *inputs, slots)
        cache.update_recurrent_state(state, layer.layer_idx)
        return outputs

    def _check(self, layer: Any, like: list[Tensor], own: Callable[..., Tensor]) -> Comparisons:
        kept = empty_cache(layer.layer_idx)

        def example(count: int, random: Callable[..., Tensor]) -> list[Tensor]:
            axes = zip(like, self.token_axes, strict=True)
            return [random(each, ROWS, count, each.shape[3 - axis]).movedim(1, axis) for each, axis in axes]

        def own_step(*arguments: Any) -> tuple[Tensor, Tensor]:
            outputs = own(layer, *arguments[:-1], kept)
            kept.layers[layer.layer_idx].has_previous_state[0] = True  # which the layer's convolution would set
            return outputs, kept.get_recurrent_state(layer.layer_idx).float()

        def fused_step(*arguments: Any) -> Tensor:
            return self.run(layer, arguments[0].shape[self.token_axes[0]] == 1, *arguments)

        return compare(own_step, fused_step, example, COUNTS if self.continues_chunks else (COUNTS[0], 1))


def _mamba(
    layer: Any, decodes: bool, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, slots: Slots
) -> Tensor:
    outputs = scan((x.mT, dt.mT, B, C), (layer.A_log, layer.dt_proj.bias, layer.D), _UNLIMITED, slots).mT * silu(gate)
    return outputs.to(x.dtype) if decodes else outputs


def _mamba2(layer: Any, decodes: bool, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, slots: Slots) -> Tensor:
    limits = _UNLIMITED if decodes else layer.time_step_limit
    outputs = scan((x, dt, B, C), (layer.A_log, layer.dt_bias, layer.D), limits, slots)
    return outputs.to(x.dtype) if decodes else outputs


MAMBA = Scan(_mamba, lambda layer: layer.A_log.shape, (2, 2, 1, 1, 2), continues_chunks=False)
MAMBA2 = Scan(
    _mamba2, lambda layer: (layer.num_heads, layer.head_dim, layer.ssm_state_size), (1, 1, 1, 1), continues_chunks=True
)


def scan(inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], limits: tuple[float, float], slots: Slots) -> Tensor:
    """`inputs` are x, dt, B and C, as (rows, tokens, ...). `weights` are the rates' logarithms, dt's bias and the skip.

    The step is kept within `limits`. The result is like x, but in float32.
    """
    dtype = weights[0].dtype if len({each.dtype for each in weights}) == 1 else torch.float32
    tensors = *map(by_token, inputs), *(each.to(dtype).contiguous() for each in weights), *slots
    return (_launch if inputs[0].is_cpu else _op)(*tensors, *limits).view(inputs[0].shape)


def kernel(dtype: torch.dtype, weights: torch.dtype, size: int, by_entry: bool) -> nvrtc.Kernel:
    constants = {"T": dtype, "WEIGHT": weights, "SIZE": size, "RATES_BY_ENTRY": by_entry, "PARTS": _PARTS}
    return nvrtc.kernel(Path(__file__).with_suffix(".cu"), "selective_scan", **constants)


@cache
def _cpu_kernel(dtype: torch.dtype, weights: torch.dtype, size: int, by_entry: bool) -> Callable[..., None]:
    constants = {"T": cc.DTYPES[dtype], "WEIGHT": cc.DTYPES[weights], "SIZE": size, "RATES_BY_ENTRY": int(by_entry)}
    return cc.load(Path(__file__).with_suffix(".c"), **constants).selective_scan


def _outputs(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def _launch(*given: Any) -> Tensor:
    *tensors, least_step, most_step = given
    x, dt, B, C, log_rates, _, _, states, sources, targets = tensors
    outputs, rows, channels, size = _outputs(x), len(sources), x.shape[1], states.shape[-1]
    sizes = len(x) // rows, targets.numel() // rows, channels, dt.shape[1], B.shape[1] // size
    arguments = *tensors, outputs, *sizes, *(each.stride(0) for each in (x, dt, B, C)), least_step, most_step
    variant = x.dtype, log_rates.dtype, size, log_rates.dim() == 2
    if x.is_cpu:
        _cpu_kernel(*variant)(*arguments, rows)
    else:
        kernel(*variant).launch((-(-channels * _PARTS // _THREADS), 1, rows), _THREADS, *arguments)
    return outputs


def _flops(x: Tensor, *others: Any) -> int:
    """A token takes a product and two multiply-adds for each entry of the state. Each has the time of two FLOPs."""
    states = others[6]
    return 6 * x.numel() * states.shape[-1]


_op = define_cuda_op(
    "selective_scan(Tensor x, Tensor dt, Tensor B, Tensor C, Tensor log_rates, Tensor bias, Tensor skip, "
    "Tensor(a!) states, Tensor sources, Tensor targets, float least_step, float most_step) -> Tensor",
    _launch,
    _outputs,
    flops=_flops,
)

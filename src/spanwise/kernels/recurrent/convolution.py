"""A recurrent layer's causal convolution, with its activation and the update of its state, in one launch."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels import cc, nvrtc
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.recurrent.proof import ROWS, Comparisons, Original, compare, empty_cache
from spanwise.kernels.recurrent.states import Slots, fits, is_stored, to_advance

NAME = "the fused convolution"
_TILE, _THREADS = 32, 128  # the tokens and channels of a block
_HAS_SILU = {None: False, "silu": True, "swish": True}


def stand_in(
    original: Original,
    conv1d: nn.Conv1d,
    inputs: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> Tensor:
    """For transformers' `causal_conv1d_forward`. `inputs` and the result are (rows, channels, tokens)."""
    weight, bias = conv1d.weight, conv1d.bias
    (rows, channels, _), width = inputs.shape, weight.shape[-1]
    layout = (rows, channels, width), inputs.dtype, inputs.device
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    tensors = [each for each in (inputs, weight, bias) if each is not None]
    suits = weight.shape == (channels, 1, width) and width <= _TILE and activation in _HAS_SILU and fits(state, *layout)
    if not (
        suits
        and cache is not None
        and not cache.is_recording_past(layer_idx)
        and all(each.dtype == inputs.dtype for each in tensors)
        and original.is_matched(
            NAME, tensors, (channels, width, activation), options, partial(_check, conv1d, activation)
        )
    ):
        return original.function(conv1d, inputs, cache, layer_idx, activation, state_idx, **options)
    slots, state = to_advance(state, *layout)
    outputs = convolve(weight, bias, _HAS_SILU[activation], inputs, slots)
    if not is_stored(state):
        cache.update_conv_state(state, layer_idx, state_idx=state_idx, conv_kernel_size=width)
    return outputs


def convolve(weight: Tensor, bias: Tensor | None, has_silu: bool, inputs: Tensor, slots: Slots) -> Tensor:
    """Each token's channels are next to each other in the result, which is how the layer goes on to read them."""
    return (_launch if inputs.is_cpu else _op)(inputs, weight.contiguous(), bias, *slots, has_silu).mT


def _check(conv1d: nn.Conv1d, activation: str | None, own: Callable[..., Tensor]) -> Comparisons:
    kept, weight = empty_cache(), conv1d.weight
    return compare(
        lambda inputs, _: (own(conv1d, inputs, kept, 0, activation), kept.get_conv_state(0)),
        partial(convolve, weight, conv1d.bias, _HAS_SILU[activation]),
        lambda count, random: [random(weight, ROWS, count, len(weight)).mT],
    )


def kernel(dtype: torch.dtype, width: int) -> nvrtc.Kernel:
    return nvrtc.kernel(Path(__file__).with_suffix(".cu"), "causal_convolution", T=dtype, WIDTH=width, TILE=_TILE)


@cache
def _cpu_kernel(dtype: torch.dtype, width: int) -> Callable[..., None]:
    return cc.load(Path(__file__).with_suffix(".c"), T=cc.DTYPES[dtype], WIDTH=width).causal_convolution


def _outputs(inputs: Tensor, *_: Any) -> Tensor:
    rows, channels, count = inputs.shape
    return inputs.new_empty(rows, count, channels)


def _launch(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    has_silu: bool,
) -> Tensor:
    (rows, channels, count), width, outputs = inputs.shape, weight.shape[-1], _outputs(inputs)
    sizes = count, targets.numel() // rows, channels, *inputs.stride()
    arguments = inputs, weight, bias, states, sources, targets, outputs, *sizes, int(has_silu)
    if inputs.is_cpu:
        _cpu_kernel(inputs.dtype, width)(*arguments, rows)
    else:
        kernel(inputs.dtype, width).launch((-(-channels // _THREADS), -(-count // _TILE), rows), _THREADS, *arguments)
    return outputs


_op = define_cuda_op(
    "causal_convolution(Tensor inputs, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor sources, Tensor targets, "
    "bool has_silu) -> Tensor",
    _launch,
    _outputs,
    flops=lambda inputs, weight, *_: 2 * inputs.numel() * weight.shape[-1],
)

"""Linear attention by the gated delta rule, with its L2 norms, in one launch for any number of tokens.

`query` and `key` are (rows, tokens, key heads, size), `value` and the outputs (rows, tokens, heads, size), and `beta`
(rows, tokens, heads). So is `g`, the logarithm of the decay, unless it has a further axis for the key's channels.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels import cc, nvrtc
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.recurrent.proof import ROWS, Comparisons, Original, compare
from spanwise.kernels.recurrent.states import Slots, StoredState, by_token, fits, to_advance, verifies_drafts

NAME = "fused linear attention"
_COLUMNS, _THREADS = 32, 128  # of a block
_LARGEST_KEY = 192  # that shared memory has room for


def stand_in(
    original: Original,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """For transformers' chunked and recurrent forms alike."""
    inputs, state = (query, key, value, g, beta), initial_state
    layout = (len(value), value.shape[2], key.shape[3], value.shape[3]), torch.float32, value.device
    sizes = tuple(each.shape[2:] for each in inputs)
    if not (
        output_final_state
        and _suits(*inputs)
        and fits(state, *layout)
        and original.is_matched(NAME, inputs, sizes, options, partial(_check, inputs))
    ):
        own = partial(original.function, output_final_state=output_final_state, **options)
        state = state.resolved() if isinstance(state, StoredState) else state  # it may be given to a library's kernel
        if verifies_drafts(initial_state):
            return _token_by_token(own, inputs, state)
        return own(query, key, value, g=g, beta=beta, initial_state=state)
    slots, state = to_advance(state, *layout)
    return delta_rule(*inputs, slots), state


def _token_by_token(own: Callable[..., Any], inputs: tuple[Tensor, ...], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs of the model's own function, and a stack of the states after each token."""
    outputs, states = list[Tensor](), list[Tensor]()
    for query, key, value, g, beta in zip(*(each.split(1, dim=1) for each in inputs), strict=True):
        output, after = own(query, key, value, g=g, beta=beta, initial_state=states[-1] if states else state)
        outputs.append(output)
        states.append(after)
    return torch.cat(outputs, dim=1), torch.stack(states)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, slots: Slots) -> Tensor:
    inputs = *map(by_token, (query, key, value)), g.float().contiguous(), beta.contiguous()
    return (_launch if query.is_cpu else _op)(*inputs, *slots)


def _suits(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> bool:
    (rows, count, key_heads, key_size), (*_, heads, value_size) = key.shape, value.shape
    gates = rows, count, heads
    is_alike = query.dtype == key.dtype == value.dtype and query.shape == key.shape
    has_gates = value.shape[:3] == beta.shape == gates and g.shape in (gates, (*gates, key_size))
    return (
        is_alike and has_gates and count > 0 and key_size <= _LARGEST_KEY and not (heads % key_heads or value_size % 2)
    )


def _check(like: tuple[Tensor, ...], own: Callable[..., Any]) -> Comparisons:
    def example(count: int, random: Callable[..., Tensor]) -> list[Tensor]:
        query, key, value, g, beta = (random(each, ROWS, count, *each.shape[2:]) for each in like)
        return [query, key, value, -g.abs() / 8, beta.sigmoid()]  # a slow decay, so that the state matters

    def own_step(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Any:
        outputs, state = own(query, key, value, g=g, beta=beta, initial_state=state, output_final_state=True)
        return outputs, state.float()

    return compare(own_step, delta_rule, example)


def kernel(dtype: torch.dtype, beta: torch.dtype, key_size: int, value_size: int, by_channel: bool) -> nvrtc.Kernel:
    sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "DECAYS_BY_CHANNEL": by_channel, "COLUMNS": _COLUMNS}
    return nvrtc.kernel(Path(__file__).with_suffix(".cu"), "gated_delta_rule", T=dtype, BETA=beta, **sizes)


@cache
def _cpu_kernel(dtype: torch.dtype, beta: torch.dtype, key_size: int, value_size: int, by_channel: bool) -> Any:
    sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "DECAYS_BY_CHANNEL": int(by_channel)}
    return cc.load(Path(__file__).with_suffix(".c"), T=cc.DTYPES[dtype], BETA=cc.DTYPES[beta], **sizes).gated_delta_rule


def _outputs(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *_: Tensor) -> Tensor:
    return value.new_empty(*beta.shape, value.shape[2])


def _launch(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *slots: Tensor) -> Tensor:
    (rows, count, heads), (_, key_heads, key_size), value_size = beta.shape, key.shape, value.shape[2]
    variant = value.dtype, beta.dtype, key_size, value_size, g.dim() == 4
    outputs, strides = _outputs(query, key, value, g, beta), (each.stride(0) for each in (query, key, value))
    arguments = query, key, value, g, beta, *slots, outputs, count, slots[-1].numel() // rows, key_heads, *strides
    if query.is_cpu:
        _cpu_kernel(*variant)(*arguments, heads, rows)
    else:
        kernel(*variant).launch((-(-value_size // _COLUMNS), heads, rows), _THREADS, *arguments)
    return outputs


def _flops(query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> int:
    """A token takes a product and three multiply-adds for each entry of the state. Each has the time of two FLOPs."""
    return 8 * value.numel() * key.shape[2]


_op = define_cuda_op(
    "gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, Tensor(a!) states, "
    "Tensor sources, Tensor targets) -> Tensor",
    _launch,
    _outputs,
    flops=_flops,
)

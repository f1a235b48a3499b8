"""Packed weights in a model's own module for fused experts, which keeps its activation, its biases and its norms."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.plain import expand_whole
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.utils.override import Override, overrides_of

_DECODED_TOKENS = 64  # the most that the engine decodes in one step


def is_experts(module: nn.Module) -> bool:
    """Whether transformers can run this module with any of its kernels for experts, as its attributes then say."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def is_packed(experts: nn.Module) -> bool:
    return "stacks" in experts._modules


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_shapes(experts: Any) -> list[tuple[int, ...]]:
    """For the two weights: (experts, outputs, inputs)."""
    weights = (getattr(experts, name) for name in weight_names(experts))
    return [tuple((weight.mT if experts.is_transposed else weight).shape) for weight in weights]


def pack_experts(experts: Any, stacks: Sequence[Packed]) -> list[PackedMatrix]:
    """`stacks` has the first weight, whole or as gate and up, and then the second."""
    dtype, holders = experts.down_proj.dtype, [PackedMatrix() for _ in stacks]
    for holder, stack in zip(holders, stacks, strict=True):
        holder.hold(stack, dtype)
    for name in weight_names(experts):
        delattr(experts, name)
    experts.stacks = nn.ModuleList(holders)
    experts.unpack_if_targeted = partial(_unpack_if_targeted, experts)
    Override(experts, "forward", partial(_forward, experts))
    Override(experts, "_load_from_state_dict", partial(_load_from_state_dict, experts))
    return holders


def unpack_experts(experts: Any) -> None:
    *first, second = experts.stacks
    for name, stacks in zip(weight_names(experts), (first, [second]), strict=True):
        if _is_assigned(experts, name):
            continue
        weight = torch.cat([expand_whole(stack.packed, stack.dtype) for stack in stacks], 1)
        setattr(
            experts,
            name,
            nn.Parameter(weight.mT.contiguous() if experts.is_transposed else weight, requires_grad=False),
        )
    del experts.stacks, experts.unpack_if_targeted
    for override in overrides_of(experts):
        if type(override) is Override:  # a placement's hooks stay
            override.remove()


def unpack_if_assigned(experts: Any) -> bool:
    """If a program has given packed experts a full-size weight, which is meant to be used, expand the other one too."""
    if assigned := any(_is_assigned(experts, name) for name in weight_names(experts)):
        _unpack_for_writing(experts)
    return assigned


def _is_assigned(experts: Any, name: str) -> bool:
    return name in experts._parameters or name in experts._buffers or name in vars(experts)


def _unpack_for_writing(experts: Any) -> None:
    warnings.warn(
        "a quantized layer's weight is being changed, so its experts are expanded to full size.", stacklevel=3
    )
    unpack_experts(experts)


def _load_from_state_dict(experts: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    if is_packed(experts) and any(prefix + name in state_dict for name in weight_names(experts)):
        _unpack_for_writing(experts)
    type(experts)._load_from_state_dict(experts, state_dict, prefix, *args)


def _unpack_if_targeted(experts: Any, name: str, targets: Iterable[str]) -> None:
    """`targets` are the ends of the names of the weights that an adapter adds to."""
    if any(f".{name}.{leaf}".endswith(f".{target}") for leaf in weight_names(experts) for target in targets):
        warnings.warn("an adapter changes quantized experts, so they are expanded to full size.", stacklevel=2)
        unpack_experts(experts)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routed = hidden_states, top_k_index, top_k_weights
    if not is_packed(experts) or unpack_if_assigned(experts):  # another library's wrapper may still call this
        return type(experts).forward(experts, *routed)
    trains = hidden_states.requires_grad and torch.is_grad_enabled()
    if hidden_states.is_cuda and len(hidden_states) <= _DECODED_TOKENS and not trains:
        return _by_token(experts, *routed)
    if hidden_states.is_meta:  # a plan for a long prompt must hold a short one too
        _by_token(experts, *(tensor[:_DECODED_TOKENS] for tensor in routed))
    return _by_expert(experts, *routed)


def _by_token(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Never waits for the GPU, but reads an expert once for each token that chose it."""
    ids, inputs = chosen.flatten().long().contiguous(), hidden.repeat_interleave(chosen.shape[1], 0)
    outputs = _run(experts, inputs, ids, lambda stack, rows: stack.gathered_product(rows, ids))
    return (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)


def _by_expert(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    ids, order = chosen.flatten().sort(stable=True)
    counts = ids.bincount().tolist()
    total = torch.zeros_like(hidden, dtype=torch.float32)
    parts = (each.split(counts) for each in (ids, order // chosen.shape[1], weights.flatten()[order, None]))
    for expert, (own_ids, tokens, shares) in enumerate(zip(*parts, strict=True)):
        if counts[expert]:
            product = partial(PackedMatrix.product, expert=expert)
            total.index_add_(0, tokens, (_run(experts, hidden[tokens], own_ids, product) * shares).float())
    return total.to(hidden.dtype)


def _run(experts: Any, inputs: Tensor, ids: Tensor, product: Callable[[PackedMatrix, Tensor], Tensor]) -> Tensor:
    """Each row of inputs through its own expert, which `ids` names."""
    *first, second = experts.stacks
    inner = torch.cat([product(stack, inputs) for stack in first], 1)
    if experts.has_bias:
        inner = inner + getattr(experts, f"{weight_names(experts)[0]}_bias")[ids]
    outputs = product(second, experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if experts.has_bias:
        outputs = outputs + experts.down_proj_bias[ids]
    return experts._apply_post_expert_norm(outputs, ids) if getattr(experts, "has_post_expert_norm", False) else outputs

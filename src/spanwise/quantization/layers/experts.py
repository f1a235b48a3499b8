"""Runs a model's own module for fused experts, which keeps its activation, its biases and its norms.

Its weights are packed, or else they are full-size and go to a fast kernel as they are.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import DECODED_TOKENS, Routing
from spanwise.quantization.layers.batched_experts import batched_forward, is_batched
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.utils.override import Override, overrides_of
from spanwise.utils.torch_internals import is_transformed

ROUTED_TOKENS = 1024  # the most that are routed at once, since each takes a row of results for each of its experts
_TRANSFORMERS_KERNELS = ("auto", "grouped_mm", "batched_mm")  # those that a fast kernel stands in for


def is_experts(module: nn.Module) -> bool:
    """Whether transformers can run this module with any of its kernels for experts, as its attributes then say."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it holds its experts' weights in two stacks that can be packed, however it runs them."""
    return is_experts(module) or is_batched(module)


def has_inputs_first(experts: Any) -> bool:
    return getattr(experts, "is_transposed", True)  # as `torch.bmm` takes them


def is_packed(experts: nn.Module) -> bool:
    return "stacks" in experts._modules


def make_shard(experts: Any) -> None:
    """Say that these are a rank's part of a layer's experts, for which an id beyond the last is another rank's."""
    experts.is_shard = experts._is_expert_parallel = True  # transformers' kernels read the second


def is_shard(experts: nn.Module) -> bool:
    return getattr(experts, "is_shard", False)


def skips_absent_experts(experts: Any) -> bool:
    """Whether the code that runs a shard takes such an id. A model's own loop, or a kernel from elsewhere, may not."""
    return is_packed(experts) or experts.config._experts_implementation in _TRANSFORMERS_KERNELS


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def full_size_stacks(experts: Any) -> list[Tensor]:
    """The two weights, as (experts, outputs, inputs)."""
    weights = (getattr(experts, name) for name in weight_names(experts))
    return [weight.mT if has_inputs_first(experts) else weight for weight in weights]


def stack_shapes(experts: Any) -> list[tuple[int, ...]]:
    return [tuple(stack.shape) for stack in full_size_stacks(experts)]


def layout_of(stacks: Iterable[Tensor]) -> tuple[Any, ...]:
    """What a proof with full-size stacks holds for."""
    return tuple((stack.device, stack.dtype, stack.shape, stack.stride()) for stack in stacks)


class FullSizeForward(Override):
    """The `forward` of full-size experts, through a fast kernel whenever that has proved itself for the call."""

    kernel: FastKernel | None = None
    layout: tuple[Any, ...] = ()

    def __init__(self, experts: nn.Module) -> None:
        super().__init__(experts, "forward")
        self.sink()  # a placement's hooks first bring the inputs to the weights

    @classmethod
    def of(cls, experts: nn.Module) -> "FullSizeForward | None":
        return next((each for each in overrides_of(experts) if isinstance(each, cls)), None)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, kernel, routed = self.module, self.kernel, (hidden_states, top_k_index, top_k_weights)
        is_traced = hidden_states.is_cpu and is_transformed()  # a tracer can't see into C, and would keep one routing
        if kernel is None or is_traced or experts.config._experts_implementation not in _TRANSFORMERS_KERNELS:
            return self.__wrapped__(*routed)
        stacks = full_size_stacks(experts)
        is_proved = (
            layout_of(stacks) == self.layout and (hidden_states.device, hidden_states.dtype) == self.layout[0][:2]
        )
        if not is_proved or not hidden_states.numel() or _trains(experts, hidden_states, *stacks):
            return self.__wrapped__(*routed)

        def product(stack: Tensor, inputs: Tensor, routing: Routing) -> Tensor:
            return kernel.experts_product(inputs.to(stack.dtype), stack, routing)  # an activation may have widened them

        return _routed(experts, stacks, product, *routed)

    def __getstate__(self) -> dict[str, Any]:
        """A proof holds only on the machine that made it."""
        return vars(self) | {"kernel": None}


def pack_experts(experts: Any, stacks: Sequence[Packed]) -> list[PackedMatrix]:
    """`stacks` has the first weight, whole or as gate and up, and then the second."""
    dtype, holders = experts.down_proj.dtype, [PackedMatrix() for _ in stacks]
    for holder, stack in zip(holders, stacks, strict=True):
        holder.hold(stack, dtype)
    for name in weight_names(experts):
        delattr(experts, name)
    experts.stacks = nn.ModuleList(holders)
    experts.unpack_if_targeted = partial(_unpack_if_targeted, experts)
    Override(experts, "forward", partial(_forward if is_experts(experts) else _batched_forward, experts))
    Override(experts, "_load_from_state_dict", partial(_load_from_state_dict, experts))
    return holders


def expanded_weights(experts: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """By name, the weights of packed experts as an unquantized model has them, but for any that has been assigned."""
    *first, second = experts.stacks
    for name, stacks in zip(weight_names(experts), (first, [second]), strict=True):
        if not _is_assigned(experts, name):
            weight = _joined(experts, [stack.expand_on(device) for stack in stacks])
            yield name, weight.mT.contiguous() if has_inputs_first(experts) else weight


def is_interleaved(experts: Any) -> bool:
    """Whether the outputs of the gate and of the up projection take turns, as in gpt-oss."""
    return not getattr(experts, "is_concatenated", True)


def _joined(experts: Any, parts: list[Tensor]) -> Tensor:
    """The weights or the results of the gate and the up projection as one, joined on their second axis."""
    if len(parts) == 1:
        return parts[0]
    return torch.stack(parts, 2).flatten(1, 2) if is_interleaved(experts) else torch.cat(parts, 1)


def unpack_experts(experts: Any) -> None:
    for name, weight in expanded_weights(experts, experts.stacks[0].packed.codes.device):
        setattr(experts, name, nn.Parameter(weight, requires_grad=False))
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
    stacks = list(experts.stacks)
    if hidden_states.is_meta:  # a plan must hold whichever way the model then runs
        _routed(experts, stacks, PackedMatrix.experts_product, *(tensor[:ROUTED_TOKENS] for tensor in routed))
    elif not _trains(experts, hidden_states):
        has_kernels = all((path := stack.path_for(hidden_states)) and path.kernel.routes for stack in stacks)
        if has_kernels or (hidden_states.is_cuda and len(hidden_states) <= DECODED_TOKENS):
            return _routed(experts, stacks, PackedMatrix.experts_product, *routed)
    return _by_expert(experts, *routed)


def _batched_forward(experts: Any, hidden_states: Tensor) -> Tensor:
    is_expanded = not is_packed(experts) or unpack_if_assigned(experts)
    return (type(experts).forward if is_expanded else batched_forward)(experts, hidden_states)


def _trains(experts: nn.Module, *operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in (*operands, *experts.parameters()))


def _routed(
    experts: Any, stacks: Sequence[Any], product: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """All the chosen experts of a stack in one `product(stack, inputs, routing)`. It never waits for the GPU."""
    if len(hidden) > ROUTED_TOKENS:
        chunks = zip(*(each.split(ROUTED_TOKENS) for each in (hidden, chosen, weights)), strict=True)
        return torch.cat([_routed(experts, stacks, product, *chunk) for chunk in chunks])
    routing = Routing(chosen, len(stacks[0] if isinstance(stacks[0], Tensor) else stacks[0].codes), is_shard(experts))
    outputs = _run(experts, stacks, hidden, routing.indices, lambda stack, rows: product(stack, rows, routing))
    if routing.is_shard:
        outputs = outputs.masked_fill((routing.ids == routing.experts)[:, None], 0)
    return (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)


def _by_expert(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    ids, order = chosen.flatten().sort(stable=True)
    counts = ids.bincount().tolist()
    total = torch.zeros_like(hidden, dtype=torch.float32)
    parts = (each.split(counts) for each in (ids, order // chosen.shape[1], weights.flatten()[order, None]))
    for expert, (own_ids, tokens, shares) in enumerate(zip(*parts, strict=True)):
        if counts[expert] and expert < len(experts.stacks[0].codes):  # or else it is another rank's
            product = partial(PackedMatrix.product, expert=expert)
            outputs = _run(experts, experts.stacks, hidden[tokens], own_ids, product)
            total.index_add_(0, tokens, (outputs * shares).float())
    return total.to(hidden.dtype)


def _run(
    experts: Any, stacks: Iterable[Any], inputs: Tensor, ids: Tensor, product: Callable[[Any, Tensor], Tensor]
) -> Tensor:
    """A row of results for each of `ids`, from the expert that it names."""
    *first, second = stacks
    inner = _joined(experts, [product(stack, inputs) for stack in first])
    if experts.has_bias:
        inner = inner + getattr(experts, f"{weight_names(experts)[0]}_bias")[ids]
    outputs = product(second, experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if experts.has_bias:
        outputs = outputs + experts.down_proj_bias[ids]
    return experts._apply_post_expert_norm(outputs, ids) if getattr(experts, "has_post_expert_norm", False) else outputs

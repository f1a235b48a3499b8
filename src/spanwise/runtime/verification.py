"""Compares a model that has been loaded with its plan: the dtype, the placement, the tied weights and the bytes."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

import torch
from torch import nn

from spanwise.findings import Finding, listing
from spanwise.planning.blocks import named_tensors, place_of
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.plan import Plan
from spanwise.runtime.placement import device_of
from spanwise.utils.units import MiB, format_size
from spanwise.utils.versions import installed

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TOLERANCE, _SLACK = 1.02, MiB  # of a GPU's weights, for small tensors that a quantizer or an adapter adds


def compare_with_plan(model: nn.Module, plan: Plan, needs: MemoryNeeds, cut: Container[str] = ()) -> Iterator[Finding]:
    """A rank's weights that are `cut` have been read for themselves, even if the whole model's are tied."""
    yield from _check_dtype(model, plan, needs)
    yield from _check_placement(model, plan)
    yield from _check_ties(model, needs, cut)
    yield from _check_bytes(model, plan)


def _check_dtype(model: nn.Module, plan: Plan, needs: MemoryNeeds) -> Iterator[Finding]:
    """A weight may be in float32 whatever the plan's dtype: transformers keeps some that way."""
    planned = {
        name: weight
        for name, weight in needs.model.named_parameters()
        if name.removesuffix(".weight") not in needs.library_layers
    }
    wrong = {
        name: str(weight.dtype).removeprefix("torch.")
        for name, weight in model.named_parameters()
        if name in planned
        and not weight.is_meta
        and weight.dtype in _DTYPES
        and weight.dtype not in (planned[name].dtype, torch.float32)
    }
    if wrong:
        dtype = next(iter(wrong.values()))
        message = f"the plan is for {plan.dtype}, but the model has loaded in {dtype}: {listing(wrong)}."
        by_its_format = needs.library_tensors  # AWQ's kernels insist on float16, say
        yield Finding("dtype-unsupported", message, f"--dtype {dtype}", "warning" if by_its_format else "error")


def _check_placement(model: nn.Module, plan: Plan) -> Iterator[Finding]:
    allowed: dict[torch.Tensor, tuple[str, set[torch.device]]] = {}  # a tied weight may be with any of its owners
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (place := place_of(name, plan.device_map)) is not None:
            allowed.setdefault(weight, (name, set()))[1].add(device_of(place))
    if wrong := [
        f"{name} is on {weight.device}" for weight, (name, devices) in allowed.items() if weight.device not in devices
    ]:
        message = f"some weights are not where the plan puts them, or were never loaded: {listing(wrong)}."
        yield Finding("device-map", message, "check that the model loads with transformers alone, on the CPU")


def _check_ties(model: nn.Module, needs: MemoryNeeds, cut: Container[str]) -> Iterator[Finding]:
    """A weight that no file has must be the stored one that it is tied to. Otherwise it holds anything."""
    planned = dict(needs.model.named_parameters(remove_duplicate=False))
    weights = model.named_parameters(remove_duplicate=False)
    loaded = {name: weight for name, weight in weights if name in planned and name not in cut}
    stored = defaultdict(list)  # transformers unties stored weights that differ, so there may be several
    for name in loaded.keys() & {name for match in needs.matches for name in match.names}:
        stored[planned[name]].append(loaded[name])
    if untied := [
        name
        for name, weight in loaded.items()
        if not any(_is_same(weight, each) for each in stored.get(planned[name], [weight]))
    ]:
        message = (
            f"transformers {installed('transformers')} has left weights empty that should be tied: {listing(untied)}."
        )
        yield Finding("version-mismatch", message, "pip install --upgrade transformers")


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or first.is_meta or second.is_meta or torch.equal(first.cpu(), second.cpu())


def _check_bytes(model: nn.Module, plan: Plan) -> Iterator[Finding]:
    """Rank 0's shard of a tied output layer is a view of the embedding's first rows."""
    loaded: Counter[int] = Counter()
    tensors = sorted((tensor for _, tensor in named_tensors(model) if tensor.is_cuda), key=lambda each: each.nbytes)
    for tensor in {(each.device, each.data_ptr() if plan.shard else id(each)): each for each in tensors}.values():
        loaded[tensor.get_device()] += tensor.nbytes
    for gpu in plan.gpus:
        if (size := loaded[gpu.index]) > gpu.weights * _TOLERANCE + _SLACK:
            planned = format_size(gpu.weights)
            message = f"the weights take {format_size(size)} on GPU {gpu.index}, where the plan has {planned}."
            if gpu.needed + size - gpu.weights > gpu.available >= gpu.needed:
                message += f" That leaves too little for {plan.context:,} tokens."
                yield Finding("out-of-memory", message, "use a shorter --context, or more GPUs")
            else:
                yield Finding("estimate", message, severity="warning")

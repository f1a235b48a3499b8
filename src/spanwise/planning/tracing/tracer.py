"""Measures a model's footprint by running it on fake tensors. Only the first block of each kind really runs."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from spanwise.hardware.attention import Capability
from spanwise.planning.blocks import Block
from spanwise.planning.tracing.allocations import Allocation, AllocationTrace, peak
from spanwise.planning.tracing.fake_tensors import TooManyOps, fake_tensor_mode
from spanwise.planning.tracing.footprint import Footprint, MemoryUse
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override

# Bytes that a layer's kernel will take for each row of input, and for each call, beyond what the traced layer takes.
Scratch = Mapping[nn.Module, tuple[int, int]]
_PLACE = re.compile(r"_?(layer|block)_?(idx|id|index|number|num)?|idx|index")


@dataclass
class _Call:
    block: int
    start: int
    hidden: int  # the size of its first input
    source: Allocation | None  # of that input
    shared: list[Allocation]
    stop: int = 0
    outputs: set[Allocation] = field(default_factory=set)
    copy_of: "_Call | None" = None  # the call that it copied instead of running


class Tracer:
    def __init__(self, blocks: list[Block], scratch: Scratch) -> None:
        self.blocks, self._scratch = blocks, scratch
        self._kinds = [_kind_of(block.module) for block in blocks]
        self._shortcut = True
        self.stand_ins: dict[int, int] = {}  # for each block of the last trace, the one of its kind that really ran

    def measure_with_fallback(self, run: Callable[[], Any], capability: Capability) -> Footprint:
        """If the model works only when every block runs, they all do from now on."""
        if self._shortcut:
            try:
                return self.measure(run, capability)
            except TooManyOps:
                raise
            except Exception:  # blocks that read what other blocks have left must all run
                pass
        found = self.measure(run, capability, shortcut=False)
        self._shortcut = False
        return found

    def measure(self, run: Callable[[], Any], capability: Capability, shortcut: bool | None = None) -> Footprint:
        """`run` calls the model and returns its KV cache. Without `shortcut`, every block runs."""
        shortcut = self._shortcut if shortcut is None else shortcut
        trace = AllocationTrace()
        calls: list[_Call] = []
        firsts: dict[Any, tuple[_Call, Any]] = {}

        def call_block(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if trace.block is not None:  # a block that another block calls is part of that one
                return forward(*args, **kwargs)
            inputs = list(leaves((args, kwargs)))
            first, *others = [trace.allocation_of(tensor) for tensor in inputs] or [None]
            hidden = inputs[0].nbytes if inputs else 0
            call = _Call(index, trace.tick(), hidden, first, [allocation for allocation in others if allocation])
            kind = self._kinds[index], tuple(tensor.shape for tensor in inputs)
            trace.block = index
            if shortcut and kind in firsts:
                call.copy_of, imitate = firsts[kind]
                result = imitate(args, kwargs)
            else:
                result = forward(*args, **kwargs)
                if imitate := _imitator(result, args, kwargs):
                    firsts[kind] = call, imitate
            trace.block, call.stop = None, trace.tick()
            call.outputs = {allocation for tensor in leaves(result) if (allocation := trace.allocation_of(tensor))}
            calls.append(call)
            return result

        def charge(module: nn.Module, args: Any, result: torch.Tensor) -> None:
            per_row, per_call = self._scratch[module]
            trace.scratch(per_row * (result.numel() // result.shape[-1]) + per_call)

        with ExitStack() as stack:
            for index, block in enumerate(self.blocks):
                stack.enter_context(Override(block.module, "forward", partial(call_block, index, block.module.forward)))
            for module in self._scratch:
                stack.callback(module.register_forward_hook(charge).remove)
            with fake_tensor_mode(trace, capability):
                cache = run()
        self.stand_ins = {call.block: (call.copy_of or call).block for call in calls}
        return _footprint(trace, calls, cache, len(self.blocks))


def _footprint(trace: AllocationTrace, calls: list[_Call], cache: Any, blocks: int) -> Footprint:
    cached: dict[Allocation, int] = defaultdict(int)  # not always the whole entry: a sliding window is a view of a part
    for tensor in {id(tensor): tensor for tensor in leaves(cache, object_depth=3)}.values():
        if allocation := trace.allocation_of(tensor):
            cached[allocation] = min(cached[allocation] + tensor.nbytes, allocation.size)
    layers = getattr(cache, "layers", ())
    kept = [getattr(layer, kind, None) for layer in layers for kind in ("conv_states", "recurrent_states")]
    states = {trace.allocation_of(tensor) for tensor in leaves(kept)}
    by_block = defaultdict(list)
    for allocation in trace.allocations:
        by_block[allocation.block].append(allocation)
    shared = list({allocation for call in calls for allocation in call.shared})

    def cache_and_held(allocations: set[Allocation]) -> tuple[int, int]:
        size = sum(cached.get(allocation, 0) for allocation in allocations)
        return size, sum(allocation.size for allocation in allocations) - size

    uses: list[MemoryUse | None] = [None] * blocks
    inside: dict[int, MemoryUse] = {}  # by a call's start: its use, apart from its outputs
    lasting = set(cached)
    for position, call in enumerate(calls):
        own = [allocation for allocation in by_block[call.block] if call.start < allocation.allocated < call.stop]
        # The next block uses this one's result. What is still there when the block after that starts is being kept.
        later = calls[position + 2] if position + 2 < len(calls) else None
        horizon = later.start if later and later.block == call.block + 2 else math.inf
        lasts = {allocation for allocation in own if allocation in cached or allocation.freed > horizon}
        lasting |= lasts
        working = peak(own) - sum(allocation.size for allocation in lasts)
        measured = MemoryUse(*cache_and_held(lasts - call.outputs), working, state=cache_and_held(lasts & states)[0])
        use = inside[call.copy_of.start] if call.copy_of else measured
        inside[call.start] = use
        output_cache, output_held = cache_and_held(lasts & call.outputs)
        # The caller may hold more than it passes.
        previous = calls[position - 1].outputs - lasting if position else set()
        inputs = max(call.hidden, sum(allocation.size for allocation in previous if allocation.freed > call.start))
        following = [each.start for each in calls[position + 1 : position + 2] if each.block == call.block + 1]
        input_copy = call.source and call.source.block is None and call.source.freed > min([horizon, *following])
        before = uses[call.block] or MemoryUse()
        uses[call.block] = MemoryUse(
            cache=before.cache + use.cache + output_cache,
            held=before.held + use.held + output_held,
            working=max(before.working, inputs + use.working),
            on_main_gpu=max(before.on_main_gpu, peak(by_block[None], call.start, call.stop)),
            shared=max(before.shared, peak(shared, call.start, call.stop)),
            input_copy=call.hidden if input_copy else 0,
            state=before.state + use.state,
        )

    passing = {*by_block[None], *(allocation for call in calls for allocation in call.outputs)} - lasting
    non_block = MemoryUse(*cache_and_held(lasting.intersection(by_block[None])), working=peak(list(passing)))
    order = [call.block for call in calls]
    return Footprint(non_block, tuple(uses), in_order=order == sorted(order))


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    """A key that is equal for blocks that differ only in their weights' values and their place in the stack."""
    kind: list[Any] = []
    for module in block.modules():
        settings = vars(module)
        kind += [type(module), *(weight.shape for weight in module.parameters(recurse=False))]
        kind += [
            value for name, value in settings.items() if isinstance(value, int | str) and not _PLACE.fullmatch(name)
        ]
        layer_types, layer = getattr(settings.get("config"), "layer_types", None), settings.get("layer_idx")
        if isinstance(layer_types, list) and isinstance(layer, int):
            kind += layer_types[layer : layer + 1]
    return tuple(kind)


def _imitator(result: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """A function that makes a result like this one from another call's arguments. None if the result is too complex."""
    if result is None:
        return lambda args, kwargs: None
    arguments: dict[int | str, Any] = dict(enumerate(args))
    arguments.update(kwargs.items())
    for key, value in arguments.items():
        if result is value:
            return partial(_argument, key)
    if isinstance(result, torch.Tensor):
        shape, dtype = result.shape, result.dtype
        if shape and not any(result.stride()):  # it only has a shape, as the pairs of the engine's tuple cache
            return lambda args, kwargs: torch.empty((), dtype=dtype).expand(shape)
        return lambda args, kwargs: torch.empty(shape, dtype=dtype)
    if type(result) in (tuple, list):
        container, imitators = type(result), [_imitator(item, args, kwargs) for item in result]
        if all(imitators):
            return lambda args, kwargs: container(imitate(args, kwargs) for imitate in imitators if imitate)
    return None


def _argument(key: int | str, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[key] if isinstance(key, int) else kwargs[key]

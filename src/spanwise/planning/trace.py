"""Measures a model's footprint by running it on ghosts. Of each kind of block, only the first really runs."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from spanwise.machine.attention import Capability
from spanwise.patching import patched
from spanwise.planning.blocks import Block
from spanwise.planning.footprint import Footprint, Use
from spanwise.planning.ghosts import deep_list, ghostly
from spanwise.planning.ledger import Entry, Ledger, peak

# Bytes that a layer's kernel will take for each row of input, and for each call, beyond what its stand-in takes.
Scratch = Mapping[nn.Module, tuple[int, int]]
_PLACE = re.compile(r"_?(layer|block)_?(idx|id|index|number|num)?|idx|index")


@dataclass
class _Call:
    block: int
    start: int
    hidden: int  # the size of its first input
    source: Entry | None  # of that input
    shared: list[Entry]
    stop: int = 0
    outputs: set[Entry] = field(default_factory=set)
    twin: "_Call | None" = None  # the call that it copied instead of running


class Tracer:
    def __init__(self, blocks: list[Block], scratch: Scratch) -> None:
        self._blocks, self._scratch = blocks, scratch
        self._kinds = [_kind_of(block.module) for block in blocks]

    def trace(self, run: Callable[[], Any], capability: Capability, shortcut: bool = True) -> Footprint:
        """`run` calls the model and returns its cache."""
        ledger = Ledger()
        calls: list[_Call] = []
        firsts: dict[Any, tuple[_Call, Any]] = {}

        def call_block(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if ledger.block is not None:  # a block that another block calls is part of that one
                return forward(*args, **kwargs)
            inputs = [tensor for value in (*args, *kwargs.values()) for tensor in _tensors(value, depth=2)]
            first, *others = [ledger.entry_of(tensor) for tensor in inputs] or [None]
            hidden = inputs[0].nbytes if inputs else 0
            call = _Call(index, ledger.tick(), hidden, first, [entry for entry in others if entry])
            kind = self._kinds[index], tuple(tensor.shape for tensor in inputs)
            ledger.block = index
            if shortcut and kind in firsts:
                call.twin, form = firsts[kind]
                result = form(args, kwargs)
            else:
                result = forward(*args, **kwargs)
                if form := _form_of(result, args, kwargs):
                    firsts[kind] = call, form
            ledger.block, call.stop = None, ledger.tick()
            call.outputs = {entry for tensor in deep_list(result) if (entry := ledger.entry_of(tensor))}
            calls.append(call)
            return result

        def charge(module: nn.Module, args: Any, result: torch.Tensor) -> None:
            per_row, per_call = self._scratch[module]
            ledger.scratch(per_row * (result.numel() // result.shape[-1]) + per_call)

        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                stack.enter_context(patched(block.module, forward=partial(call_block, index, block.module.forward)))
            for module in self._scratch:
                stack.callback(module.register_forward_hook(charge).remove)
            with ghostly(ledger, capability):
                cache = run()
        return _footprint(ledger, calls, cache, len(self._blocks))


def _footprint(ledger: Ledger, calls: list[_Call], cache: Any, blocks: int) -> Footprint:
    cached: dict[Entry, int] = defaultdict(int)  # not always the whole entry: a sliding window is a view of a part
    for tensor in {id(tensor): tensor for tensor in _tensors(cache, depth=6)}.values():
        if entry := ledger.entry_of(tensor):
            cached[entry] = min(cached[entry] + tensor.nbytes, entry.size)
    made_by = defaultdict(list)
    for entry in ledger.entries:
        made_by[entry.block].append(entry)
    shared = list({entry for call in calls for entry in call.shared})

    def cache_and_held(entries: set[Entry]) -> tuple[int, int]:
        size = sum(cached.get(entry, 0) for entry in entries)
        return size, sum(entry.size for entry in entries) - size

    uses: list[Use | None] = [None] * blocks
    inside: dict[int, Use] = {}  # by a call's start: its use, apart from its outputs
    lasting = set(cached)
    for position, call in enumerate(calls):
        own = [entry for entry in made_by[call.block] if call.start < entry.made < call.stop]
        # The next block uses this one's result. What is still there when the block after that starts is being kept.
        later = calls[position + 2] if position + 2 < len(calls) else None
        horizon = later.start if later and later.block == call.block + 2 else math.inf
        lasts = {entry for entry in own if entry in cached or entry.freed > horizon}
        lasting |= lasts
        working = peak(own) - sum(entry.size for entry in lasts)
        use = inside[call.twin.start] if call.twin else Use(*cache_and_held(lasts - call.outputs), working)
        inside[call.start] = use
        output_cache, output_held = cache_and_held(lasts & call.outputs)
        previous = (
            calls[position - 1].outputs - lasting if position else set()
        )  # the caller may hold more than it passes
        inputs = max(call.hidden, sum(entry.size for entry in previous if entry.freed > call.start))
        from_glue = call.source and call.source.block is None and call.source.freed > horizon
        before = uses[call.block] or Use()
        uses[call.block] = Use(
            cache=before.cache + use.cache + output_cache,
            held=before.held + use.held + output_held,
            working=max(before.working, inputs + use.working),
            at_home=max(before.at_home, peak(made_by[None], call.start, call.stop)),
            shared=max(before.shared, peak(shared, call.start, call.stop)),
            from_glue=call.hidden if from_glue else 0,
        )

    passing = {*made_by[None], *(entry for call in calls for entry in call.outputs)} - lasting
    glue = Use(*cache_and_held(lasting.intersection(made_by[None])), working=peak(list(passing)))
    order = [call.block for call in calls]
    return Footprint(glue, tuple(uses), in_order=order == sorted(order))


def _tensors(value: Any, depth: int) -> Iterator[torch.Tensor]:
    """The tensors in containers and, from a depth of 3, in objects such as caches."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)
    elif depth > 2 and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
        yield from _tensors(list(vars(value).values()), depth)


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    """Equal for blocks that differ only in their weights' values and their place in the stack."""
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


def _form_of(result: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """A function that makes a result like this one from another call's arguments, if it is plain enough."""
    if result is None:
        return lambda args, kwargs: None
    arguments: dict[int | str, Any] = dict(enumerate(args))
    arguments.update(kwargs.items())
    for key, value in arguments.items():
        if result is value:
            return partial(_argument, key)
    if isinstance(result, torch.Tensor):
        shape, dtype = result.shape, result.dtype
        return lambda args, kwargs: torch.empty(shape, dtype=dtype)
    if type(result) in (tuple, list):
        container, forms = type(result), [_form_of(item, args, kwargs) for item in result]
        if all(forms):
            return lambda args, kwargs: container(form(args, kwargs) for form in forms if form)
    return None


def _argument(key: int | str, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[key] if isinstance(key, int) else kwargs[key]

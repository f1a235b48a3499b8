"""Finds where a model can be split between processes, by tracing a short generation on fake tensors.

Only a block's arguments and results cross such a split. Blocks that share tensors in any other way (a weight, a dict
that they write to, another layer's KV cache) are tied, and stay in one process. A block that is tied to the non-block
code stays on rank 0. So do all the blocks of code that keeps changing its module's or its classes' variables.
"""

import sys
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from spanwise.compat.own_code import is_own_code
from spanwise.hardware.attention import AMPERE
from spanwise.planning.blocks import Block, named_tensors, place_of
from spanwise.planning.tracing.allocations import AllocationTrace
from spanwise.planning.tracing.fake_tensors import fake_tensor_mode
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override
from spanwise.utils.torch_internals import READS_NO_VALUES

Owner = int | None  # a block's index, or None for the non-block code
_Plain: Any = int | float | str
_MAX_OPS = 400_000
_NO_USE = READS_NO_VALUES | {"__get__", "untyped_storage"}


@dataclass(frozen=True)
class SplitPoints:
    stack: tuple[int, ...]  # the blocks that run for each new token. All the others stay on rank 0
    cuts: frozenset[int]  # how many of those may come before a cut
    ties: tuple[str, ...]  # why the other cuts are ruled out
    all_kinds: int = 1  # how many blocks it takes to have one of each kind of cache layer


def find_split_points(model: nn.Module, blocks: Sequence[Block], run: Callable[[], Any]) -> SplitPoints:
    """`run` generates two tokens, and returns the KV cache."""
    detector = _SharingDetector(model, blocks)
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(Override(block.module, "forward", partial(detector.call, index, block.module.forward)))
        with fake_tensor_mode(detector.trace, AMPERE, _MAX_OPS), detector:
            kinds = [kind_of_layer(layer) for layer in getattr(run(), "layers", ())]
    if detector.latest is None:
        return SplitPoints((), frozenset(), ("it has no stack of blocks",))
    ends = [index for index, block in enumerate(blocks) if block.ends_stack]
    first = max((end + 1 for end in ends if end < detector.latest), default=0)
    members = range(first, next(end for end in ends if end >= detector.latest) + 1)

    cuts, ties = set(range(1, len(members))), []
    for pair in sorted(detector.ties, key=lambda pair: [-1 if owner is None else owner for owner in pair]):
        inside = sorted(owner for owner in pair if owner is not None and owner in members)
        alone = len(inside) < 2 or any(inside[0] <= block < inside[1] for block in detector.copied_after)
        spanned = set(range(0 if alone else inside[0] - first + 1, inside[-1] - first + 1)) if inside else set()
        if cuts & spanned:
            other = "the code around it" if alone else blocks[inside[0]].name
            ties.append(f"{blocks[inside[-1]].name} shares state with {other}")
            cuts -= spanned
    return SplitPoints(
        tuple(members), frozenset(cuts), tuple(ties), max(map(kinds.index, filter(None, kinds)), default=0) + 1
    )


def kind_of_layer(layer: Any) -> tuple[Any, ...]:
    """A key that is equal for cache layers that have the same length between steps. Empty if it keeps nothing."""
    return () if type(layer).__name__ == "DummyLayer" else (type(layer), getattr(layer, "sliding_window", None))


def _own_namespaces(blocks: Sequence[Block]) -> list[Mapping[str, Any]]:
    """The variables of the modules that define a model's own layers, and of the classes in them."""
    names = {type(part).__module__ for block in blocks for part in block.module.modules() if is_own_code(type(part))}
    modules = [vars(sys.modules[name]) for name in names & sys.modules.keys()]
    classes = [each for module in modules for each in module.values() if isinstance(each, type)]
    return [*modules, *(vars(each) for each in classes if each.__module__ in names)]


class _SharingDetector(TorchFunctionMode):
    """Records which blocks use each other's tensors. It goes by storage, so a view counts as its base."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.trace = AllocationTrace()
        self.ties: set[tuple[Owner, Owner]] = set()
        # When the non-block code uses a block's result, the blocks after that get new copies of any plain list or dict.
        self.copied_after: set[int] = set()
        self.latest: int | None = None
        indices = {block.name: index for index, block in enumerate(blocks)}
        self._owners: dict[Any, Any] = {}
        for name, weight in named_tensors(model):
            self._owners.setdefault(weight.untyped_storage(), place_of(name, indices))
        self._given: set[Any] = set()  # to the block that is running
        self._returned: set[Any] = set()
        self._inputs: list[tuple[torch.Tensor, int]] = []  # the latest block's inputs, with their versions
        self._containers: list[tuple[Any, list[torch.Tensor]]] = []  # its mutable ones, with what it left in them
        self._namespaces = _own_namespaces(blocks)
        self._variables: list[Any] = []
        self._has_run: set[int] = set()

    def call(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.trace.block is not None:
            return forward(*args, **kwargs)
        if self.latest == index - 1:
            self._check_inputs()
        self._check_variables(index)
        inputs = list(leaves((*args, *kwargs.values())))
        self._inputs = [(tensor, tensor._version) for tensor in inputs]
        self._given = {tensor.untyped_storage() for tensor in inputs}
        self.trace.block = self.latest = index
        result = forward(*args, **kwargs)
        self.trace.block = None
        returned = {tensor.untyped_storage() for tensor in leaves(result)}
        self._returned |= returned
        self._inputs = [allocation for allocation in self._inputs if allocation[0].untyped_storage() not in returned]
        mutable = [value for value in (*args, *kwargs.values()) if isinstance(value, list | MutableMapping)]
        self._containers = [(container, list(leaves(container))) for container in mutable]
        self._check_inputs()
        return result

    def _check_variables(self, index: int) -> None:
        """Any block may read them. A change before a block's first run is taken for lazy set-up."""
        values = [value for namespace in self._namespaces for name, value in namespace.items() if name[:2] != "__"]
        before, self._variables = self._variables, list(leaves(values, _Plain))
        if index in self._has_run and self._variables != before:
            self.ties.add((None, max(self._has_run)))
        self._has_run.add(index)

    def _check_inputs(self) -> None:
        """Tie a block to rank 0 if its inputs have changed: another process would get copies of them, taken later."""
        refilled = any([*map(id, leaves(container))] != [*map(id, held)] for container, held in self._containers)
        if refilled or any(tensor._version != version for tensor, version in self._inputs):
            self.ties.add((None, self.latest))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _NO_USE:
            for tensor in leaves((args, kwargs)):
                self._note_use(tensor)
        return func(*args, **kwargs or {})

    def _note_use(self, tensor: torch.Tensor) -> None:
        storage, user, allocation = tensor.untyped_storage(), self.trace.block, self.trace.allocation_of(tensor)
        if storage not in self._owners and allocation is None:
            return  # a constant, which each process has
        maker = self._owners[storage] if allocation is None else allocation.block
        returned = storage in self._returned
        if user is None and returned and self.latest is not None:
            if not all(isinstance(container, UserDict) for container, _ in self._containers):
                self.copied_after.add(self.latest)
        elif maker != user and not (user is not None and storage in self._given and (maker is None or returned)):
            self.ties.add((maker, user))

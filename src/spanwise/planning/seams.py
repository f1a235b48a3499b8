"""Where a model can be cut between processes, found by watching a short answer being written on ghosts.

Only a block's arguments and results cross such a cut. Blocks that pass tensors in any other way (a shared weight, a
dict that they write to, another layer's cache) are tied, and stay in one process. A tie with the glue keeps a block at
home.
"""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from spanwise.machine.attention import AMPERE
from spanwise.patching import patched
from spanwise.planning.blocks import Block, named_tensors, place_of
from spanwise.planning.ghosts import deep_list, ghostly
from spanwise.planning.ledger import Ledger
from spanwise.torch_internals import READS_NO_VALUES

Party = int | None  # a block's index, or None for the glue
_MOST_OPS = 400_000
_NO_USE = READS_NO_VALUES | {"__get__", "untyped_storage"}


@dataclass(frozen=True)
class Seams:
    stack: tuple[int, ...]  # the blocks that write each token. All the others stay at home
    cuts: frozenset[int]  # how many of those may come before a cut
    ties: tuple[str, ...]  # why the other cuts are ruled out
    all_kinds: int = 1  # how many blocks it takes to have one of each kind of cache layer


def find_seams(model: nn.Module, blocks: Sequence[Block], run: Callable[[], Any]) -> Seams:
    """`run` has the model write two tokens, and returns its cache."""
    watch = _Watch(model, blocks)
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(patched(block.module, forward=partial(watch.call, index, block.module.forward)))
        with ghostly(watch.ledger, AMPERE, _MOST_OPS), watch:
            kinds = [kind_of_layer(layer) for layer in getattr(run(), "layers", ())]
    if watch.latest is None:
        return Seams((), frozenset(), ("it has no stack of blocks",))
    ends = [index for index, block in enumerate(blocks) if block.ends_stack]
    first = max((end + 1 for end in ends if end < watch.latest), default=0)
    members = range(first, next(end for end in ends if end >= watch.latest) + 1)

    cuts, ties = set(range(1, len(members))), []
    for pair in sorted(watch.ties, key=lambda pair: [-1 if party is None else party for party in pair]):
        inside = sorted(party for party in pair if party is not None and party in members)
        alone = len(inside) < 2 or any(inside[0] <= block < inside[1] for block in watch.afresh_after)
        spanned = set(range(0 if alone else inside[0] - first + 1, inside[-1] - first + 1)) if inside else set()
        if cuts & spanned:
            other = "the code around it" if alone else blocks[inside[0]].name
            ties.append(f"{blocks[inside[-1]].name} shares state with {other}")
            cuts -= spanned
    return Seams(
        tuple(members), frozenset(cuts), tuple(ties), max(map(kinds.index, filter(None, kinds)), default=0) + 1
    )


def kind_of_layer(layer: Any) -> tuple[Any, ...]:
    """Between steps, a cache's layers of one kind have the same length. Empty for a layer that keeps nothing."""
    return () if type(layer).__name__ == "DummyLayer" else (type(layer), getattr(layer, "sliding_window", None))


class _Watch(TorchFunctionMode):
    """Knows a tensor by its storage, so that a view counts as what it shows."""

    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.ties: set[tuple[Party, Party]] = set()
        # When the glue uses a block's result, the blocks after that get new copies of any plain list or dict.
        self.afresh_after: set[int] = set()
        self.latest: int | None = None
        indices = {block.name: index for index, block in enumerate(blocks)}
        self._owners: dict[Any, Any] = {}
        for name, weight in named_tensors(model):
            self._owners.setdefault(weight.untyped_storage(), place_of(name, indices))
        self._given: set[Any] = set()  # to the block that is running
        self._returned: set[Any] = set()
        self._lent: list[tuple[torch.Tensor, int]] = []  # the latest block's inputs, with their versions
        self._containers: list[tuple[Any, list[torch.Tensor]]] = []  # its mutable ones, with what it left in them

    def call(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.ledger.block is not None:
            return forward(*args, **kwargs)
        if self.latest == index - 1:
            self._check_lent()
        inputs = list(_tensors((*args, *kwargs.values())))
        self._lent = [(tensor, tensor._version) for tensor in inputs]
        self._given = {tensor.untyped_storage() for tensor in inputs}
        self.ledger.block = self.latest = index
        result = forward(*args, **kwargs)
        self.ledger.block = None
        returned = {tensor.untyped_storage() for tensor in deep_list(result)}
        self._returned |= returned
        self._lent = [entry for entry in self._lent if entry[0].untyped_storage() not in returned]
        mutable = [value for value in (*args, *kwargs.values()) if isinstance(value, list | MutableMapping)]
        self._containers = [(container, list(_tensors(container))) for container in mutable]
        self._check_lent()
        return result

    def _check_lent(self) -> None:
        """A block in another process works on copies, which are taken at some time after its call."""
        refilled = any([*map(id, _tensors(container))] != [*map(id, held)] for container, held in self._containers)
        if refilled or any(tensor._version != version for tensor, version in self._lent):
            self.ties.add((None, self.latest))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _NO_USE:
            for tensor in deep_list((args, kwargs)):
                self._note_use(tensor)
        return func(*args, **kwargs or {})

    def _note_use(self, tensor: torch.Tensor) -> None:
        storage, user, entry = tensor.untyped_storage(), self.ledger.block, self.ledger.entry_of(tensor)
        if storage not in self._owners and entry is None:
            return  # a constant, which each process has
        maker = self._owners[storage] if entry is None else entry.block
        returned = storage in self._returned
        if user is None and returned and self.latest is not None:
            if not all(isinstance(container, UserDict) for container, _ in self._containers):
                self.afresh_after.add(self.latest)
        elif maker != user and not (user is not None and storage in self._given and (maker is None or returned)):
            self.ties.add((maker, user))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)

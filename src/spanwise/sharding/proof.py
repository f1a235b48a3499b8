"""Proves a rule: unequal shards, which run in step as threads, must give what the whole module gives.

A large module is proved on its first few units, so a proof takes a moment whatever the model's size.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache

from spanwise import verify
from spanwise.findings import summary
from spanwise.sharding.layers import ONE_EXPERT
from spanwise.sharding.lockstep import in_lockstep
from spanwise.sharding.rehearsal import LARGE, Call, Earlier, by_products
from spanwise.sharding.rule import Ranks, Rule, Split
from spanwise.sharding.shard import Held, connect_model, narrow
from spanwise.utils.nested import leaves, map_leaves

_MOST_WEIGHTS = 4 * LARGE  # of a split's units, unless its fewest have more

_Division = Callable[[int], list[int]]  # from a number of units to each rank's first, and the end


class Disproved(Exception):
    """The message says what went wrong."""


def prove(model: nn.Module, rules: Mapping[str, Rule], calls: Sequence[Call]) -> int | None:
    """`model` has random weights. Returns what `ModuleShard` calls `returns`, and raises `Disproved`."""
    proof = _Proof(model, rules, calls)
    expected = proof.run(lambda units: [0, units])[0]
    results = [_result(output) for output in expected.outputs]
    if not all(isinstance(each, Tensor) and each.isfinite().all() for each in results) or not results[0].any():
        raise Disproved("it gives no numbers to compare")
    if expected.unused:
        raise Disproved(f"a text doesn't use its {min(expected.unused)}")
    returns = len(first) if isinstance(first := expected.outputs[0], tuple) else 0
    try:  # a shard of one unit shows that a cut may fall after any
        proof.check(proof.run(lambda units: [0, 0, 1, max(units // 2, 1), units], returns), expected)
    except Disproved:
        proof.check(proof.run(lambda units: [0, 1, units]), expected)
        return None
    return returns


def weights_of(module: nn.Module, split: Split) -> int:
    """How many the split cuts."""
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())
    shared = {name: sum(size for size, width in cut.sections if width) for name, cut in split.cuts.items()}
    return sum(tensors[name].numel() // tensors[name].shape[cut.dim] * shared[name] for name, cut in split.cuts.items())


@dataclass
class _Outcome:
    outputs: list[Any]
    cached: list[int]  # the tokens in each layer of each cache
    unused: set[str]  # the tensors that are cut, and of which the proof says nothing


@dataclass(frozen=True)
class _Proof:
    model: nn.Module
    rules: Mapping[str, Rule]
    calls: Sequence[Call]

    def run(self, bounds_for: _Division, returns: int | None = None) -> list[_Outcome]:
        """Each rank's outcome."""

        def run_rank(rank: Ranks) -> _Outcome:
            return self._replay({name: self._shard(name, rank, bounds_for, returns) for name in self.rules})

        try:
            return in_lockstep(len(bounds_for(1)) - 1, run_rank)
        except Exception as error:
            raise Disproved(f"a shard fails ({summary(error)})") from error

    def check(self, outcomes: list[_Outcome], expected: _Outcome) -> None:
        for outcome in outcomes[: 1 if any(rule.gathers for rule in self.rules.values()) else None]:
            if outcome.cached != expected.cached:
                raise Disproved("a shard's cache has another length")
            for ours, theirs in zip(outcome.outputs, expected.outputs, strict=True):
                others = zip(by_products(ours), by_products(theirs), strict=False)
                pairs = [(_result(ours), _result(theirs)), *((a, b) for a, b in others if a.shape == b.shape)]
                if not all(verify.matches(*pair, torch.float32) for pair in pairs if pair[1].numel()):
                    raise Disproved("its shards don't add up to it")

    def _shard(self, name: str, rank: Ranks, bounds_for: _Division, returns: int | None) -> nn.Module:
        whole, rule = self.model.get_submodule(name), self.rules[name]
        bounds = [bounds_for(self._sample(name, split)) for split in rule.splits]
        # The copy has parameters of its own, but on the same memory.
        shared = {id(each): nn.Parameter(each.data, False) for each in whole.parameters()}
        shared |= {id(config): config for each in whole.modules() if (config := getattr(each, "config", None))}
        module = deepcopy(whole, shared | {id(each): each for each in whole.buffers()})
        narrow(module, Held(rule, rank.rank, bounds, returns))
        for split in rule.splits:
            split.narrow_to_sample(module, self._sample(name, split))
        connect_model(module, rank)
        return module

    def _sample(self, name: str, split: Split) -> int:
        """How many of its units take part."""
        fitting = _MOST_WEIGHTS * split.units // max(weights_of(self.model.get_submodule(name), split), 1)
        return min(split.units, split.fewest if split.tie else max(split.fewest, fitting))

    def _replay(self, modules: Mapping[str, nn.Module]) -> _Outcome:
        calls, uses = deepcopy(self.calls), _Uses()
        outputs: list[Any] = []
        for name, *arguments in calls:
            args, kwargs = map_leaves(arguments, lambda each: by_products(outputs[each.call])[each.index], Earlier)
            with uses:
                outputs.append(modules[name](*args, **kwargs))
        layers = [layer for cache in leaves(calls[-1], Cache) for layer in getattr(cache, "layers", ())]
        lengths = [int(layer.get_seq_length()) for layer in layers if getattr(layer, "keys", None) is not None]
        cut = [(name, key) for name, rule in self.rules.items() for split in rule.splits for key in split.cuts]
        unused = {key for name, key in cut if id(attrgetter(key)(modules[name])) not in uses.ids}
        return _Outcome(outputs, lengths, {key for key in unused if not ONE_EXPERT.search(key)})


class _Uses(TorchFunctionMode):
    """Notes the tensors that ops are given."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.ids.update(map(id, leaves((args, kwargs))))
        return result


def _result(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output

"""Rules for a mixture of experts, which is cut between experts.

Every rank runs the router, takes rank 0's choice, and computes those of a token's experts that it has. A shared expert
is cut as an MLP, and one all-reduce sums both.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.quantization.layers.batched_experts import is_batched
from spanwise.quantization.layers.experts import is_experts, is_fused_experts, make_shard, skips_absent_experts
from spanwise.sharding.choices import shared_routing
from spanwise.sharding.mlp import mlp_splits
from spanwise.sharding.reduction import sum_output, sum_terms
from spanwise.sharding.rule import Cut, Ranks, Rule, Split
from spanwise.utils.dotted_names import join
from spanwise.utils.override import Override

# In Gemma 4's block, an MLP and then the experts each have a norm of their own before they are added.
_MLP, _BRANCH_NORMS = "mlp", ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
_SHARED_MLP = "shared_mlp"  # in Granite's block, beside the module that has the router and the experts
_ROUTER = "router"


def expert_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    """For the module that adds routed experts to shared ones, and otherwise for the routed experts alone."""
    if is_experts(module):
        yield Rule((_split(RoutedExperts, module, ""),), sums_itself=True)
    children = dict(module.named_children())
    shared = [split for name in children if "shared" in name for split in _mlp_split(module, name)]
    if path := next((name for name, child in children.items() if is_fused_experts(child)), None):
        if is_batched(children[path]):
            yield Rule((_split(BatchedExperts, module, path), *shared))
        elif children.keys() >= {_MLP, *_BRANCH_NORMS}:
            yield Rule((_split(AfterMlp, module, path), *_mlp_split(module, _MLP)), path, sums_itself=True)
        elif getattr(module, "zero_expert_num", 0):
            yield Rule((_split(WithIdentityExperts, module, path),), sums_itself=True)
        elif shared:
            yield Rule((_split(RoutedExperts, module, path), *shared), sums_itself=True)
    elif _SHARED_MLP in children:
        for path in (name for name, each in module.named_modules() if is_experts(each)):
            yield Rule((_split(BeforeSharedMlp, module, path), *shared), path, sums_itself=True)


def _split(kind: type[Split], module: nn.Module, path: str) -> Split:
    experts: Any = module.get_submodule(path)
    count = len(experts.down_proj)
    each = Cut.even(0, count, count)
    # A vector is shared by all, as a norm's weight is.
    stacked = [name for name, tensor in experts.named_parameters() if tensor.ndim > 1 and len(tensor) == count]
    cuts = {join(path, name): each for name in stacked}
    return kind("experts", count, cuts, {join(path, "num_experts"): each}, name=path, fewest=2)


def _mlp_split(module: nn.Module, path: str) -> list[Split]:
    """Nothing if it isn't an MLP, as a shared expert's gate isn't."""
    split = next(mlp_splits(module, path), None)
    return [] if split is None else [SharedExpert(**vars(split))]


@dataclass(frozen=True)
class SharedExpert(Split):
    """It is narrow, so that packing may leave fewer pieces of it than there are ranks."""

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        if not units:
            Override(module.get_submodule(self.name), "forward", _zeros)


@dataclass(frozen=True)
class RoutedExperts(Split):
    """Experts that are called with each token's choices. The split's name is their path."""

    def adapt(self, module: nn.Module, units: range) -> None:
        make_shard(module.get_submodule(self.name))

    def narrow_to_sample(self, module: nn.Module, units: int) -> None:
        """A random router may also give a token to no expert, by weights of zero."""
        experts = module.get_submodule(self.name)
        experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] % units, args[2] + 1))

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        experts = module.get_submodule(self.name)
        experts.register_forward_pre_hook(partial(self._route, units, ranks))
        if not units:
            Override(experts, "forward", _zeros)
        self._connect_sum(module, ranks)

    def _connect_sum(self, module: nn.Module, ranks: Ranks) -> None:
        sum_output(module, ranks)

    def _route(self, units: range, ranks: Ranks, experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A shard numbers its experts from 0, and the number after its last stands for any that it doesn't have."""
        hidden, chosen, weights = args
        chosen, weights = shared_routing(ranks, chosen, weights)
        own = (chosen - units.start) % self.units if units.start else chosen
        if skips_absent_experts(experts):
            return hidden, own.clamp(max=len(units)), weights
        return hidden, own.clamp(max=len(units) - 1), weights * (own < len(units))


@dataclass(frozen=True)
class AfterMlp(RoutedExperts):
    """The MLP's term waits for the experts', and its norm's result is then corrected before anything has read it."""

    def _connect_sum(self, module: nn.Module, ranks: Ranks) -> None:
        first, second = map(module.get_submodule, _BRANCH_NORMS)
        waiting: list[Tensor] = []

        def keep(norm: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            waiting[:] = args[0], output

        def sum_both(norm: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            normed, term = waiting.pop(), waiting.pop()
            of_mlp, of_experts = sum_terms(ranks, torch.stack([term, args[0]]))
            normed.copy_(first.forward(of_mlp))
            return of_experts

        first.register_forward_hook(keep)
        second.register_forward_pre_hook(sum_both)


@dataclass(frozen=True)
class BeforeSharedMlp(RoutedExperts):
    """The block adds the two outputs, so the experts' term is moved into the shared MLP's."""

    def _connect_sum(self, module: nn.Module, ranks: Ranks) -> None:
        waiting: list[Tensor] = []

        def keep(experts: nn.Module, args: Any, term: Tensor) -> Tensor:
            waiting[:] = [term]
            return torch.zeros_like(term)

        def sum_both(mlp: nn.Module, args: Any, term: Tensor) -> Tensor:
            return sum_terms(ranks, term + waiting.pop().view_as(term))

        module.get_submodule(self.name.rpartition(".")[0]).register_forward_hook(keep)
        module.get_submodule(_SHARED_MLP).register_forward_hook(sum_both)


@dataclass(frozen=True)
class WithIdentityExperts(RoutedExperts):
    """LongCat's router may also choose to pass a token on, which every rank does whole, and so must agree on."""

    def _connect_sum(self, module: nn.Module, ranks: Ranks) -> None:
        def agree(router: nn.Module, args: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            logits, weights, chosen = output
            chosen, weights = shared_routing(ranks, chosen, weights)
            return logits, weights, chosen

        module.get_submodule(_ROUTER).register_forward_hook(agree)
        sum_output(module.get_submodule(self.name), ranks)


@dataclass(frozen=True)
class BatchedExperts(Split):
    """As in Llama 4, each expert gets every token, times its column of the router's scores."""

    def narrow_to_sample(self, module: nn.Module, units: int) -> None:
        module.get_submodule(_ROUTER).register_forward_hook(lambda _, args, output: (output[0] + 1, *output[1:]))

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        def own_scores(router: nn.Module, args: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return ranks.broadcast(output[0])[:, units.start : units.stop], *output[1:]

        module.get_submodule(_ROUTER).register_forward_hook(own_scores)


def _zeros(hidden: Tensor, *routing: Tensor) -> Tensor:
    return torch.zeros_like(hidden)

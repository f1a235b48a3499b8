"""The rule for latent attention, as in DeepSeek, which is cut between heads.

All heads expand one compressed entry for each token. So every rank that has a head computes those entries, and keeps
the whole KV cache.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from spanwise.sharding.attention import Heads
from spanwise.sharding.layers import bias_of, counts_in, cut_inputs, cut_outputs, inputs_of, linears, outputs_of
from spanwise.sharding.rule import Cut, Rule

_OUTPUT = "o_proj"
_COMPRESSING = "_a_proj"  # in the names of the projections that all heads share


@dataclass(frozen=True)
class LatentHeads(Heads):
    def stand_in(self, module: nn.Module, hidden: Tensor, cache: Any) -> None:
        if hasattr(module, "indexer"):  # the proof then finds that every rank needs a head
            raise NotImplementedError("a sparse layer hands its indexer's choice on to the next")
        super().stand_in(module, hidden, cache)


def latent_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    layers, heads = linears(module), getattr(module, "num_heads", None)
    if not (_OUTPUT in layers and any(name.startswith(f"kv{_COMPRESSING}") for name in layers) and heads):
        return
    output = layers.pop(_OUTPUT)
    cuts = cut_inputs(_OUTPUT, output, Cut.even(0, heads, inputs_of(output)))
    for name, layer in layers.items():
        if _COMPRESSING not in name and outputs_of(layer) % heads == 0:
            cuts |= cut_outputs(name, layer, Cut.even(0, heads, outputs_of(layer)))
    by_head = [name for name, each in module.named_parameters(recurse=False) if each.shape[:1] == (heads,)]  # sinks
    cuts |= dict.fromkeys(by_head, Cut.even(0, heads, heads))
    counts, once = counts_in(module, r"num_.*heads", heads, [heads]), bias_of(_OUTPUT, output)
    yield Rule((LatentHeads("latent attention", heads, cuts, counts, once, heads=heads),), _OUTPUT)

"""How one module is cut: its units, such as groups of KV heads, and the parts of its tensors that belong to each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn


class Ranks(Protocol):
    """The collectives that a sharded module calls. Each may write to the tensor that it is given."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of all ranks' tensors."""

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor."""

    def gather(self, tensor: Tensor, widths: list[int]) -> Tensor | None:
        """On rank 0, all ranks' tensors, joined along the last dimension, in which they have these sizes."""


class Section(NamedTuple):
    """Consecutive rows or columns, such as the keys' in a fused projection."""

    size: int
    width: int = 0  # of a unit; the last may be narrower. With 0, every rank has the whole section


@dataclass(frozen=True)
class Cut:
    """How one dimension of a tensor is shared out."""

    dim: int
    sections: tuple[Section, ...]

    @classmethod
    def even(cls, dim: int, units: int, *sizes: int) -> "Cut":
        """Sections of these sizes, of which each unit has an equal part."""
        return cls(dim, tuple(Section(size, size // units) for size in sizes))

    def spans(self, units: range) -> list[range]:
        """The indices that belong to these units, section by section."""
        spans, offset = [], 0
        for size, width in self.sections:
            start, stop = (min(unit * width, size) for unit in (units.start, units.stop)) if width else (0, size)
            spans.append(range(offset + start, offset + stop))
            offset += size
        return spans

    def length(self, units: range) -> int:
        return sum(map(len, self.spans(units)))

    def take(self, whole: Tensor, units: range) -> Tensor:
        """A copy of these units' part."""
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.spans(units)], self.dim)


@dataclass(frozen=True)
class Split:
    """Units of one kind, of which each rank gets a range. Names are dotted paths from the rule's module."""

    kind: str  # as a plan shows it: "attention", "MLP", "experts", "vocabulary"...
    units: int
    cuts: Mapping[str, Cut]  # of parameters and buffers. Every rank has the whole of the others
    # The numbers that the module's code reads, such as "num_heads" or "config.num_key_value_heads". Each becomes its
    # cut's length. Those of linear layers, convolutions and norms follow their weights without being listed.
    counts: Mapping[str, Cut] = field(default_factory=dict)
    once: tuple[str, ...] = ()  # the biases that are added before the sum. They are zero except where unit 0 is
    name: str = ""  # tells it from its rule's other splits
    tie: str = ""  # splits with the same tie get the same ranges, as layers that share keys and values must
    borrows: bool = False  # it uses an earlier layer's keys and values, so all splits like it are tied
    keeps: str = ""  # what of its layer's cache is divided with its units: "keys" (and values), or "state"
    fewest: int = 3  # of its units, for the proof of a large module

    def adapt(self, module: nn.Module, units: range) -> None:
        """For a subclass: whatever else a shard needs before its weights are loaded. Its tensors are narrow by now."""

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        """For a subclass: the hooks that a shard needs, once its weights and adapters are loaded."""

    def narrow_to_sample(self, module: nn.Module, units: int) -> None:
        """For a subclass: make the calls in a proof use the first `units`, which are all that take part."""

    def stand_in(self, module: nn.Module, hidden: Tensor, cache: Any) -> None:
        """For a subclass: what a rank that has none of the module's units must still do to the cache."""


@dataclass(frozen=True)
class Rule:
    splits: tuple[Split, ...]  # several share one all-reduce, as routed experts and a shared expert do
    output: str = ""  # the linear layer whose output is summed over the ranks. By default, the module's own is
    gathers: bool = False  # the ranks' outputs aren't summed, but joined on rank 0, as logits are
    sums_itself: bool = False  # its splits' hooks make the sum, also on a rank without units, where it still runs


# Suggests rules for a module without weights, the best first. The first that passes its proof is used. It also gets
# the styles that `base_model_tp_plan` has for the layers inside, such as {"o_proj": "rowwise"}.
Finder = Callable[[nn.Module, Mapping[str, str]], Iterator[Rule]]

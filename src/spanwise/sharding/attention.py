"""Rules for attention, which is cut between groups of KV heads, or between query heads if they all share one."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from typing import Any

from torch import Tensor, nn

from spanwise.sharding.layers import (
    bias_of,
    counts_in,
    cut_inputs,
    cut_outputs,
    inputs_of,
    is_linear,
    linears,
    output_layer,
    outputs_of,
)
from spanwise.sharding.rule import Cut, Ranks, Rule, Section, Split
from spanwise.utils.dotted_names import join

_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "wo", "Wo", "o", "out_lin", "output_proj", "proj")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "depth", "dim_head")
_KEYS = ("k_proj", "key", "wk", "k", "k_lin", "Wk", "key_proj")
_VALUES = ("v_proj", "value", "wv", "v", "v_lin", "Wv", "value_proj")
_HEAD_COUNTS = r"(.*_)?(heads|n_head|num_kv|query_groups)"
_WIDTHS = r"embed_dim|hidden_size|(.*_)?(split|head|q|kv|query|key|value|inner|model|projection)_(size|dim)|d_model|dim"
_BIASES = ("alibi", "position_bias")  # arguments with a part for each head, as (rows * heads, ...)


@dataclass(frozen=True)
class Heads(Split):
    heads: int = 0  # of queries
    late: Mapping[str, Cut] = field(default_factory=dict)  # norms across all heads, whose outputs are cut instead

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        for name, cut in self.late.items():
            module.get_submodule(name).register_forward_hook(partial(_cut_output, cut, units))
        names = list(inspect.signature(module.forward).parameters)
        if any(name in names or getattr(getattr(module, "config", None), name, None) is True for name in _BIASES):
            module.register_forward_pre_hook(partial(self._cut_biases, names, units), with_kwargs=True)

    def stand_in(self, module: nn.Module, hidden: Tensor, cache: Any) -> None:
        """A model asks one of its cache's layers for the length, so this one keeps a single number for each token."""
        if not self.borrows:
            placeholder = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
            cache.update(placeholder, placeholder, module.layer_idx)

    def _cut_biases(self, names: list[str], units: range, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """ALiBi comes as an argument, and may have been added to the mask as well."""
        heads = Cut.even(1, self.units, self.heads)

        def cut(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 4 and value.shape[1] == self.heads and name in (*_BIASES, "attention_mask"):
                return heads.take(value, units)
            return heads.take(value.unflatten(0, (-1, self.heads)), units).flatten(0, 1) if name in _BIASES else value

        return tuple(map(cut, names, args)), {name: cut(name, value) for name, value in kwargs.items()}


def _cut_output(cut: Cut, units: range, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return cut.take(output, units)


def attention_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    """For attention that has its projections as children or, like BERT's, its output projection beside it."""
    path, output = "", output_layer(module, styles, _OUTPUTS)
    if not output and is_linear(getattr(getattr(module, "output", None), "dense", None)) and hasattr(module, "self"):
        path, output = "self", "output.dense"
    if not output:
        return
    inner, size = module.get_submodule(path), inputs_of(module.get_submodule(output))
    width = next((vars(inner)[name] for name in _HEAD_WIDTHS if type(vars(inner).get(name)) is int), 0)
    value_width = vars(inner).get("v_head_dim") or width
    layers = {name: layer for name, layer in linears(inner).items() if join(path, name) != output}
    if width and layers and size % value_width == 0:
        shape = _Attention(module, path, output, layers, size // value_width, width, value_width)
        rules = [Rule((split,), output) for split in shape.splits()]
        yield from (rule for index, rule in enumerate(rules) if rule not in rules[:index])


@dataclass(frozen=True)
class _Attention:
    module: nn.Module
    path: str  # of the part that has the input projections
    output: str
    layers: dict[str, nn.Module]  # the input projections, and any gates
    heads: int
    width: int  # of a query or a key
    value_width: int

    @property
    def inner(self) -> nn.Module:
        return self.module.get_submodule(self.path)

    @property
    def kv_heads(self) -> int:
        sizes = {name: outputs_of(layer) // self.width for name, layer in self.layers.items()}
        if keys := next((name for name in _KEYS if name in sizes), None):
            return sizes[keys]
        if groups := vars(self.inner).get("num_key_value_groups"):
            return self.heads // groups
        return (max(sizes.values()) - self.heads) // 2 if len(sizes) == 1 else self.heads

    def splits(self) -> Iterator[Heads]:
        """One for each way in which its code may read its tensors and its counts. The proof tells which is right."""
        kv_heads = self.kv_heads
        if kv_heads < 1 or self.heads % kv_heads:
            return
        for by_head, with_widths, is_late in product((False, True), (True, False), (False, True)):
            if split := self._split(kv_heads, by_head, with_widths, is_late):
                yield split

    def _split(self, kv_heads: int, by_head: bool, with_widths: bool, is_late: bool) -> Heads | None:
        """`by_head` is for a fused layer that has each group's queries, keys and values together."""
        shares_keys = kv_heads == 1
        units = self.heads if shares_keys else kv_heads
        queries, keys, values = self.heads * self.width, kv_heads * self.width, kv_heads * self.value_width

        def section(size: int, is_kv: bool = False) -> Section:
            return Section(size, 0 if is_kv and shares_keys else size // units)

        last = self.module.get_submodule(self.output)
        cuts, late = cut_inputs(self.output, last, Cut(0, (section(inputs_of(last)),))), {}
        across = self._norms_across_heads(queries, keys) if is_late else {}
        for name, layer in self.layers.items():
            size = outputs_of(layer)
            sections: tuple[Section, ...] = (section(size, name in _KEYS + _VALUES),)
            if size == queries + keys + values and not by_head:
                sections = section(queries), section(keys, True), section(values, True)
            elif size == keys + values and len(self.layers) == 2 and name[0] != "q" and not by_head:
                sections = section(keys, True), section(values, True)
            if norm := across.get(name[0]) if size in (queries, keys) else None:
                late[join(self.path, norm)] = Cut(-1, sections)
            elif size % units == 0 or len(sections) > 1:
                cuts |= cut_outputs(join(self.path, name), layer, Cut(0, sections))
        for name, tensor in chain(self.inner.named_parameters(), self.inner.named_buffers()):
            owner, name = join(self.path, name.rpartition(".")[0]), join(self.path, name)
            if owner not in late and not is_linear(self.module.get_submodule(owner.rstrip("."))):
                cuts |= self._cut_by_head(name, tensor, kv_heads, units, is_own=owner.rstrip(".") == self.path)
        counted = [self.heads] if shares_keys else [self.heads, kv_heads]
        counts = counts_in(self.inner, _HEAD_COUNTS, units, counted, self.path)
        if with_widths:
            counts |= counts_in(self.inner, _WIDTHS, units, {each * self.width for each in counted}, self.path)
        if shares_keys and "num_key_value_groups" in vars(self.inner):
            counts[join(self.path, "num_key_value_groups")] = Cut.even(0, units, self.heads)
        cuts = {name: cut for name, cut in cuts.items() if any(width for _, width in cut.sections)}
        once, borrows = bias_of(self.output, last), set(self.layers) <= {"q_proj", "gate_proj", "g_proj"}
        keeps = "" if shares_keys else "keys"
        split = Heads("attention", units, cuts, counts, once, borrows=borrows, keeps=keeps, heads=self.heads, late=late)
        return split if units > 1 else None

    def _norms_across_heads(self, *sizes: int) -> dict[str, str]:
        """By their initials, which are also those of their projections: q and k."""
        weights = {name: getattr(each, "weight", None) for name, each in self.inner.named_children()}
        return {
            name[0]: name
            for name, weight in weights.items()
            if isinstance(weight, Tensor) and weight.ndim == 1 and len(weight) in sizes and len(weight) != self.width
        }

    def _cut_by_head(self, name: str, tensor: Tensor, kv_heads: int, units: int, is_own: bool) -> dict[str, Cut]:
        """For sinks, slopes and norms' weights. A child's vector that is as long as a head is one that all share."""
        if (not is_own and tensor.shape == (self.width,)) or re.search("freq|rotary|indexer", name):
            return {}
        counts = {self.heads, kv_heads} - {1}
        sizes = counts | ({count * self.width for count in counts} if tensor.ndim == 1 else set())
        dim = next((dim for dim, size in enumerate(tensor.shape) if size != 1), None)
        is_cut = dim is not None and tensor.shape[dim] in sizes
        return {name: Cut.even(dim, units, tensor.shape[dim])} if dim is not None and is_cut else {}

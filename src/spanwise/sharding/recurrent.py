"""Rules for layers that have a state: linear attention, Mamba and short convolutions.

Each projects its input, runs a convolution over each channel, and projects back. Their states follow their weights, so
a rank keeps only its own heads'. The sum is a hook on the whole layer, whose `forward` a step may call several times.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from spanwise.sharding.layers import bias_of, cut_inputs, cut_outputs, inputs_of, is_linear, output_layer, outputs_of
from spanwise.sharding.mlp import unit_width
from spanwise.sharding.reduction import sum_output, sum_terms
from spanwise.sharding.rule import Cut, Ranks, Rule, Section, Split
from spanwise.utils.dotted_names import join
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override

Sections = tuple[Section, ...]

_OUTPUTS = ("out_proj", "o_proj")
_SELECTION = "x_proj"  # Mamba 1's projection from all channels to the step size, B and C
_COUNTS = (  # the numbers that a layer's code reads
    *("num_heads", "num_k_heads", "num_v_heads", "n_groups"),
    *("conv_dim", "key_dim", "value_dim", "qkv_dim", "intermediate_size"),
)


@dataclass(frozen=True)
class Recurrent(Split):
    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        if not units:
            Override(module, "forward", partial(self._without_units, module))
        self._connect_sum(module, ranks)

    def _connect_sum(self, module: nn.Module, ranks: Ranks) -> None:
        sum_output(module, ranks)

    def _without_units(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        """A model asks the cache whether it has a state, and how many tokens. So this keeps one of a single channel."""
        hidden: Tensor = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
        for cache in leaves((args, kwargs), Cache):
            placeholder = hidden.new_zeros(len(hidden), 1, hidden.shape[1])
            cache.update_conv_state(placeholder, module.layer_idx, conv_kernel_size=1)
        return self._no_term(hidden)

    def _no_term(self, hidden: Tensor) -> Tensor:
        return torch.zeros_like(hidden)


@dataclass(frozen=True)
class Selective(Recurrent):
    """Mamba 1 takes a second, small all-reduce, because each channel's step depends on all channels."""

    def connect(self, module: nn.Module, units: range, ranks: Ranks) -> None:
        sum_output(module.get_submodule(_SELECTION), ranks)


@dataclass(frozen=True)
class NormedAcrossHeads(Recurrent):
    """Mamba 2 with one group. A shard's norm divides by the root mean square of its own channels, not of all.

    The output projection is linear, so each term is multiplied by that again, and the sum divided by the right one.
    For this, a term has two more columns: the sum of its channels' squares, and their number.
    """

    def _connect_sum(self, module: Any, ranks: Ranks) -> None:
        squares: list[Tensor] = []
        dtypes: list[torch.dtype] = []

        def note_dtype(layer: nn.Module, args: Any, kwargs: Any) -> None:
            dtypes[:] = [next(leaves((args, kwargs))).dtype]

        def measure(norm: Any, args: tuple[Tensor, ...]) -> None:
            gated = args[0].float() * nn.functional.silu(args[1].float())
            squares[:] = [gated.square().mean(-1, keepdim=True) + norm.variance_epsilon]

        def widen(layer: nn.Module, args: tuple[Tensor, ...], term: Tensor) -> Tensor:
            square, channels = squares.pop(), args[0].shape[-1]
            return torch.cat([term * square.sqrt(), square * channels, torch.full_like(square, channels)], -1)

        def finish(layer: nn.Module, args: Any, term: Tensor) -> Tensor:
            total = sum_terms(ranks, term)
            return (total[..., :-2] * (total[..., -1:] / total[..., -2:-1]).sqrt()).to(dtypes.pop())

        module.register_forward_pre_hook(note_dtype, with_kwargs=True)
        module.norm.register_forward_pre_hook(measure)
        module.out_proj.register_forward_hook(widen)
        module.register_forward_hook(finish)

    def _no_term(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(*hidden.shape[:-1], hidden.shape[-1] + 2, dtype=torch.float32)


@dataclass(frozen=True)
class _Layout:
    kind: str
    units: int
    inner: Section  # the output projection's inputs
    parts: list[Sections]  # every way in which a tensor or a count is made up. Its size tells which
    split: type[Recurrent] = Recurrent
    counts: Mapping[str, Cut] = field(default_factory=dict)  # beside those that `_COUNTS` finds

    def cut(self, size: int, dim: int = 0) -> Cut | None:
        parts = ((self.inner,), *self.parts)
        return next((Cut(dim, each) for each in parts if sum(section.size for section in each) == size), None)


def recurrent_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    convolutions = [each for each in module.children() if isinstance(each, nn.Conv1d)]
    output = output_layer(module, styles, _OUTPUTS)
    if not output or len(convolutions) != 1 or not hasattr(module, "layer_idx"):
        return
    channels, inner = convolutions[0].out_channels, inputs_of(module.get_submodule(output))
    layout: _Layout | None
    if channels == inner:
        layout = _by_channel(module, inner)
    else:
        layout = (_mamba2 if hasattr(module, "n_groups") else _delta_rule)(module, inner, (channels - inner) // 2)
    if layout and layout.units > 1:
        split = _split(module, output, layout)
        yield Rule((split,), output) if isinstance(split, Selective) else Rule((split,), sums_itself=True)


def _delta_rule(module: Any, values: int, keys: int) -> _Layout | None:
    """A unit is a head of keys, with its heads of values. Qwen3-Next's fused projections have each unit's together."""
    units = getattr(module, "num_k_heads", None) or getattr(module, "num_heads", 0)
    if not units or keys <= 0:
        return None
    heads = getattr(module, "num_v_heads", units)
    sizes = (keys, keys, values), (keys,), (2 * keys + 2 * values,), (units,), (heads,), (2 * heads,)
    parts = [Cut.even(0, units, *each).sections for each in sizes]
    return _Layout("linear attention", units, Section(values, values // units), parts)


def _mamba2(module: Any, channels: int, states: int) -> _Layout | None:
    """A unit is a group of heads that share B and C. With a single group it is a head, and every rank has B and C."""
    groups, heads = module.n_groups, module.num_heads
    units = groups if groups > 1 else heads
    x, step, b = (Section(size, size // units) for size in (channels, heads, states))
    b = b if groups > 1 else Section(states)
    parts: list[Sections] = [(x, b, b), (x, x, b, b, step), (step,)]
    if groups > 1:
        return _Layout("Mamba", units, x, [*parts, (Section(groups, 1),)])
    if not hasattr(norm := getattr(module, "norm", None), "weight"):
        return _Layout("Mamba", units, x, parts)
    counts = {"norm.group_size": Cut(0, (x,))} if hasattr(norm, "group_size") else {}
    return _Layout("Mamba", units, x, parts, NormedAcrossHeads, counts) if module.out_proj.bias is None else None


def _by_channel(module: nn.Module, channels: int) -> _Layout:
    """Mamba 1, or a short convolution with its two gates."""
    x = Section(channels, unit_width(channels))
    kind, split = ("Mamba", Selective) if hasattr(module, _SELECTION) else ("convolution", Recurrent)
    return _Layout(kind, -(-channels // x.width), x, [(x, x), (x, x, x)], split)


def _split(module: nn.Module, output: str, layout: _Layout) -> Recurrent:
    cuts: dict[str, Cut] = {}
    counts, layers, inner = dict(layout.counts), dict(module.named_modules()), Cut(0, (layout.inner,))
    for path, layer in layers.items():
        if path in (output, _SELECTION):
            cuts |= cut_inputs(path, layer, inner)
        elif is_linear(layer):
            is_low_rank = path.endswith("_a_proj") and path.replace("_a_proj", "_b_proj") in layers
            if not is_low_rank and (cut := layout.cut(outputs_of(layer))):
                cuts |= cut_outputs(path, layer, cut)
        else:
            for name, tensor in chain(layer.named_parameters(path, False), layer.named_buffers(path, False)):
                cut = next(filter(None, (layout.cut(size, dim) for dim, size in enumerate(tensor.shape))), None)
                if cut and ("norm" not in path or (path == "norm" and cut == inner)):  # else all heads share the norm
                    cuts[name] = cut
            sizes = {name: vars(layer)[name] for name in _COUNTS if type(vars(layer).get(name)) is int}
            counts |= {join(path, name): cut for name, size in sizes.items() if (cut := layout.cut(size))}
    once = bias_of(output, layers[output])
    return layout.split(layout.kind, layout.units, cuts, counts, once, keeps="state")

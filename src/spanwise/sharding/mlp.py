"""Rules for MLPs, which are cut between blocks of their inner width, and for the output layer."""

from collections.abc import Iterator, Mapping

from torch import nn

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
from spanwise.sharding.rule import Cut, Rule, Section, Split
from spanwise.utils.dotted_names import join

_OUTPUTS = (
    "down_proj",
    "fc2",
    "c_proj",
    "dense_4h_to_h",
    "fc_out",
    "w2",
    "wo",
    "Wo",
    "output_linear",
    "linear_fc2",
    "lin2",
    "2",
)
_WIDEST_UNIT, _NARROWEST_UNIT, _ENOUGH_UNITS = 128, 8, 8


def mlp_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    """For an MLP, or a block that has an MLP's layers as its own children or, like BERT's, in two of those."""
    if hasattr(module, "is_causal"):
        return
    if output := output_layer(module, styles, _OUTPUTS):
        layers = linears(module)
    else:
        output = "output.dense"
        layers = {f"{name}.dense": getattr(child, "dense", None) for name, child in module.named_children()}  # type: ignore[misc]
        if not all(is_linear(layers.get(name)) for name in ("intermediate.dense", output)):
            return
    for split in _splits(module, layers, output):
        yield Rule((split,), output)


def mlp_splits(module: nn.Module, path: str) -> Iterator[Split]:
    """For the MLP at `path`, such as a shared expert, whose output is summed with something else."""
    inner = module.get_submodule(path)
    if output := output_layer(inner, {}, _OUTPUTS):
        layers = {join(path, name): layer for name, layer in linears(inner).items()}
        yield from _splits(inner, layers, join(path, output), path)


def vocabulary_rules(module: nn.Module, styles: Mapping[str, str]) -> Iterator[Rule]:
    if is_linear(module):
        size = outputs_of(module)
        width = _WIDEST_UNIT if size >= _WIDEST_UNIT * _ENOUGH_UNITS else _NARROWEST_UNIT
        cuts = cut_outputs("", module, Cut(0, (Section(size, width),)))
        yield Rule((Split("vocabulary", -(-size // width), cuts),), gathers=True)


def _splits(module: nn.Module, layers: Mapping[str, nn.Module], output: str, path: str = "") -> Iterator[Split]:
    size = inputs_of(layers[output])
    inputs = {name: each for name, each in layers.items() if name != output and each and outputs_of(each) % size == 0}
    if not inputs:
        return
    width = unit_width(size)
    units, inner = -(-size // width), Section(size, width)
    counts = counts_in(module, r".*(intermediate|ff|inner|expert).*", 1, [size], path)
    is_fused = any(outputs_of(layer) > size for layer in inputs.values())
    for alternates in (False, True)[: 1 + is_fused]:  # a fused layer has the gate's rows first, or every other row
        cuts = cut_inputs(output, layers[output], Cut(0, (inner,)))
        for name, layer in inputs.items():
            parts = outputs_of(layer) // size
            sections = (Section(size * parts, width * parts),) if alternates else (inner,) * parts
            cuts |= cut_outputs(name, layer, Cut(0, sections))
        once = bias_of(output, layers[output])
        yield Split("MLP", units, cuts, dict.fromkeys(counts, Cut(0, (inner,))), once, name=path)


def unit_width(size: int) -> int:
    """Kernels like widths that are multiples of a large power of two."""
    width = _WIDEST_UNIT
    while width > _NARROWEST_UNIT and size < width * _ENOUGH_UNITS:
        width //= 2
    return width

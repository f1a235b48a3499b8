"""What rules need to know of a module's layers, and of the numbers that its code reads."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from spanwise.sharding.rule import Cut
from spanwise.utils.dotted_names import join

ONE_EXPERT = re.compile(r"experts\.\w*\d+(\.|$)")  # in the name of a module that runs only for some tokens


def is_linear(layer: object) -> bool:
    return isinstance(layer, nn.Linear | Conv1D)


def linears(module: nn.Module) -> dict[str, nn.Module]:
    """Those among its children."""
    return {name: child for name, child in module.named_children() if is_linear(child)}


def outputs_of(layer: Any) -> int:
    return layer.nf if isinstance(layer, Conv1D) else layer.out_features


def inputs_of(layer: Any) -> int:
    return layer.weight.shape[0] if isinstance(layer, Conv1D) else layer.in_features


def cut_outputs(name: str, layer: nn.Module, cut: Cut) -> dict[str, Cut]:
    """The cuts of a linear layer's tensors that leave each rank a part of its outputs."""
    cuts = {join(name, "weight"): replace(cut, dim=int(isinstance(layer, Conv1D)))}
    return cuts | {bias: replace(cut, dim=0) for bias in bias_of(name, layer)}


def cut_inputs(name: str, layer: nn.Module, cut: Cut) -> dict[str, Cut]:
    """The cut that leaves each rank a part of a linear layer's inputs, and so a term of its outputs."""
    return {join(name, "weight"): replace(cut, dim=int(not isinstance(layer, Conv1D)))}


def bias_of(name: str, layer: nn.Module) -> tuple[str, ...]:
    return () if layer.bias is None else (join(name, "bias"),)


def output_layer(module: nn.Module, styles: Mapping[str, str], names: Iterable[str]) -> str | None:
    """The child that `base_model_tp_plan` cuts by its inputs, or else the first that has one of these names."""
    layers = linears(module)
    planned = [name for name in layers if "rowwise" in styles.get(name, "")]
    return next((name for name in (*(planned if len(planned) == 1 else ()), *names) if name in layers), None)


def counts_in(module: nn.Module, pattern: str, units: int, values: Iterable[int], path: str = "") -> dict[str, Cut]:
    """The numbers of a module or its config that its code reads, if they have such a name and one of these values."""
    functions = [each for kind in type(module).__mro__[:-2] for name, each in vars(kind).items() if name != "__init__"]
    named = {name for function in functions for name in _names_in(function) if re.fullmatch(pattern, name)}
    owners = {path: module, join(path, "config"): getattr(module, "config", None)}
    found = {join(at, name): _number(owner, name) for at, owner in owners.items() for name in sorted(named)}
    wanted = set(values)
    return {name: Cut.even(0, units, value) for name, value in found.items() if value and value in wanted}


def _number(owner: object, name: str) -> int | None:
    try:
        value = getattr(owner, name)
    except Exception:  # a config may also refuse a value that differs from layer to layer
        return None
    return value if type(value) is int else None


def _names_in(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function.__code__.co_names if hasattr(function, "__code__") else ()

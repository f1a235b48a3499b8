"""Turns a LoRA on separate experts, as transformers 4 has them, into the same LoRA on the fused experts of 5.

PEFT's own conversion takes only a LoRA of one rank on all the experts' layers, and scales rsLoRA wrongly.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.checkpoint.adapter_layout import AdapterLayout, pattern_value

_FACTOR = re.compile(r"(?P<experts>.+)\.(?P<expert>\d+)\.(?P<layer>\w+)\.lora_(?P<factor>[AB])\.weight")
# Each of an expert's layers: the fused weight that has it, and whether as its second half.
_PLACES = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", False)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", True)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", False)),
}


class UnfusableError(Exception):
    """Its text says what the adapter is."""


@dataclass(frozen=True)
class _Part:
    """The LoRA of one expert's layer."""

    expert: int
    is_second: bool
    a: Tensor
    b: Tensor
    scale: float


def has_separate_experts(layout: AdapterLayout) -> bool:
    """Whether the adapter has weights for experts, or for their router, that are no linear layers in this model."""
    routers = (name.removesuffix(".lora_A.weight") for name in layout.names.values() if name.endswith(".lora_A.weight"))
    return bool(_expert_layers(layout)) or any(_is_router(layout, name) for name in routers)


def fuse_experts(
    layout: AdapterLayout, trained: Any, config: Any, weights: Mapping[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    """`config` and `weights` are in the model's names, and `trained` is the config as it was saved.

    Raises KeyError for a weight that is missing, and ValueError for one that doesn't fit.
    """
    variants = config.use_dora, config.lora_bias, config.init_lora_weights not in (True, False, "gaussian", "eva")
    if any(variants):
        raise UnfusableError("is more than a plain LoRA, on experts that transformers has fused")
    config, rest, named = copy(config), dict(weights), _expert_layers(layout)
    ranks: dict[str, int] = {}
    for path, experts in layout.modules.items():
        stacks = defaultdict(list)
        for name, part in _parts(layout, trained, path, named, rest) if _fused_names(experts) else ():
            stacks[name].append(part)
        adapted = [name for name in _fused_names(experts) if name in stacks]
        for at, name in enumerate(adapted):
            a, b = _stacked(stacks[name], experts, name)
            owner = path + ".base_layer" * (len(adapted) - 1 - at)  # PEFT wraps the module once for each weight
            rest |= {f"{owner}.lora_A.weight": a, f"{owner}.lora_B.weight": b}
            ranks[f"{path}.{name}"] = len(a) // len(getattr(experts, name))
    targets = set() if isinstance(config.target_modules, str) else set(config.target_modules or ())
    alphas = {name: rank**0.5 if config.use_rslora else rank for name, rank in ranks.items()}  # for a scale of 1
    routers = {name for name in targets if _is_router(layout, name)}
    config.target_modules = (targets & layout.modules.keys()) - routers
    config.target_parameters = [*(config.target_parameters or ()), *ranks, *(f"{name}.weight" for name in routers)]
    for setting, values in (("rank_pattern", ranks), ("alpha_pattern", alphas)):
        old = getattr(config, setting) or {}
        values |= {f"{name}.weight": value for name in routers if (value := pattern_value(old, name)) is not None}
        setattr(config, setting, {re.escape(name): value for name, value in values.items()} | old)
    config.lora_dropout = 0.0  # PEFT has none for weights
    return config, rest


def _expert_layers(layout: AdapterLayout) -> set[str]:
    """The names of the layers in an expert that the adapter has weights for, such as `w1`."""
    found = filter(None, map(_FACTOR.fullmatch, layout.names.values()))
    places = {(each["experts"], each["layer"]) for each in found if each["layer"] in _PLACES}
    return {layer for experts, layer in places if _fused_names(layout.modules.get(experts))}


def _fused_names(module: nn.Module | None) -> list[str]:
    weights = () if module is None else module.named_parameters(recurse=False)
    return [name for name, weight in weights if weight.dim() == 3 and name.endswith("_proj")]


def _is_router(layout: AdapterLayout, name: str) -> bool:
    """It was a linear layer, and is now a module of its own kind with the same weight."""
    module, siblings = layout.modules.get(name), layout.modules.get(f"{name.rpartition('.')[0]}.experts")
    return siblings is not None and hasattr(module, "weight") and type(module).__module__.startswith("transformers.")


def _parts(
    layout: AdapterLayout, config: Any, path: str, layers: set[str], weights: dict[str, Tensor]
) -> Iterator[tuple[str, _Part]]:
    """Take the weights that the config calls for out of `weights`. Each comes with the name of its fused weight."""
    from peft.tuners.tuners_utils import check_target_module_exists

    asked, experts, old_path = copy(config), layout.modules[path], layout.trained_name(path)
    if config.target_modules == "all-linear":
        asked.target_modules = ".*"
    names = _fused_names(experts)
    for expert in range(len(getattr(experts, names[0])) if old_path else 0):
        for layer in sorted(layers):
            if check_target_module_exists(asked, old := f"{old_path}.{expert}.{layer}"):
                a, b = (weights.pop(f"{path}.{expert}.{layer}.lora_{factor}.weight") for factor in "AB")
                rank = pattern_value(config.rank_pattern, old, config.r)
                if len(a) != rank or b.shape[1:] != (rank,):
                    raise ValueError(f"size mismatch for {old}: its config makes the rank {rank}, not {len(a)}")
                alpha = pattern_value(config.alpha_pattern, old, config.lora_alpha)
                name, is_second = (layer, False) if layer in names else _PLACES[layer]
                yield name, _Part(expert, is_second, a, b, alpha / (rank**0.5 if config.use_rslora else rank))


def _stacked(parts: list[_Part], experts: Any, name: str) -> tuple[Tensor, Tensor]:
    """The two factors as PEFT keeps them for a fused weight. What isn't adapted is zero, and the scales are in B."""
    weight = getattr(experts, name)
    count, outputs, inputs = (weight.mT if getattr(experts, "is_transposed", False) else weight).shape
    rows = outputs // 2 if name == "gate_up_proj" else outputs
    first, second = (
        max((len(part.a) for part in parts if part.is_second == half), default=0) for half in (False, True)
    )
    a = torch.zeros(count, first + second, inputs, device=parts[0].a.device)
    b = torch.zeros(outputs, first + second, count, device=a.device)
    for part in parts:
        if (len(part.b), *part.a.shape[1:]) != (rows, inputs):
            raise ValueError(f"size mismatch for expert {part.expert} of {name}, whose layers are {rows} by {inputs}")
        if not a.is_meta:
            ranks = slice(first * part.is_second, first * part.is_second + len(part.a))
            a[part.expert, ranks] = part.a
            b[rows * part.is_second :][:rows, ranks, part.expert] = part.b.float() * part.scale
    return a.flatten(0, 1), b.flatten(1)

"""Which of a model's layers get quantized."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from spanwise.quantization.linear import is_linear, widths
from spanwise.utils.dotted_names import parents_of

_VISION = re.compile(r"vision|visual|image|audio|projector|connector|perceiver|resampler|merger|qformer", re.IGNORECASE)
_SET_UP = re.compile(r"init|tie_|resize")
_ROUTER = re.compile(r"[._](gate|router)(\.|$)")


def language_blocks(blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Vision towers are small, and some give nonsense in 4 bits."""
    return {name: block for name, block in blocks.items() if not _VISION.search(name)}


def layers_in(
    model: nn.Module, scopes: Mapping[str, nn.Module], wanted: Callable[[nn.Module], bool]
) -> dict[str, nn.Module]:
    """By name. A layer whose weight is tied to another, as a head's often is to the embedding, is left out."""
    owners = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        name: module
        for prefix, scope in scopes.items()
        for name, module in scope.named_modules(prefix=prefix)
        if wanted(module) and all(owners[weight] == 1 for weight in module.parameters(recurse=False))
    }


def heads_of(model: Any) -> dict[str, nn.Module]:
    """By name, the output head of a model that writes text, if that is a linear layer which isn't tied."""
    heads = set()
    for owner in (module for module in model.modules() if hasattr(module, "generate")):
        with suppress(AttributeError, NotImplementedError):
            heads.add(owner.get_output_embeddings())
    return layers_in(model, {"": model}, lambda module: module in heads and is_linear(module))


def needs_full_size(model: Any, head: str) -> bool:
    """Whether a packed head would be expanded after all: by tying it, or by code that reads its weight's values.

    Where that code isn't found here, the answers are right all the same, and the plan's trace has the expansion.
    """
    path, _, leaf = head.rpartition(".")
    if getattr(getattr(model.get_submodule(path), "config", None), "tie_word_embeddings", False):
        return True
    reads = re.compile(
        rf"self\.(\w+\.)*({leaf}|get_output_embeddings\(\))\.weight\b(?! = |\.(dtype|device|shape|size))"
    )
    for owner in {type(model.get_submodule(name)) for name in {"", *parents_of([head])}}:
        for cls in (each for each in owner.__mro__ if "forward" in vars(each) and each is not nn.Module):
            with suppress(OSError, TypeError):  # a class that was typed in has no source
                if any(reads.search(inspect.getsource(method)) for method in _run_time_methods(cls)):
                    return True
    return False


def _run_time_methods(cls: type) -> list[Callable[..., Any]]:
    methods = vars(cls).items()
    return [method for name, method in methods if inspect.isfunction(method) and not _SET_UP.search(name)]


def is_router(name: str, layer: nn.Module) -> bool:
    """A router is small, and its rounding would send tokens to other experts."""
    if not is_linear(layer) or not _ROUTER.search(name):
        return False
    inputs, outputs = widths(layer)
    return outputs < inputs


def kept_in_float32(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def is_listed(layer: str, skip_list: Iterable[str]) -> bool:
    """Whether a skip list covers a layer: by a part of its name, or by a regular expression."""
    for entry in skip_list:
        with suppress(re.error):
            if re.match(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))", layer):
                return True
        if f".{entry}." in f".{layer}." or layer.endswith(entry):
            return True
    return False

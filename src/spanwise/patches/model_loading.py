"""Takes over the calls with which a program puts a model on GPUs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
from transformers import PreTrainedModel

from spanwise.utils.scoped import patched

Replacement = Callable[..., Any]  # takes the original function, and then that function's arguments


@contextmanager
def intercepting(from_pretrained: Replacement, move: Replacement, dispatch_model: Replacement) -> Iterator[None]:
    """`move` replaces both `model.to` and `model.cuda`."""
    load = _wrapped(vars(PreTrainedModel)["from_pretrained"].__func__, from_pretrained)
    moves = {name: _wrapped(getattr(PreTrainedModel, name), move) for name in ("to", "cuda")}
    dispatch = _wrapped(accelerate.big_modeling.dispatch_model, dispatch_model)
    with (
        patched(PreTrainedModel, from_pretrained=classmethod(load), **moves),
        patched(accelerate, dispatch_model=dispatch),
        patched(accelerate.big_modeling, dispatch_model=dispatch),
    ):
        yield


def _wrapped(original: Callable[..., Any], replacement: Replacement) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))

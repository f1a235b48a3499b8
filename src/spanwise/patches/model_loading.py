"""Takes over, or watches, the calls with which a program loads a model and puts it on GPUs."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import accelerate
from transformers import PreTrainedModel

from spanwise.patches.interpreter import calling_after_import
from spanwise.patches.observers import calling_before
from spanwise.utils.scoped import patched

Replacement = Callable[..., Any]  # takes the original function, and then that function's arguments

_OFFLOADS = ("cpu_offload", "cpu_offload_with_hook", "disk_offload")
_PEFT_FILES = "peft.utils.save_and_load"


@contextmanager
def intercepting(
    from_pretrained: Replacement, move: Replacement, dispatch_model: Replacement, offload: Replacement
) -> Iterator[None]:
    """`move` replaces both `model.to` and `model.cuda`, and `offload` each of accelerate's ways to offload a model."""
    load = _wrapped(vars(PreTrainedModel)["from_pretrained"].__func__, from_pretrained)
    moves = {name: _wrapped(getattr(PreTrainedModel, name), move) for name in ("to", "cuda")}
    replacements = {"dispatch_model": dispatch_model} | dict.fromkeys(_OFFLOADS, offload)
    placements = {name: _wrapped(getattr(accelerate.big_modeling, name), new) for name, new in replacements.items()}
    with (
        patched(PreTrainedModel, from_pretrained=classmethod(load), **moves),
        patched(accelerate, **placements),
        patched(accelerate.big_modeling, **placements),
    ):
        yield


def _wrapped(original: Callable[..., Any], replacement: Replacement) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def watching_construction(model_class: Any, action: Callable[..., object]) -> AbstractContextManager[None]:
    """Call `action` with each new model of this class, and its constructor's arguments, before the constructor runs."""
    return calling_before(model_class, "__init__", action)


@contextmanager
def watching_files(action: Callable[..., object]) -> Iterator[None]:
    """Call `action` with the path of weights that accelerate, PEFT or `load_adapter` is about to read."""

    def watch_peft() -> None:
        stack.enter_context(calling_before(sys.modules[_PEFT_FILES], "safe_load_file", action))

    def before_adapter(model: Any, peft_model_id: Any = None, *_: Any, **__: Any) -> None:
        action(peft_model_id)

    with (
        ExitStack() as stack,
        calling_after_import(_PEFT_FILES, watch_peft),
        calling_before(accelerate.utils.modeling, "load_state_dict", action),
        calling_before(PreTrainedModel, "load_adapter", before_adapter),
    ):
        yield

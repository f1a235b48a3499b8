"""Changes to the choice of a model's attention kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from spanwise.kernels.paged.entries import DeferredMask, PagedEntries, mask_maker
from spanwise.utils.scoped import patched

_ARGUMENTS = ("module", "query", "key", "value", "attention_mask")


@contextmanager
def reading_pages() -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    find, find_maker = AttentionInterface.get_interface, AttentionMaskInterface.__getitem__

    def maker_for(interface: Any, name: str) -> Callable[..., Any]:
        return partial(deferring, name) if (deferring := mask_maker.get()) else find_maker(interface, name)

    with (
        patched(AttentionInterface, get_interface=lambda *args, **kwargs: partial(_attend, find(*args, **kwargs))),
        patched(AttentionMaskInterface, __getitem__=maker_for),
    ):
        yield


def _attend(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    if isinstance(mask := given.pop("attention_mask", None), DeferredMask) and len(args) <= len(_ARGUMENTS):
        return mask.attend(own, *map(given.pop, _ARGUMENTS[:-1]), **given)
    keys = given.get("key")
    return keys.attend(own, *args, **kwargs) if isinstance(keys, PagedEntries) else own(*args, **kwargs)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, which takes longer than a token, and each token makes a new shape."""
    was_enabled, is_asked_for = torch.backends.cuda.cudnn_sdp_enabled(), not torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and is_asked_for)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)

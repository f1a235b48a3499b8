"""Runs a layer's attention on the pages themselves, once the kernel has proved itself for that layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.kernels.paged import op
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.entries import KNOWN_TENSORS, PagedEntries
from spanwise.kernels.paged.examples import examples_like
from spanwise.worker.graphs.recorder import unrecorded

NAME = "paged attention"
_ROUNDED_SCORES = 0.1  # the error of a model's own attention, which may round its scores to 16 bits


class PagedAttention:
    """The kernel must match its plain version on each GPU, and that must be what the layer's own function computes."""

    def __init__(self, devices: set[torch.device], longest: int) -> None:
        """`longest` is the most keys that a row can have."""
        self.devices, self._longest = devices, longest
        self.verifier = verify.Verifier()
        self._proved: set[tuple[Any, ...]] = set()  # the ways in which the kernel has been compiled
        self._is_standard: dict[nn.Module, bool] = {}

    @property
    def in_use(self) -> set[tuple[str, str]]:
        return {
            (NAME, str(device))
            for device, *_ in self._proved
            if device in self.devices and any(self._is_standard.values())
        }

    def attend(
        self,
        size: tuple[int, int],
        index: Callable[[], tuple[Tensor, Tensor]],
        own: Callable[..., Any],
        layer: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`size` is the step's rows and new tokens, and `index` gives its page tables and the rows' starts.

        The rest is a call of the model's attention function, which may be for only some of those tokens.
        """
        call = _as_paged(index, *args, **kwargs) if self._is_standard.get(layer, True) else None
        if not (call and call.query.shape[:2] == size and call.query.device in self.devices and self._has_proved(call)):
            return own(layer, *args, **kwargs)
        if layer in self._is_standard:
            return call.run(), None
        expected, actual = own(layer, *args, **kwargs), call.run()
        if actual.dtype == torch.float32:
            self._is_standard[layer] = verify.matches(actual, expected[0], actual.dtype)
        else:
            self._is_standard[layer] = verify.relative_error(actual, expected[0]) <= _ROUNDED_SCORES
        return expected

    def _has_proved(self, call: PagedCall) -> bool:
        device, optional = call.query.device, (getattr(each, "dtype", None) for each in (call.mask, call.sinks))
        shapes = call.query.shape[2], call.keys.shape[1:], call.value_size, call.tile_queries
        variant = device, call.query.dtype, call.keys.dtype, *shapes, *optional, bool(call.softcap)
        if variant not in self._proved:
            with unrecorded():
                if self.verifier.passes(NAME, device, partial(_check, call, self._longest)):
                    self._proved.add(variant)
                else:
                    self.devices.remove(device)
        return variant in self._proved


def _as_paged(
    index: Callable[[], tuple[Tensor, Tensor]],
    query: Tensor,
    key: PagedEntries,
    value: Tensor,
    attention_mask: Any = None,
    *further: Any,
    **options: Any,
) -> PagedCall | None:
    """None for a call that the kernel can't make. A mask of two axes has only the padding, which it knows."""
    unknown = any(isinstance(each, Tensor) and name not in KNOWN_TENSORS for name, each in options.items())
    if further or unknown or not isinstance(value, PagedEntries) or query.dim() != 4 or query.device != key.device:
        return None
    mask, query, sinks = attention_mask, query.transpose(1, 2), options.get("s_aux")
    is_alike = query.dtype == key.dtype == value.dtype
    if not (isinstance(mask, Tensor | None) and is_alike and op.suits(query, key.pages, value.pages)):
        return None
    if mask is not None and mask.dim() != 2 and mask.shape[2:] != (query.shape[1], key.shape[2]):
        return None
    return PagedCall(
        query.contiguous(),
        key.pages,
        value.pages,
        *index(),
        mask=None if mask is None or mask.dim() == 2 else mask.contiguous(),
        sinks=None if sinks is None else sinks.detach().contiguous(),
        width=key.shape[2],
        window=options.get("sliding_window") or 0,
        scale=float(options.get("scaling") or query.shape[3] ** -0.5),
        softcap=float(options.get("softcap") or 0),
    )


def _check(call: PagedCall, longest: int) -> str | None:
    """The plain version runs on the CPU, since the plan leaves no room for a long row's keys in float32."""
    for example in examples_like(call, longest):
        if not verify.matches(example.to(call.query.device).run().cpu(), op.plain(example), call.query.dtype):
            return f"gave wrong numbers for {example.width} keys"
    return None

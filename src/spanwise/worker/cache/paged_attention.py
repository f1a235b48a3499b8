"""Runs a layer's attention on the pages themselves, once a kernel has proved itself for that layer."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.kernels.paged import op
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.entries import KNOWN_TENSORS, PagedEntries
from spanwise.kernels.paged.examples import examples_like
from spanwise.kernels.paged.ranked import MOST_DECODED, TRITON, PagedKernel, kernels_for
from spanwise.worker.graphs.recorder import unrecorded

NAME = TRITON.name  # of the whole path too, whichever kernel it has
_ROUNDED_SCORES = 0.1  # the error of a model's own attention, which may round its scores to 16 bits
_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32)  # of masks and sinks


class PagedAttention:
    """A kernel must match the plain version on its device, and that must be what the layer's own function computes."""

    def __init__(self, devices: set[torch.device], longest: int) -> None:
        """`longest` is the most keys that a row can have."""
        self._longest, self.verifier = longest, verify.Verifier()
        self._ranked = {device: kernels_for(device) for device in devices}  # those that haven't failed there
        self._proved: set[tuple[Any, ...]] = set()  # each kernel and device, with a way in which it has been compiled
        self._is_standard: dict[nn.Module, bool] = {}

    @property
    def devices(self) -> set[torch.device]:
        return {device for device, kernels in self._ranked.items() if kernels}

    @property
    def prefills(self) -> bool:
        """Whether prefill too reads keys in their pages, on every device."""
        return all(self.reads_pages(device, MOST_DECODED + 1) for device in self._ranked)

    @property
    def in_use(self) -> set[tuple[str, str]]:
        return {
            (kernel.name, str(device))
            for kernel, device, *_ in self._proved
            if kernel in self._ranked[device] and any(self._is_standard.values())
        }

    def reads_pages(self, device: torch.device, count: int) -> bool:
        """Whether this device has a kernel for rows of `count` new tokens."""
        kernels = self._ranked.get(device)
        return bool(kernels and (count <= MOST_DECODED or kernels[0].prefills))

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
        if not (call and call.query.shape[:2] == size and (kernel := self._proved_kernel(call))):
            return own(layer, *args, **kwargs)
        if layer in self._is_standard:
            return kernel.run(call), None
        expected, actual = own(layer, *args, **kwargs), kernel.run(call)
        if actual.dtype == torch.float32:
            self._is_standard[layer] = verify.matches(actual, expected[0], actual.dtype)
        else:
            self._is_standard[layer] = verify.relative_error(actual, expected[0]) <= _ROUNDED_SCORES
        return expected

    def _proved_kernel(self, call: PagedCall) -> PagedKernel | None:
        """The device's best kernel, if that takes this call. One that fails a proof gives its place to the next."""
        device, optional = call.query.device, (getattr(each, "dtype", None) for each in (call.mask, call.sinks))
        shapes = call.query.shape[2], call.keys.shape[1:], call.value_size
        traits = call.query.dtype, call.keys.dtype, *shapes, *optional, bool(call.softcap)
        while self.reads_pages(device, call.query.shape[1]) and (kernel := self._ranked[device][0]).takes(call):
            if (variant := (kernel, device, kernel.tile_queries(call), *traits)) in self._proved:
                return kernel
            with unrecorded():
                if self.verifier.passes(kernel.name, device, partial(_check, kernel, call, self._longest)):
                    self._proved.add(variant)
                else:
                    self._ranked[device].remove(kernel)
        return None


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
    mask, (rows, count, heads, _), width = None if mask is None or mask.dim() == 2 else mask, query.shape, key.shape[2]
    if mask is not None and tuple(mask.shape) not in set(product((1, rows), (1, heads), [count], [width])):
        return None
    if sinks is not None and sinks.numel() != heads:
        return None
    if any(each is not None and (each.dtype not in _DTYPES or each.device != query.device) for each in (mask, sinks)):
        return None
    return PagedCall(
        query.contiguous(),
        key.pages,
        value.pages,
        *index(),
        mask=None if mask is None else mask.contiguous(),
        sinks=None if sinks is None else sinks.detach().contiguous(),
        width=width,
        window=options.get("sliding_window") or 0,
        scale=float(options.get("scaling") or query.shape[3] ** -0.5),
        softcap=float(options.get("softcap") or 0),
    )


def _check(kernel: PagedKernel, call: PagedCall, longest: int) -> str | None:
    """The plain version runs on the CPU, since the plan leaves no room for a long row's keys in float32."""
    for example in examples_like(call, min(longest, kernel.longest_proof)):
        if not verify.matches(kernel.run(example.to(call.query.device)).cpu(), op.plain(example), call.query.dtype):
            return f"gave wrong numbers for {example.width} keys"
    return None

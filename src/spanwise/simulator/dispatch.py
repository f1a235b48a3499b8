"""Puts the virtual kernels in the place of CUDA's, in PyTorch's dispatcher, which all threads share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from spanwise.simulator.composites import differentiable
from spanwise.simulator.kernels import Kernels
from spanwise.simulator.native import device_guard
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched

_KEYS_WITH_KERNELS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Composite ops that choose their parts by device. Taken whole, they compute what the CPU computes.
_TAKEN_WHOLE = {
    "scaled_dot_product_attention",
    "batch_norm",
    "instance_norm",
    "group_norm",
    "rms_norm",
    "grid_sampler",
    "lstm",
    "gru",
    "rnn_relu",
    "rnn_tanh",
}
# Ops that touch no data, though their schemas don't say that they are views.
_METADATA_ONLY = {
    "_unsafe_view",
    "as_strided_",
    "detach_",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "lift",
    "shallow_copy_data_",
    "squeeze_",
    "t_",
    "transpose_",
    "unsqueeze_",
}


@contextmanager
def virtual_kernels(rig: Rig) -> Iterator[None]:
    kernels = Kernels(rig)
    libraries: dict[str, Any] = {}

    def cover(op: str) -> None:
        namespace, _, name = op.partition("::")
        if namespace not in libraries:
            libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, "")
        libraries[namespace].impl(name, "CUDA", kernels.for_op(op), False)
        if _is_taken_whole(op):
            libraries[namespace].impl(name, "AutogradCUDA", differentiable(rig, op), False)

    register = torch.library.Library.impl

    def register_then_cover(library: Any, op: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        """Covers the ops of a library, such as bitsandbytes, that is imported during the simulation."""
        name = op if isinstance(op, str) else op.name()
        name = name if "::" in name else f"{library.ns}::{name}"
        with _overriding():
            register(library, op, fn, dispatch_key, **options)
            if (dispatch_key or library.dispatch_key) in _KEYS_WITH_KERNELS and _computes(name):
                cover(name)

    try:
        with _overriding():
            for op in _computing_ops():
                cover(op)
        with patched(torch.library.Library, impl=register_then_cover), device_guard(rig):
            yield
    finally:
        for library in libraries.values():
            library.reset()


@contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        yield


def _computing_ops() -> list[str]:
    """The ops that need a virtual kernel."""
    with_kernels = {
        op for key in _KEYS_WITH_KERNELS for op in torch._C._dispatch_get_registrations_for_dispatch_key(key)
    }
    ops = torch._C._dispatch_get_all_op_names()
    return [op for op in ops if _is_taken_whole(op) or (op in with_kernels and _computes(op))]


def _is_taken_whole(op: str) -> bool:
    return op.partition(".")[0].removeprefix("aten::") in _TAKEN_WHOLE


def _computes(op: str) -> bool:
    """Whether it is defined, and does more than make a view or change metadata."""
    try:
        return _touches_data(op)
    except RuntimeError:  # a kernel whose op isn't defined, or not yet
        return False


@cache
def _touches_data(op: str) -> bool:
    name, _, overload = op.partition(".")
    arguments = torch._C._get_schema(name, overload).arguments
    is_view = any(argument.alias_info and not argument.alias_info.is_write for argument in arguments)
    return not is_view and name.removeprefix("aten::") not in _METADATA_ONLY

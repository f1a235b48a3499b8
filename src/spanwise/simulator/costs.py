"""Counts what an op would cost the host on a real GPU: a launch, and perhaps a wait."""

from typing import Any

import torch

from spanwise.simulator.rig import Rig

_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "resize_",
    "set_",
}
# The host needs their result, or its size.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim"}
_WAITING |= {"unique_consecutive", "int8_vectorwise_quant"}


def count(rig: Rig, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if name not in _NO_KERNEL:
        rig.count(launches=1, syncs=_waits(rig, name, args, kwargs))


def _waits(rig: Rig, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name in ("copy_", "_to_copy"):
        other = getattr(args[1], "device", None) if name == "copy_" else kwargs.get("device")
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return other is not None and other.type != args[0].device.type and not non_blocking
    if name in ("index", "index_put", "index_put_"):  # a mask becomes indices first, unless one number is put
        fills = name != "index" and len(args[1]) == 1 and args[2].numel() == 1 and args[2].is_cpu
        return not fills and any(each is not None and (each.dtype == torch.bool or each.is_cpu) for each in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "_grouped_mm":  # without a kernel of its own, it loops over offsets that it has downloaded
        return args[0].dtype != torch.bfloat16 or rig.cards[rig.index(args[0].device)].capability[0] not in (9, 10)
    return name in _WAITING

"""Catches ops whose operands are on different devices, and moves the misplaced ones through host memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spanwise.hardware.operands import SELECTIONS, SPAN_DEVICES, is_device_mismatch, is_weight, written_by
from spanwise.hardware.transfers import move
from spanwise.patches import script_ops
from spanwise.runtime.embedding_guard import check_lookup, table_and_ids
from spanwise.runtime.host_embedding import look_up
from spanwise.runtime.nan_tracker import NanTracker
from spanwise.runtime.transfer_cache import TransferCache, map_tensors, storage_id, tensors_in
from spanwise.utils.nested import SEQUENCES, leaves
from spanwise.utils.torch_internals import describe_op


class DeviceGuard(TorchFunctionMode):
    """Sees every op of one outermost call of a model, in that call's thread.

    `device` is where the running code belongs: a block's device, or the main device. `repairs` counts the ops whose
    operands it has moved, and `writes` has the storages that a block has changed in place.
    """

    def __init__(self, model: torch.nn.Module, main_device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = main_device
        self.in_block = False
        self.transfers = TransferCache()
        self.nan_tracker = NanTracker()
        self.repairs = 0
        self.writes: set[int] = set()
        self._entries: list[AbstractContextManager[None]] = []

    def __enter__(self) -> "DeviceGuard":
        """This guard takes over from the one on a script's own ops, so that a clean block runs under neither."""
        self._entries.append(script_ops.suspended())
        self._entries[-1].__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._entries.pop().__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # only a model on one device is compiled, so there is nothing to move
            return func(*args, **kwargs or {})
        name = describe_op(func)[0]
        if name == "__get__":
            return func(*args)
        kwargs = kwargs or {}
        if name == "embedding":
            if self.device.type == "cuda" and table_and_ids(args, kwargs)[0].is_cpu:
                self.repairs += 1
                return look_up(self.model, func, args, kwargs, self.device)
            check_lookup(self.model, *args, **kwargs)
        written = written_by(func, args, kwargs)
        result = self._run(func, name, args, kwargs, written)
        if written is not None:
            for tensor in tensors_in(written):
                self.transfers.write_back(tensor)
                if self.in_block:
                    self.writes.add(storage_id(tensor))
        return result

    def _run(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, written: Any) -> Any:
        devices = {tensor.get_device() for tensor in leaves((*args, *kwargs.values()), within=SEQUENCES)}  # CPU: -1
        if len(devices) < 2 or name in SPAN_DEVICES:
            return func(*args, **kwargs)
        if len(devices) == 2 and -1 in devices:
            # Many ops take scalars, indices or lengths from the CPU, and some insist on it.
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if not is_device_mismatch(error):
                    raise
        return self._repair(func, name, args, kwargs, written)

    def _repair(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, written: Any) -> Any:
        """Run an op on one device: that of the tensor it writes to, selects from or that is a weight, else `device`."""
        self.repairs += 1
        operands = [*tensors_in(args), *tensors_in(list(kwargs.values()))]
        largest = max(operands, key=lambda tensor: tensor.nbytes)
        destination = next(tensors_in(written), None)
        if destination is not None:
            device = destination.device
        elif name in SELECTIONS:  # a cache that is being reordered, say
            device = operands[0].device
        elif is_weight(largest):  # a table that is tied across blocks, say
            device = largest.device
        else:
            device = self.device
        args, values = self.transfers.move_all((args, list(kwargs.values())), device)
        result = func(*args, **dict(zip(kwargs, values, strict=True)))
        if destination is None and (self.in_block or name not in SELECTIONS):
            result = map_tensors(result, lambda tensor: move(tensor, self.device))
        return result

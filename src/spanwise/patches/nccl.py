"""Keeps NCCL off the links between GPUs, so that it copies through shared host memory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from spanwise.findings import refusal
from spanwise.patches.observers import calling_before
from spanwise.utils.scoped import patched, scoped_environ

# NCCL reads each of these once in a process. The first wins over NCCL_P2P_LEVEL, but doesn't cover the others.
HOST_ROUTE = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",  # multicast through an NVSwitch
    "NCCL_MNNVL_ENABLE": "0",  # NVLink between machines
    "NCCL_WIN_ENABLE": "0",  # kernels that read the windows of other GPUs
    "NCCL_PXN_DISABLE": "1",  # reaching a network card through another GPU
}
_FUNCTIONS = ("init_rank", "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")


@contextmanager
def without_peer_copies() -> Iterator[None]:
    """Set NCCL's variables now, for child processes too, and again as it starts, in case the program changed them."""
    import torch.cuda.nccl  # not above, since the launcher of `spanwise run` reads this module

    def set_variables(*_: Any, **__: Any) -> None:
        os.environ.update(HOST_ROUTE)

    if _has_nccl_group() and not _avoids_links():
        message = "NCCL has been started already, and copies straight from GPU to GPU, over links that aren't tested."
        fix = "call spanwise.protect() before init_process_group, or start the program with spanwise run"
        raise refusal("peer-copy", message, fix)
    starts = [(torch.cuda.nccl, name) for name in _FUNCTIONS]
    if torch.distributed.is_available():
        starts.append((torch.distributed.distributed_c10d, "_new_process_group_helper"))
    try:
        with scoped_environ(HOST_ROUTE), ExitStack() as stack:
            for owner, name in starts:
                stack.enter_context(calling_before(owner, name, set_variables))
            # Libraries with collectives of their own ask this first.
            stack.enter_context(patched(torch.cuda, can_device_access_peer=lambda device, peer_device: False))
            yield
    finally:
        if _has_nccl_group():  # which may read them only at its first collective
            set_variables()


def _has_nccl_group() -> bool:
    from torch import distributed

    groups = distributed.distributed_c10d._world.pg_backend_config if distributed.is_available() else {}
    return any("cuda:nccl" in backends and group.size() > 1 for group, backends in groups.items())


def _avoids_links() -> bool:
    return os.environ.get("NCCL_P2P_DISABLE") == "1" or os.environ.get("NCCL_P2P_LEVEL") in ("LOC", "0")

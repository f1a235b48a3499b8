"""The fast collectives of tensor parallelism: NCCL through shared host memory, inside CUDA graphs."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from spanwise.distributed.collective import HostCollective
from spanwise.patches.nccl import HOST_ROUTE
from spanwise.utils.gloo import TIMEOUT
from spanwise.worker.graphs.recorder import in_graph

# NCCL's config files only fill in what the environment lacks, so these win.
_SETTINGS = {
    # Only shared memory, and loopback for meeting. No network card may reach a GPU, nor a plugin change a setting.
    "NCCL_SHM_DISABLE": "0",
    "NCCL_NET": "Socket",
    "NCCL_NET_DISABLE_INTRA": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_ENV_PLUGIN": "none",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_RAS_ENABLE": "0",  # a service that listens on a fixed port
    "ENABLE_INTRA_NODE_COMM": "0",  # PyTorch's own kernels, which read other GPUs' memory
    # The proof must meet all that a step will: nothing is connected or registered later, nor copied by a thread.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_GRAPH_REGISTER": "0",
    "NCCL_SHM_USE_CUDA_MEMCPY": "0",
    "NCCL_P2P_USE_CUDA_MEMCPY": "0",
    "NCCL_GRAPH_MIXING_SUPPORT": "1",  # eager prefills come between replays
    "NCCL_COMM_BLOCKING": "1",
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # The engine handles NaN and CUDA's errors. PyTorch would abort the process for them.
    "TORCH_NCCL_NAN_CHECK": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


def why_unavailable() -> str:
    """Empty if this PyTorch has what `NcclCollective` needs."""
    if not dist.is_nccl_available():
        return "isn't in this build of PyTorch"
    return "" if hasattr(dist.AllreduceOptions, "asyncOp") else "needs PyTorch 2.8 or later"


class NcclCollective:
    """A `sharding.rule.Ranks`, with the methods of `HostCollective`. Each only starts work on the current stream."""

    name = "NCCL"

    def __init__(self, plain: HostCollective, store: dist.Store, direct: bool) -> None:
        """`direct` lets NCCL copy from GPU to GPU. It reads its settings once in a process, at the first collective."""
        self.rank, self.size, self._plain = plain.rank, plain.size, plain
        os.environ.update(_SETTINGS)
        os.environ.update({name: off for name, off in HOST_ROUTE.items() if not direct or name != "NCCL_P2P_DISABLE"})
        os.environ.pop("NCCL_COMM_ID", None)  # an address to listen on
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = TIMEOUT
        self._group = nccl(dist.PrefixStore("nccl collective", store), self.rank, self.size, options)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Each element is summed on one rank and passed on, so all get the same bits."""
        if not tensor.is_cuda:
            return self._plain.all_reduce(tensor)
        return _in_place(self._group.allreduce, dist.AllreduceOptions(), tensor.contiguous())

    def broadcast(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return self._plain.broadcast(tensor)
        return _in_place(self._group.broadcast, dist.BroadcastOptions(), tensor.contiguous())

    def gather(self, tensor: Tensor, widths: list[int]) -> Tensor | None:
        """NCCL gathers parts of one size, so each is padded to the widest."""
        if not tensor.is_cuda:
            return self._plain.gather(tensor, widths)
        missing = max(widths) - widths[self.rank]
        own = (functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()
        parts = [] if self.rank else [torch.empty_like(own) for _ in widths]
        # Made first: a rank that runs out of memory must not have taken part.
        whole = None if self.rank else own.new_empty(*own.shape[:-1], sum(widths))
        _start(partial(self._group.gather, [parts] if parts else [], [own]), dist.GatherOptions(), own, *parts)
        if whole is not None:
            torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1, out=whole)
        return whole

    def abort(self) -> None:
        """Free the communicator. It waits until every graph that holds one of its collectives has been destroyed."""
        self._group.abort()


def _in_place(collective: Callable[..., Any], options: Any, tensor: Tensor) -> Tensor:
    _start(partial(collective, [tensor]), options, tensor)
    return tensor


def _start(collective: Callable[..., Any], options: Any, *tensors: Tensor) -> None:
    options.asyncOp = False  # on the current stream, not on one of the group's own. The host doesn't wait either way
    if tensors[0].numel():
        in_graph(partial(collective, options), tensors)

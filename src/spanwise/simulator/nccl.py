"""`torch.distributed.ProcessGroupNCCL` on virtual GPUs, among the processes of a simulation. gloo carries its bytes."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise.simulator import links, memory
from spanwise.simulator.limits import not_simulated
from spanwise.simulator.memory import CPU
from spanwise.simulator.rig import Rig
from spanwise.utils.gloo import Mesh
from spanwise.utils.scoped import patched

_HOPPER = 9, 0


def virtual_nccl(rig: Rig) -> AbstractContextManager[None]:
    """Only for a group that is made directly. `init_process_group` still reaches the real class, and is refused."""
    if not (dist.is_available() and dist.is_nccl_available()):
        return nullcontext()
    # NCCL reads its variables once in a process, when the first communicator starts.
    members = {"rig": rig, "Options": dist.ProcessGroupNCCL.Options, "environment": staticmethod(cache(_environment))}
    return patched(dist, ProcessGroupNCCL=type("ProcessGroupNCCL", (_Group,), members))


def _environment() -> dict[str, str]:
    return dict(os.environ)


class _Group:
    rig: ClassVar[Rig]
    environment: ClassVar[Callable[[], dict[str, str]]]

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None) -> None:
        """As in PyTorch, the communicator starts only at the first collective."""
        self._store, self._rank, self._size = store, rank, size
        self._communicator: _Communicator | None = None
        self._is_aborted = False
        self._captures = 0

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        if options.reduceOp != dist.ReduceOp.SUM:
            raise not_simulated("a reduction of NCCL's other than a sum")
        self._launch(_Communicator.all_reduce, options, tensors)

    def broadcast(self, tensors: list[Tensor], options: Any) -> None:
        self._launch(_Communicator.broadcast, options, tensors)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> None:
        parts = outputs[0] if outputs else []
        if len(parts) != (0 if self._rank else self._size) or any(part.shape != inputs[0].shape for part in parts):
            raise ValueError("ProcessGroupNCCL::gather: the root needs an output like the input for each rank")
        self._launch(_Communicator.gather, options, [*inputs, *parts])

    def abort(self) -> None:
        self._communicator, self._is_aborted = None, True

    def _launch(self, kernel: Callable[..., None], options: Any, tensors: Sequence[Tensor]) -> None:
        rig, capture = self.rig, self.rig.thread.capture
        rig.check_context()
        if options.asyncOp or getattr(options, "rootRank", 0):
            raise not_simulated("a collective of NCCL's with asyncOp, or whose root isn't rank 0")
        with torch._C.DisableTorchFunction():
            if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
                raise ValueError("Tensors must be CUDA and contiguous")
            index, aliases = tensors[0].get_device(), [memory.on_host(tensor) for tensor in tensors]
            communicator = self._started(index)
            call = f"{kernel.__name__} of {aliases[0].numel()} {aliases[0].dtype}"
            if capture:
                self._captures += 1
                call += f" as captured collective {self._captures}"
                capture.has_collectives = True
                for tensor in tensors:
                    capture.uses(tensor)
            rig.count_launch()
            rig.submit(index, partial(communicator.run, kernel, call, aliases))
            if not capture:  # a real GPU would get to it without being asked, and the other ranks are waiting
                rig.queues[index].drain()

    def _started(self, index: int) -> "_Communicator":
        if self._is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
        if self._communicator is None:
            if capture := self.rig.thread.capture:  # it allocates, and waits
                capture.invalidate()
            mesh = Mesh(self._store, self._rank, self._size)
            self._communicator = _Communicator(self.rig, mesh, self._rank, index, type(self).environment())
        return self._communicator


class _Communicator:
    """Its kernels take the host's aliases of their tensors."""

    def __init__(self, rig: Rig, mesh: Mesh, rank: int, index: int, environment: dict[str, str]) -> None:
        self._rig, self._mesh, self._rank, self._index = rig, mesh, rank, index
        self._gpus = list(map(int, mesh.all_gather_text(str(index))))
        for other, gpu in enumerate(self._gpus):
            if (first := self._gpus.index(gpu)) != other:
                cause = f"Duplicate GPU detected : rank {first} and rank {other} both on CUDA device {gpu}"
                raise _nccl_error("invalid usage", cause)
        has_p2p = environment.get("NCCL_P2P_DISABLE") != "1" and environment.get("NCCL_P2P_LEVEL") not in ("LOC", "0")
        has_switch = len(self._gpus) > 2 and all(rig.cards[gpu].capability >= _HOPPER for gpu in self._gpus)
        self._is_direct = has_p2p or (has_switch and environment.get("NCCL_NVLS_ENABLE") != "0")
        if "small-shm" in rig.faults and not self._is_direct:
            cause = "Error while creating shared memory segment /dev/shm/nccl-, error: No space left on device (28)"
            raise _nccl_error("unhandled system error", cause)

    def run(self, kernel: Callable[..., None], call: str, tensors: list[Tensor]) -> None:
        """Ranks that make different calls get what NCCL leaves undefined. Here that is an error which names them."""
        rig = self._rig
        if "nccl-hang" in rig.faults:
            self._hang()
        try:
            calls = self._mesh.all_gather_text(call)
        except RuntimeError:  # a kernel can't tell that its peer has died
            self._hang()
        if len(set(calls)) > 1:
            rig.lose_context(f"unspecified launch failure (the ranks called NCCL differently: {'; '.join(calls)})")
        kernel(self, *tensors)
        if "nccl-wrong" in rig.faults and self._rank == len(self._gpus) - 1 and tensors[0].nbytes >= links.LARGE_COPY:
            tensors[0].view(-1)[-1] += 1
        rig.count_collective(self._index, f"nccl_{kernel.__name__}", tensors[0].nbytes, len(self._gpus))

    def all_reduce(self, tensor: Tensor) -> None:
        """As in a ring: each chunk's sum starts at another rank, and is rounded at every hop."""
        peers, size = self._mesh.peers, len(self._gpus)
        terms = {peer: torch.empty_like(tensor) for peer in peers}
        self._transfer(dict.fromkeys(peers, tensor), terms)
        chunks = [terms.get(rank, tensor).view(-1).tensor_split(size) for rank in range(size)]
        for at, own in enumerate(chunks[self._rank]):
            first, *rest = (chunks[(at + hop) % size][at] for hop in range(1, size + 1))
            own.copy_(sum(rest, first))

    def broadcast(self, tensor: Tensor) -> None:
        if self._rank:
            self._transfer({}, {0: tensor})
        else:
            self._transfer(dict.fromkeys(self._mesh.peers, tensor), {})

    def gather(self, own: Tensor, *parts: Tensor) -> None:
        if self._rank:
            self._transfer({0: own}, {})
        else:
            self._transfer({}, {peer: parts[peer] for peer in self._mesh.peers})
            parts[0].copy_(own)

    def _transfer(self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor]) -> None:
        """Through shared host memory, or else over the links, with their faults."""
        rig, own = self._rig, torch.device("cuda", self._index)
        sent = {peer: torch.empty_like(target) for peer, target in incoming.items()}
        try:
            self._mesh.exchange(outgoing, sent)
        except RuntimeError:
            self._hang()
        for tensor in () if self._is_direct else outgoing.values():
            rig.count_copy(own, CPU, tensor.nbytes)
        for peer, target in incoming.items():
            if self._is_direct and "peer-stale" in rig.faults:  # what NCCL's own buffer held
                links.fill_with_leftovers(rig, leftovers := torch.empty_like(target))
                target.copy_(leftovers)
            origin = torch.device("cuda", self._gpus[peer]) if self._is_direct else CPU
            links.deliver(rig, (origin, own), sent[peer], target)

    def _hang(self) -> NoReturn:
        while not self._rig.ended.is_set():
            time.sleep(0.1)
        self._rig.lose_context("driver shutting down")


def _nccl_error(kind: str, cause: str) -> RuntimeError:
    return dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp, {kind}\nLast error:\n{cause}")

"""How rank 0 tells the followers of tensor parallelism what to do: a `Call` to each, and a `Reply` from each.

That is on every token's critical path, where the transport's threads and encryption would take too long. These ranks
share a machine, so the thread that runs the model writes pickles to a Unix socket, whose ends have proved the secret.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise.distributed.collective import HostCollective
from spanwise.distributed.collective_choice import choose_collective
from spanwise.distributed.lockstep import Journal, Lockstep
from spanwise.distributed.serialization import Placeholder, pack, unpack
from spanwise.findings import Finding
from spanwise.planning.plan import Plan
from spanwise.runtime.placement import main_device_of


class Call(NamedTuple):
    method: str  # of the `ShardRunner`
    args: bytes
    adopted: dict[int, int]  # numbers for the caches that the call before has made, by their indices
    released: list[int]  # the numbers of the caches that rank 0 has dropped


class Reply(NamedTuple):
    result: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Peers:
    """One rank's ties to the others."""

    lockstep: Lockstep
    connections: list[Connection]  # rank 0's to each follower in order, or a follower's to rank 0
    collective: str  # its name
    notes: list[Finding]  # on the choice of that, and the same on all ranks


def connect_peers(
    store: dist.Store, key: bytes, rank: int, size: int, plan: Plan, limit: float | None = None, direct: bool = False
) -> Peers:
    """Returns once all ranks have called it, each with its own plan. Call it before the weights take the memory.

    NCCL has `limit` seconds to prove itself. With `direct` on rank 0, every link between the GPUs has passed its test.
    """
    if (device := main_device_of(plan.device_map)).type == "cuda":
        torch.cuda.set_device(device)  # or CUDA would make a context on GPU 0 too
    plain = HostCollective(store, rank, size)
    if rank == 0:
        with (
            TemporaryDirectory(prefix="spanwise-") as folder,
            Listener(f"{folder}/calls", backlog=size, authkey=key) as listener,
        ):
            journal = Journal(Path(folder, "journal"), rank, size)
            store.set("folder", folder)
            accepted = [listener.accept() for _ in range(1, size)]
            connections = sorted(accepted, key=lambda connection: connection.recv())
    else:
        folder = store.get("folder").decode()
        connections = [Client(f"{folder}/calls", authkey=key)]
        journal = Journal(Path(folder, "journal"), rank, size)
        connections[0].send(rank)
    ranks, notes = choose_collective(plain, store, device, direct, limit)
    return Peers(Lockstep(ranks, plain, journal, device), connections, ranks.name, notes)


def dump_arguments(args: Any, placeholder_for: Callable[[Any], Placeholder | None]) -> bytes:
    """For those with tensors or caches. Plain data needs only `pickle.dumps`, which is several times as fast."""
    _Pickler(data := io.BytesIO(), placeholder_for).dump(args)
    return data.getvalue()


def load_arguments(data: bytes, device: torch.device, find_remote: Callable[[int, bytes], Any]) -> Any:
    """What was on rank 0's GPU goes to `device`, and this rank's own caches take the place of rank 0's."""
    return _Unpickler(data, device, find_remote).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, placeholder_for: Callable[[Any], Placeholder | None]) -> None:
        super().__init__(file)
        self._placeholder_for = placeholder_for

    def persistent_id(self, value: Any) -> Any:
        return (None, pack(value), value.is_cpu) if isinstance(value, Tensor) else self._placeholder_for(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device, find_remote: Callable[[int, bytes], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._device, self._find_remote = device, find_remote

    def persistent_load(self, placeholder: Any) -> Any:
        match placeholder:
            case None, data, is_on_host:
                return unpack(data) if is_on_host else unpack(data).to(self._device)
        return self._find_remote(*placeholder)

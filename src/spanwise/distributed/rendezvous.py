"""How the ranks' workers find each other, at first and again after each failure.

Each worker that rank 0 starts opens a new round in torch.distributed's store. The others sign in to the newest round,
and once all have, they make a gloo process group. gloo moves host memory, so no link between GPUs is used.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from spanwise.distributed.rank_info import RankInfo
from spanwise.engine.events import Waiting
from spanwise.engine.ranks import RANK_TIMEOUT, Rank
from spanwise.findings import Finding, SpanwiseError, refusal, summary

_POLL = 0.1
# Long, so that the transport notices a silent rank, and names it, before gloo does.
_TIMEOUT = timedelta(seconds=4 * RANK_TIMEOUT)


class TorchrunEnded(SpanwiseError):
    """The torchrun that this rank belongs to has ended, so waiting for the other ranks is pointless."""


def rendezvous(
    rank: Rank, info: RankInfo, restarted: bool, notify: Callable[[Waiting], None]
) -> tuple[dist.Store, list[RankInfo]]:
    """Wait, with no time limit, until every rank has signed in. `restarted` says that this one has done so before."""
    since, told = time.monotonic(), False

    def wait_for(*absent: int) -> None:
        nonlocal told
        if not told and time.monotonic() - since > RANK_TIMEOUT:
            told = True
            notify(Waiting(absent))
        time.sleep(_POLL)

    while True:
        with suppress(OSError, dist.DistError):  # the link is cut, or rank 0's worker isn't up yet
            store = _open_store(rank, restarted)
            while True:
                if met := _join_round(dist.PrefixStore("spanwise", store), rank, info, wait_for):
                    return met
        wait_for(0)
        time.sleep(1)


def connect(store: dist.Store, rank: Rank) -> None:
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface(store, rank)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        dist.init_process_group("gloo", store=store, rank=rank.number, world_size=rank.count, timeout=_TIMEOUT)
    except RuntimeError as error:
        fix = "let the machines reach each other on every port, and name their interface in GLOO_SOCKET_IFNAME"
        raise refusal("worker-died", f"the ranks met, but can't connect. {summary(error)}", fix) from error


def _open_store(rank: Rank, restarted: bool) -> dist.Store:
    if isinstance(rank.store, str):
        return dist.FileStore(rank.store, -1)
    keeps_it = rank.number == 0 and not rank.store_is_torchruns
    ended = TorchrunEnded(
        Finding("worker-died", "the torchrun of rank 0 has ended.", "start torchrun again on every machine")
    )
    if not keeps_it:
        try:
            socket.create_connection(rank.store, timeout=2).close()  # a TCPStore would retry for long, and loudly
        except ConnectionRefusedError:
            if rank.store_is_torchruns:
                raise ended from None
            raise
    store = dist.TCPStore(*rank.store, is_master=keeps_it, timeout=_TIMEOUT, wait_for_workers=False)
    if rank.store_is_torchruns and restarted and not store.add("spanwise/round", 0):
        raise ended  # and another has taken its port
    return store


def _join_round(
    store: dist.Store, rank: Rank, info: RankInfo, wait_for: Callable[..., None]
) -> tuple[dist.Store, list[RankInfo]] | None:
    """Sign in to the current round. Returns None if it is given up because one of its ranks has been replaced."""
    number = store.add("round", int(rank.number == 0))
    round_store = dist.PrefixStore(str(number), store)
    if round_store.add(f"seat {rank.number}", 1) > 1:
        round_store.set("over", "")
    else:
        round_store.set(
            f"address {rank.number}", _address_towards(rank.store[0]) if isinstance(rank.store, tuple) else ""
        )
        round_store.set(f"member {rank.number}", info.to_json())
    while store.add("round", 0) == number:
        over = round_store.check(["over"])
        if over and rank.number == 0:
            break
        absent = [other for other in range(rank.count) if not round_store.check([f"member {other}"])]
        if not absent and not over:
            return round_store, _read_ranks(round_store, rank)
        wait_for(*[0] if over or 0 in absent else absent)
    return None


def _read_ranks(round_store: dist.Store, rank: Rank) -> list[RankInfo]:
    """Read every rank's info. Rank 0 waits until all have, since the store ends with it if it finds a difference."""
    ranks = [RankInfo.from_json(round_store.get(f"member {other}")) for other in range(rank.count)]
    readers, deadline = round_store.add("readers", 1), time.monotonic() + RANK_TIMEOUT
    while rank.number == 0 and readers < rank.count and time.monotonic() < deadline:
        time.sleep(_POLL)
        readers = round_store.add("readers", 0)
    return ranks


def _interface(store: dist.Store, rank: Rank) -> str | None:
    """The network interface that leads to the other ranks. gloo would go by the host's name, often a loopback one."""
    known = [store.get(f"address {other}").decode() for other in range(rank.count)]
    outside = next((each for each in known if each and not ipaddress.ip_address(each).is_loopback), None)
    own = _address_towards(outside) if outside and rank.local_count < rank.count else "127.0.0.1"
    return next((name for name, held in psutil.net_if_addrs().items() if own in (each.address for each in held)), None)


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket finds it, and sends nothing."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]

"""How the ranks' workers find each other, at first and again after each loss.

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

from spanwise.engine.pipeline.member import Member
from spanwise.engine.ranks import SILENCE, Rank
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary

_POLL = 0.1
_TIMEOUT = timedelta(seconds=4 * SILENCE)  # so that the links notice a silent rank, and name it, before gloo does


class Abandoned(SpanwiseError):
    """The torchrun that this rank belongs to is over, and waiting won't bring it back."""


def meet(rank: Rank, member: Member, again: bool, notify: Callable[[Finding], None]) -> tuple[dist.Store, list[Member]]:
    """Waits for as long as it takes. `again` says that this rank has been to a meeting before."""
    since, told = time.monotonic(), False

    def wait_for(whom: str) -> None:
        nonlocal told
        if not told and time.monotonic() - since > SILENCE:
            told = True
            notify(Finding("stages", f"rank {rank.number} is waiting for {whom}.", severity="note"))
        time.sleep(_POLL)

    while True:
        with suppress(OSError, dist.DistError):  # the link is cut, or rank 0's worker isn't up yet
            store = _open_store(rank, again)
            while True:
                if met := _attend(dist.PrefixStore("spanwise", store), rank, member, wait_for):
                    return met
        wait_for("rank 0")
        time.sleep(1)


def connect(store: dist.Store, rank: Rank) -> None:
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface(store, rank)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        dist.init_process_group("gloo", store=store, rank=rank.number, world_size=rank.count, timeout=_TIMEOUT)
    except RuntimeError as error:
        fix = "let the machines reach each other on every port, and name their interface in GLOO_SOCKET_IFNAME"
        raise refusal("worker-died", f"the ranks met, but can't connect. {summary(error)}", fix) from error


def _open_store(rank: Rank, again: bool) -> dist.Store:
    if isinstance(rank.store, str):
        return dist.FileStore(rank.store, -1)
    keeps_it = rank.number == 0 and not rank.store_is_torchruns
    ended = Abandoned(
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
    if rank.store_is_torchruns and again and not store.add("spanwise/round", 0):
        raise ended  # and another has taken its port
    return store


def _attend(
    store: dist.Store, rank: Rank, member: Member, wait_for: Callable[[str], None]
) -> tuple[dist.Store, list[Member]] | None:
    """One round. None if it was given up, because one of its ranks has been replaced."""
    number = store.add("round", int(rank.number == 0))
    room = dist.PrefixStore(str(number), store)
    if room.add(f"seat {rank.number}", 1) > 1:
        room.set("over", "")
    else:
        room.set(f"address {rank.number}", _address_towards(rank.store[0]) if isinstance(rank.store, tuple) else "")
        room.set(f"member {rank.number}", member.to_json())
    while store.add("round", 0) == number:
        over = room.check(["over"])
        if over and rank.number == 0:
            break
        absent = [other for other in range(rank.count) if not room.check([f"member {other}"])]
        if not absent and not over:
            return room, _read_members(room, rank)
        wait_for("rank 0" if over or 0 in absent else listing(f"rank {other}" for other in absent))
    return None


def _read_members(room: dist.Store, rank: Rank) -> list[Member]:
    """Rank 0 stays until the others have read them too: if it finds a difference, it ends, and the store with it."""
    members = [Member.from_json(room.get(f"member {other}")) for other in range(rank.count)]
    readers, deadline = room.add("readers", 1), time.monotonic() + SILENCE
    while rank.number == 0 and readers < rank.count and time.monotonic() < deadline:
        time.sleep(_POLL)
        readers = room.add("readers", 0)
    return members


def _interface(store: dist.Store, rank: Rank) -> str | None:
    """The one that leads to the other ranks. gloo would go by the host's name, which is often a loopback address."""
    known = [store.get(f"address {other}").decode() for other in range(rank.count)]
    outside = next((each for each in known if each and not ipaddress.ip_address(each).is_loopback), None)
    own = _address_towards(outside) if outside and rank.local_count < rank.count else "127.0.0.1"
    return next((name for name, held in psutil.net_if_addrs().items() if own in (each.address for each in held)), None)


def _address_towards(host: str) -> str:
    """Connecting a datagram socket chooses a route, and sends nothing."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]

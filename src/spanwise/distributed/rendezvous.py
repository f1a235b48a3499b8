"""How the ranks' workers find each other, at first and again after each failure.

Each worker that rank 0 starts opens a new round in torch.distributed's store. The others sign in to the newest round,
and once all have, they make a gloo process group. gloo moves host memory, so no link between GPUs is used.

Anyone who reaches the store can write to it, so a rank signs what it says there with the shared secret. The round's key
comes from that secret and from a fresh random number of each rank's, so nothing from an earlier round is of any use.
"""

import hmac
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import psutil
import torch.distributed as dist

from spanwise.distributed.rank_info import RankInfo
from spanwise.distributed.secret import FILE, VARIABLE, sign
from spanwise.engine.config import RANK_TIMEOUT, Rank
from spanwise.engine.events import Waiting
from spanwise.findings import Finding, SpanwiseError, refusal, summary

_POLL = 0.1
_ENTRIES = ("signature", "nonce", "address", "member")  # of a rank in the store. The last says that it has signed in
# Long, so that the transport notices a silent rank, and names it, before gloo does.
_TIMEOUT = timedelta(seconds=4 * RANK_TIMEOUT)


class TorchrunEnded(SpanwiseError):
    """The torchrun that this rank belongs to has ended, so waiting for the other ranks is pointless."""


@dataclass(frozen=True)
class Meeting:
    """A round in which every rank has signed in, and has proved that it has the secret."""

    store: dist.Store
    ranks: list[RankInfo]
    addresses: list[str]  # each rank's, on its route to the store
    key: bytes = field(repr=False)  # for the messages of this round


def rendezvous(rank: Rank, info: RankInfo, restarted: bool, notify: Callable[[Waiting], None]) -> Meeting:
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


def connect(meeting: Meeting, rank: Rank) -> None:
    """Make the process group. Ranks on one machine listen only on loopback, whatever the environment says."""
    is_named = rank.spans_machines and "GLOO_SOCKET_IFNAME" in os.environ
    if not is_named and (interface := _interface(meeting, rank)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        dist.init_process_group("gloo", store=meeting.store, rank=rank.number, world_size=rank.count, timeout=_TIMEOUT)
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


def _join_round(store: dist.Store, rank: Rank, info: RankInfo, wait_for: Callable[..., None]) -> Meeting | None:
    """Sign in to the current round. Returns None if it is given up because one of its ranks has been replaced."""
    number = store.add("round", int(rank.number == 0))
    round_store, nonce = dist.PrefixStore(str(number), store), secrets.token_bytes(16)
    if round_store.add(f"seat {rank.number}", 1) > 1:
        round_store.set("over", "")
    else:
        address = _address_towards(rank.store[0]) if isinstance(rank.store, tuple) else ""
        said = nonce, address.encode(), info.to_json().encode()
        for name, value in zip(_ENTRIES, (_signature(rank, rank.number, *said), *said), strict=True):
            round_store.set(f"{name} {rank.number}", value)  # type: ignore[arg-type]
    while store.add("round", 0) == number:
        over = round_store.check(["over"])
        if over and rank.number == 0:
            break
        absent = [other for other in range(rank.count) if not round_store.check([f"member {other}"])]
        if not absent and not over:
            return _meet(round_store, rank, nonce)
        wait_for(*[0] if over or 0 in absent else absent)
    return None


def _meet(round_store: dist.Store, rank: Rank, nonce: bytes) -> Meeting:
    nonces, addresses, infos = [], [], []
    for number, (signature, *said) in enumerate(_read_entries(round_store, rank)):
        if not hmac.compare_digest(signature, _signature(rank, number, *said)):
            message = f"rank {number} hasn't proved that it has the secret of rank {rank.number}."
            fix = f"copy {FILE} from one machine to the others, or give all the same {VARIABLE} and release of Spanwise"
            raise refusal("usage", message, fix)
        nonces.append(nonce if number == rank.number else said[0])
        addresses.append(said[1].decode())
        infos.append(RankInfo.from_json(said[2]))
    return Meeting(round_store, infos, addresses, sign(rank.secret, b"key", *nonces))


def _signature(rank: Rank, number: int, *said: bytes) -> bytes:
    return sign(rank.secret, f"rank {number}".encode(), *said)


def _read_entries(round_store: dist.Store, rank: Rank) -> list[list[bytes]]:
    """What each rank has said. Rank 0 waits until all have read it, since the store ends with it if it refuses."""
    keys = [[f"{name} {other}" for name in _ENTRIES] for other in range(rank.count)]
    entries = [[round_store.get(key) if round_store.check([key]) else b"" for key in own] for own in keys]
    readers, deadline = round_store.add("readers", 1), time.monotonic() + RANK_TIMEOUT
    while rank.number == 0 and readers < rank.count and time.monotonic() < deadline:
        time.sleep(_POLL)
        readers = round_store.add("readers", 0)
    return entries


def _interface(meeting: Meeting, rank: Rank) -> str | None:
    """The network interface that leads to the other ranks. gloo would go by the host's name, often a loopback one."""
    outside = next((each for each in meeting.addresses if each and not ipaddress.ip_address(each).is_loopback), None)
    own = _address_towards(outside) if outside and rank.spans_machines else "127.0.0.1"
    return next((name for name, held in psutil.net_if_addrs().items() if own in (each.address for each in held)), None)


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket finds it, and sends nothing."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]

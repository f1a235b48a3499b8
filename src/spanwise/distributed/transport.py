"""Messages between ranks, over the process group. Sending never blocks, and heartbeats show which rank is lost."""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from spanwise.engine.ranks import RANK_TIMEOUT
from spanwise.findings import Finding, listing

_HEARTBEAT = 1.0  # seconds after which an idle connection carries an empty message


class Transport:
    def __init__(
        self, peers: Mapping[int, str], deliver: Callable[[Any], None], lose: Callable[[Finding], None]
    ) -> None:
        """`peers` has each rank's name by its number. `deliver` and `lose` are called from the transport's threads."""
        self._peers, self._deliver, self._lose = peers, deliver, lose
        self._outboxes: dict[int, queue.SimpleQueue[bytes]] = {peer: queue.SimpleQueue() for peer in peers}
        self._heard = dict.fromkeys(peers, time.monotonic())
        for peer in peers:
            for loop in (self._write, self._read):
                threading.Thread(target=self._until_broken, args=(loop, peer), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, peer: int, message: Any) -> None:
        self._outboxes[peer].put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _write(self, peer: int) -> None:
        try:
            data = self._outboxes[peer].get(timeout=_HEARTBEAT)
        except queue.Empty:
            data = b""
        dist.send(torch.tensor([len(data)]), peer)
        if data:
            dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), peer)

    def _read(self, peer: int) -> None:
        size = torch.zeros(1, dtype=torch.long)
        dist.recv(size, peer)
        self._heard[peer] = time.monotonic()
        if data := bytearray(int(size)):
            dist.recv(torch.frombuffer(data, dtype=torch.uint8), peer)
            self._deliver(pickle.loads(data))

    def _until_broken(self, loop: Callable[[int], None], peer: int) -> None:
        try:
            while True:
                loop(peer)
        except RuntimeError:
            self._lose(Finding("rank-lost", f"{self._peers[peer]} has gone.", "its own log says why"))

    def _watch(self) -> None:
        def silent_for(seconds: float) -> list[str]:
            return [name for peer, name in self._peers.items() if time.monotonic() - self._heard[peer] > seconds]

        while not silent_for(RANK_TIMEOUT):
            time.sleep(_HEARTBEAT / 4)
        message = f"nothing has come from {listing(silent_for(RANK_TIMEOUT / 2))} for {RANK_TIMEOUT:g} seconds."
        self._lose(Finding("rank-lost", message, "check that machine, and the network"))

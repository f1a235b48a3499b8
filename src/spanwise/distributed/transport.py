"""Messages between ranks, over the process group. Sending never blocks, and heartbeats show which rank is lost."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from spanwise.distributed.frames import MAX_FRAME, Forged, Frames
from spanwise.distributed.serialization import pack, unpack
from spanwise.engine.config import RANK_TIMEOUT
from spanwise.findings import Finding, listing

_HEARTBEAT = 1.0  # seconds after which an idle connection carries an empty message


def gone(name: str) -> Finding:
    return Finding("rank-lost", f"{name} has gone.", "its own log says why")


class Transport:
    def __init__(
        self, peers: Mapping[int, str], key: bytes, deliver: Callable[[Any], None], lose: Callable[[Finding], None]
    ) -> None:
        """`peers` has each rank's name by its number. `deliver` and `lose` are called from the transport's threads."""
        self._peers, self._deliver, self._lose = peers, deliver, lose
        self._outboxes: dict[int, queue.SimpleQueue[bytes]] = {peer: queue.SimpleQueue() for peer in peers}
        self._heard, own = dict.fromkeys(peers, time.monotonic()), dist.get_rank()
        for peer in peers:
            for loop, frames in ((self._write, Frames(key, own, peer)), (self._read, Frames(key, peer, own))):
                threading.Thread(target=self._until_broken, args=(loop, peer, frames), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, peer: int, message: Any) -> None:
        self._outboxes[peer].put(pack(message))

    def _write(self, peer: int, frames: Frames) -> None:
        try:
            data = self._outboxes[peer].get(timeout=_HEARTBEAT)
        except queue.Empty:
            data = b""
        for frame in frames.seal(data):
            dist.send(torch.tensor([len(frame)]), peer)
            dist.send(torch.frombuffer(bytearray(frame), dtype=torch.uint8), peer)

    def _read(self, peer: int, frames: Frames) -> None:
        def receive() -> bytearray:
            dist.recv(size := torch.zeros(1, dtype=torch.long), peer)
            if not 0 < int(size) <= MAX_FRAME:
                raise Forged
            dist.recv(torch.frombuffer(frame := bytearray(int(size)), dtype=torch.uint8), peer)
            self._heard[peer] = time.monotonic()
            return frame

        if data := frames.open(receive):
            self._deliver(unpack(data))

    def _until_broken(self, loop: Callable[[int, Frames], None], peer: int, frames: Frames) -> None:
        try:
            while True:
                loop(peer, frames)
        except RuntimeError:
            self._lose(gone(self._peers[peer]))
        except Forged:
            message = f"a message in the name of {self._peers[peer]} was damaged or forged."
            self._lose(Finding("rank-lost", message, "check the network between them"))

    def _watch(self) -> None:
        def silent_for(seconds: float) -> list[str]:
            return [name for peer, name in self._peers.items() if time.monotonic() - self._heard[peer] > seconds]

        while not silent_for(RANK_TIMEOUT):
            time.sleep(_HEARTBEAT / 4)
        message = f"nothing has come from {listing(silent_for(RANK_TIMEOUT / 2))} for {RANK_TIMEOUT:g} seconds."
        self._lose(Finding("rank-lost", message, "check that machine, and the network"))

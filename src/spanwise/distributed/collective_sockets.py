"""Carries the collectives of ranks on a CPU over Unix sockets, on the caller's own thread.

gloo receives on a thread of its own. On a busy core, waking that and then the caller takes longer than a small layer.
"""

import ctypes
import os
import select
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from torch import Tensor

_SPIN = 0.002  # seconds of polling before a rank sleeps. Its peer is mostly that close, and a core is slow to wake
_HEADER = 8  # bytes, with a message's size


class SocketMesh:
    """A socket for each other rank. It has the `exchange` of `utils.gloo.Mesh`."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets = sockets
        for each in sockets.values():
            each.setblocking(False)

    @classmethod
    def connect(cls, rank: int, all_gather_text: Callable[[str], list[str]]) -> "SocketMesh | None":
        """Every rank calls this. All get None if any can't listen: its temporary folder's path may be too long."""
        with ExitStack() as stack:
            try:
                path = f"{stack.enter_context(TemporaryDirectory(prefix='spanwise-'))}/socket"  # only this user's
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(path)
                listener.listen()
            except (AttributeError, OSError):
                path = ""
            if not all(paths := all_gather_text(path)):
                return None
            sockets = {peer: socket.socket(socket.AF_UNIX) for peer in range(rank)}
            for peer, each in sockets.items():
                each.connect(paths[peer])
                each.sendall(bytes([rank]))
            all_gather_text("")  # so that `accept` can't wait for a rank that has died
            for _ in paths[rank + 1 :]:
                accepted = listener.accept()[0]
                sockets[accepted.recv(1)[0]] = accepted
        return cls(sockets)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """All the transfers advance in turn, since two ranks that only sent would fill their sockets and stop."""
        sends = [_Transfer(self._sockets[peer], tensor, True) for peer, tensor in outgoing.items()]
        pending = sends + [_Transfer(self._sockets[peer], tensor, False) for peer, tensor in incoming.items()]
        sleep_from = time.monotonic() + _SPIN
        while pending := [each for each in pending if not each.advance()]:
            if time.monotonic() < sleep_from:
                os.sched_yield()
            else:
                _wait_for_any(pending)


class _Transfer:
    """A dense host tensor on its way out or in, after its size."""

    def __init__(self, connection: socket.socket, tensor: Tensor, is_send: bool) -> None:
        self.connection, self.is_send = connection, is_send
        self._size = tensor.nbytes.to_bytes(_HEADER, "little")
        self._header = bytearray(self._size)
        payload = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        self._rest = [memoryview(self._header), memoryview(payload).cast("B")] if tensor.nbytes else []

    def advance(self) -> bool:
        """Move what can be moved without waiting. Returns whether that was all."""
        while rest := self._rest:
            try:
                moved = self.connection.sendmsg(rest) if self.is_send else self.connection.recvmsg_into(rest)[0]
            except BlockingIOError:
                return False
            except OSError as error:
                raise RuntimeError("the connection to another rank has broken") from error
            if not moved or self._header != self._size:
                raise RuntimeError("another rank has ended, or is in another collective")
            while rest and moved >= len(rest[0]):
                moved -= len(rest.pop(0))
            if rest:
                rest[0] = rest[0][moved:]
        return True


def _wait_for_any(transfers: list[_Transfer]) -> None:
    events: dict[socket.socket, int] = {}
    for each in transfers:
        events[each.connection] = events.get(each.connection, 0) | (select.POLLOUT if each.is_send else select.POLLIN)
    poll = select.poll()
    for connection, mask in events.items():
        poll.register(connection, mask)
    poll.poll()

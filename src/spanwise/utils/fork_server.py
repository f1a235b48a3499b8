"""Starts child processes by forking one that has done their imports. `child/forking.py` is the other side.

A request has the name of a function and three descriptors: the child's input, its output, and a control socket. On
that socket the fork server sends `ACCEPTED`, and later the child's exit status. Shutting it down kills the child.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import IO

from spanwise.utils.subprocesses import Start, spawn

FLAG = "--fork-server"
ACCEPTED = b"accepted"
MESSAGE_SIZE = 1024
_VARIABLE = "SPANWISE_FORK_SERVER"


@contextmanager
def fork_server(modules: Sequence[str]) -> Iterator[Start]:
    """Begin to import these modules. Children that are started in the block have them, and end with it."""
    if sys.platform != "linux" or os.environ.get(_VARIABLE) == "off":  # macOS's system libraries don't survive a fork
        yield spawn
        return
    with closing(_ForkServer(modules)) as server:
        yield server.fork


class _Forked:
    """A child of the fork server, with the methods of a `subprocess.Popen`."""

    def __init__(self, stdin: int, stdout: int, control: socket.socket) -> None:
        self.stdin: IO[bytes] | None = os.fdopen(stdin, "wb")
        self.stdout: IO[bytes] | None = os.fdopen(stdout, "rb")
        self._control, self._lock = control, threading.Lock()
        self._is_accepted = False
        self._status: int | None = None

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def wait(self, timeout: float) -> int:
        """For a child that has been killed. If the imports are still going on, it will never be forked."""
        with self._lock:
            if self._status is None:
                self._is_accepted = self._is_accepted or self._receive(0) == ACCEPTED
                status = self._receive(timeout) if self._is_accepted else b""
                if status is None:
                    raise subprocess.TimeoutExpired(FLAG, timeout)
                self._status = int(status or -signal.SIGKILL)  # with the fork server, its children are killed
                self._control.close()
            return self._status

    def _receive(self, timeout: float) -> bytes | None:
        self._control.settimeout(timeout)
        try:
            return self._control.recv(MESSAGE_SIZE)
        except (TimeoutError, BlockingIOError):
            return None
        except ConnectionError:
            return b""


class _ForkServer:
    def __init__(self, modules: Sequence[str]) -> None:
        self._modules, self._lock = modules, threading.Lock()
        self._is_closed = False
        self._start()

    def fork(self, function: str) -> _Forked:
        """This doesn't wait for the imports. A fork server that has died is replaced."""
        (its_input, stdin), (stdout, its_output), (control, its_control) = os.pipe(), os.pipe(), _socket_pair()
        child, theirs = _Forked(stdin, stdout, control), [its_input, its_output, its_control.detach()]
        try:
            with self._lock:
                if not self._send(function, theirs) and not self._is_closed:
                    self._stop()
                    self._start()
                    self._send(function, theirs)  # if this fails too, the child is seen to have ended
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        return child

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _send(self, function: str, descriptors: list[int]) -> bool:
        try:
            return socket.send_fds(self._requests, [function.encode()], descriptors) > 0
        except OSError:
            return False

    def _start(self) -> None:
        self._requests, theirs = _socket_pair()
        with theirs:
            self._process = spawn(FLAG, *self._modules, stdin=theirs, stdout=2)

    def _stop(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)

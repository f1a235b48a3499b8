"""Child processes that run one Spanwise function and exchange messages with their parent.

A broken CUDA context can't be repaired and a hung copy can't be interrupted, so a process that must survive those uses
the GPUs only through a child. Messages are pickled over the child's standard input and output.
"""

import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

ENTRY_POINT = (sys.executable, str(Path(__file__).parents[1] / "child" / "__main__.py"))
_CLOSED = object()
_PR_SET_PDEATHSIG = 1


class Channel:
    """One end of the connection. A thread does the reading, so that `receive` can time out or be interrupted."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], Any] = lambda: None) -> None:
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sending = threading.Lock()
        threading.Thread(target=self._read, args=(incoming, on_close), daemon=True).start()

    def send(self, message: Any) -> None:
        """Send a message. If the other end has gone, this does nothing, and the next `receive` raises EOFError."""
        self._write(pickle.dumps(message))

    def _write(self, data: bytes) -> None:
        with self._sending, suppress(OSError, ValueError):
            self._outgoing.write(data)
            self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises TimeoutError, or EOFError once the other end has gone."""
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if message is _CLOSED:
            self._inbox.put(_CLOSED)
            raise EOFError
        return message

    def _read(self, incoming: IO[bytes], on_close: Callable[[], Any]) -> None:
        try:
            with incoming, suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    self._inbox.put(pickle.load(incoming))
        finally:
            self._inbox.put(_CLOSED)
            on_close()


class Process(Protocol):
    """What `ChildProcess` needs of a `subprocess.Popen`."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def kill(self) -> None: ...

    def wait(self, timeout: float) -> int: ...


Start = Callable[[str], Process]  # from the name of a function, a process that will run it


def spawn(*arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Run the entry point in a new interpreter, in a session of its own, since Ctrl-C is for the parent to handle."""
    started: Future[subprocess.Popen[bytes]] = Future()
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | streams

    def keep() -> None:
        """Linux kills the child when the thread that started it ends."""
        try:
            process = subprocess.Popen([*ENTRY_POINT, *arguments], **streams, start_new_session=True)
        except OSError as error:
            started.set_exception(error)
        else:
            started.set_result(process)
            process.wait()

    threading.Thread(target=keep, daemon=True).start()
    return started.result()


class ChildProcess(Channel):
    """Runs `function(channel, *args)`, named as "module:function", in a new process that dies with this one."""

    def __init__(self, function: str, *args: Any, start: Start = spawn) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._process = start(function)
        assert self._process.stdin and self._process.stdout
        super().__init__(self._process.stdout, self._process.stdin)
        threading.Thread(target=self._write_until_stopped, daemon=True).start()
        self.send(args)

    def send(self, message: Any) -> None:
        """Queue a message. This never blocks, even if the child has hung and doesn't read."""
        self._outbox.put(pickle.dumps(message))

    def _write_until_stopped(self) -> None:
        for data in iter(self._outbox.get, None):
            self._write(data)
        with suppress(OSError):
            self._outgoing.close()

    def stop(self) -> int | None:
        """End the process. Returns its exit status, or None if it is stuck inside the driver."""
        self._process.kill()
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return None
        finally:  # not sooner: a fork server kills a moment later, and a child whose input closes exits with 0
            self._outbox.put(None)


def die_with_parent() -> None:
    """Even a process that is stopped, or stuck with the GIL, and so wouldn't notice that its input has closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def parent_channel() -> Channel:
    """In a child: take over standard input and output, and exit the moment that the parent closes them."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a library prints must not end up in the channel
    return Channel(incoming, outgoing, on_close=lambda: os._exit(0))

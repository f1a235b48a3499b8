"""Spares the tests' worker processes the four seconds of importing torch and transformers.

Where Spanwise would start its entry point in a new interpreter, the entry point runs in a fork of `server.py`, with
the same arguments, streams, environment and working directory. A test that is marked `cold` gets a new interpreter, and
so does any process whose imports would turn out differently.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from spanwise.utils import subprocesses

VARIABLE = "SPANWISE_TESTS_PRELOADED"  # where the server listens, and the variables that it has imported with
_READ_BY_IMPORTS = re.compile(
    "(ATEN|CUDA|HF|LD|MKL|OMP|PYTORCH|TORCH|TRANSFORMERS|USE|XDG)_(?!NCCL)|PYTHON|HOME|TMPDIR"
)


@contextmanager
def server():
    """Yields the value for `VARIABLE`. The server imports nothing until a process is asked for."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, Path(__file__).with_name("server.py"), subprocesses.ENTRY_POINT[1]]
        with subprocess.Popen(command, stdin=listener, stdout=subprocess.DEVNULL, start_new_session=True) as process:
            listener.close()
            try:
                yield json.dumps([address, _import_variables()])
            finally:
                process.kill()


def install():
    """From now on, Spanwise's children of this process are forked whenever `VARIABLE` is set."""
    subprocesses.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start})


def spanwise():
    """The interpreter's arguments for the `spanwise` command, whose children will be forked if this process's are."""
    return [str(Path(__file__).with_name("command.py"))] if VARIABLE in os.environ else ["-m", "spanwise"]


def _import_variables():
    return {name: value for name, value in os.environ.items() if _READ_BY_IMPORTS.match(name)}


def _start(command, *, start_new_session, **streams):
    address, variables = json.loads(os.environ.get(VARIABLE, "[null, null]"))
    if variables == _import_variables():
        return _Forked(address, command[1:], **streams)
    return subprocess.Popen(command, start_new_session=start_new_session, **streams)


class _Forked:
    """As much of a `subprocess.Popen` as Spanwise uses. The process is killed when this one closes its socket."""

    def __init__(self, address, arguments, stdin, stdout, stderr=None):
        self.stdin = self.stdout = None
        self._ended, self._control = threading.Event(), socket.socket(socket.AF_UNIX)
        self._control.connect(address)
        with ExitStack() as theirs:
            if stdin == subprocess.PIPE:
                stdin, ours = os.pipe()
                self.stdin = os.fdopen(ours, "wb")
                theirs.callback(os.close, stdin)
            if stdout == subprocess.PIPE:
                ours, stdout = os.pipe()
                self.stdout = os.fdopen(ours, "rb")
                theirs.callback(os.close, stdout)
            if stderr == subprocess.DEVNULL:
                stderr = theirs.enter_context(Path(os.devnull).open("wb"))
            streams = [each if isinstance(each, int) else each.fileno() for each in (stdin, stdout, stderr or 2)]
            socket.send_fds(self._control, [b"\0"], streams)
        self._control.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        threading.Thread(target=self._await_status, daemon=True).start()

    def kill(self):
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def wait(self, timeout=None):
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("a preloaded process", timeout)
        return self._status

    def _await_status(self):
        self._status = 1  # if the server itself fails
        with self._control, suppress(OSError, ValueError):
            self._status = int(self._control.recv(16))
        self._ended.set()

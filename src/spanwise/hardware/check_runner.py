"""Runs hardware checks in a child process with a time limit, and replaces the child after one that hangs or fails."""

import getpass
import pkgutil
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from spanwise.findings import SpanwiseError, summary
from spanwise.utils.subprocesses import Channel, ChildProcess, spawn

TIMEOUT = 120.0  # seconds for imports and for making CUDA contexts, which can be slow on a sound machine
Heartbeat = Callable[[float], None]  # a check calls it with the seconds that its next step may take
_spawn_quietly = partial(spawn, stderr=subprocess.DEVNULL)


@dataclass(frozen=True)
class CheckFailure:
    """Why a check gave no result: it raised, crashed or hung."""

    reason: str
    hung: bool = False


@dataclass(frozen=True)
class _Deadline:
    seconds: float


class CheckRunner:
    def __init__(self) -> None:
        self._child: ChildProcess | None = None

    def run(self, check: str, *args: Any) -> Any:
        """Call `check(heartbeat, *args)`, named as "module:function". Returns its result, or a `CheckFailure`."""
        self._child = child = self._child or ChildProcess(f"{__name__}:serve", start=_spawn_quietly)
        child.send((check, args))
        answer: Any = _Deadline(TIMEOUT)
        while isinstance(answer, _Deadline):
            try:
                answer = child.receive(answer.seconds)
            except TimeoutError:
                answer = CheckFailure(f"no answer in {answer.seconds:.0f} seconds", hung=True)
            except EOFError:
                answer = CheckFailure(f"the process crashed, with status {child.stop()}")
        if isinstance(answer, SpanwiseError):
            raise answer
        if isinstance(answer, CheckFailure):
            self.close()
        return answer

    def close(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None


def serve(channel: Channel) -> None:
    while True:
        check, args = channel.receive()
        try:
            channel.send(pkgutil.resolve_name(check)(lambda seconds: channel.send(_Deadline(seconds)), *args))
        except Exception as error:
            channel.send(CheckFailure(anonymized(error)))


def anonymized(error: BaseException) -> str:
    """An error's text without folders, the user's name or the host's, since reports get pasted in public."""
    text = re.sub(r"(?:[A-Za-z]:\\|(?<![\w:/])/)(?:[^\s\\/'\"]+[\\/])+", "", summary(error))
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return text

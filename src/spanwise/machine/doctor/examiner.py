"""Runs checks in a child process, and replaces the child after one that hangs or fails."""

import getpass
import pkgutil
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from spanwise.children import Channel, Child
from spanwise.findings import SpanwiseError, summary

PATIENCE = 120.0  # seconds for imports and for making CUDA contexts, which can be slow on a sound machine
Expect = Callable[[float], None]  # a check calls it to promise another sign of life within so many seconds


@dataclass(frozen=True)
class Broke:
    """A check that gave no result."""

    reason: str
    hung: bool = False


@dataclass(frozen=True)
class _Promise:
    seconds: float


class Examiner:
    def __init__(self) -> None:
        self._child: Child | None = None

    def run(self, check: str, *args: Any) -> Any:
        """The result of `check(expect, *args)`, named as "module:function" within this package, or a `Broke`."""
        self._child = child = self._child or Child(f"{__name__}:serve", stderr=subprocess.DEVNULL)
        child.send((f"{__package__}.{check}", args))
        answer: Any = _Promise(PATIENCE)
        while isinstance(answer, _Promise):
            try:
                answer = child.receive(answer.seconds)
            except TimeoutError:
                answer = Broke(f"no answer in {answer.seconds:.0f} seconds", hung=True)
            except EOFError:
                answer = Broke(f"the process crashed, with status {child.stop()}")
        if isinstance(answer, SpanwiseError):
            raise answer
        if isinstance(answer, Broke):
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
            channel.send(pkgutil.resolve_name(check)(lambda seconds: channel.send(_Promise(seconds)), *args))
        except Exception as error:
            channel.send(Broke(anonymous(error)))


def anonymous(error: BaseException) -> str:
    """An error's text without folders, the user's name or the host's, since reports get pasted in public."""
    text = re.sub(r"(?:[A-Za-z]:\\|(?<![\w:/])/)(?:[^\s\\/'\"]+[\\/])+", "", summary(error))
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return text

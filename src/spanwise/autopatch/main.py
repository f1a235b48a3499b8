"""Launches a program with Spanwise underneath."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from spanwise.autopatch.startup import OVERRIDES
from spanwise.config import LoadOptions
from spanwise.findings import refusal
from spanwise.patches.nccl import HOST_ROUTE


def run_program(words: list[str], overrides: LoadOptions | None) -> int:
    """Run a command line, and return its exit status. Without `overrides` it gets the simulator but no protection."""
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if overrides:
        variables |= {OVERRIDES: json.dumps(overrides.as_keywords()), **HOST_ROUTE}
    status = _run(_command(words), os.environ | variables)
    return 128 - status if status < 0 else status


def _command(words: list[str]) -> list[str]:
    name, *arguments = words
    if name in ("-m", "-c") or (name.endswith(".py") and Path(name).is_file()):
        return [sys.executable, *words]
    if name.startswith("-"):
        raise refusal("usage", f"spanwise run has no option {name}.", "see spanwise run --help")
    if found := shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name):
        return [found, *arguments]
    if not Path(name).exists():
        raise refusal("usage", f"there is no script or command called {name!r}.")
    return [sys.executable, *words]


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The terminal gives Ctrl-C to the program itself. Other requests to stop are passed on, even as it starts."""
    passed_on = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    early: list[int] = []
    for number in (signal.SIGINT, *passed_on):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
            signal.signal(number, lambda number, _: early.append(number))
    process = subprocess.Popen(command, env=environment)
    for number in passed_on:
        signal.signal(number, lambda number, _: process.send_signal(number))
    for number in filter(passed_on.__contains__, early):
        process.send_signal(number)
    return process.wait()

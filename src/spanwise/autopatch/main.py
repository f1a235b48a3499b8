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
    status = _wait_for(subprocess.Popen(_command(words), env=os.environ | variables))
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


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    """The terminal gives Ctrl-C to the program itself. Other requests to stop are passed on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: process.send_signal(number))
    return process.wait()

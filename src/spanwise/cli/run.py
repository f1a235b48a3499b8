"""`spanwise run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from spanwise.cli.flags import LoadOptions, Simulation, flag, simulated_in_children
from spanwise.entry import program
from spanwise.findings import refusal
from spanwise.options import Options


def run(
    *,
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="A .py file, -m MODULE, or an installed command.")
    ],
    unprotected: Annotated[bool, flag("Simulator", "Show what happens without Spanwise.", "--unprotected")] = False,
    options: LoadOptions,
    simulation: Simulation,
) -> None:
    """Run a Python program unchanged, with Spanwise under its models. Spanwise's own flags go before SCRIPT."""
    if unprotected and simulation is None:
        raise refusal("usage", "--unprotected is for virtual GPUs.", "add --simulate 2xRTX4090")
    command = _command(words)
    paths = [str(Path(program.__file__).with_name("site")), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if not unprotected:
        variables[program.OVERRIDES] = json.dumps(_changed(options))
    with simulated_in_children(simulation):
        status = _wait_for(subprocess.Popen(command, env=os.environ | variables))
    raise typer.Exit(128 - status if status < 0 else status)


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


def _changed(options: Options) -> dict[str, object]:
    defaults = asdict(Options())
    changed = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    rest = changed.pop("from_pretrained", {})
    return changed | rest


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    """The terminal gives Ctrl-C to the program itself. Other requests to stop are passed on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: process.send_signal(number))
    return process.wait()

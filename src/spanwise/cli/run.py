"""`spanwise run`."""

from typing import Annotated

import typer

from spanwise.autopatch.main import run_program
from spanwise.cli.command import flag
from spanwise.cli.flags import Simulation, simulated_in_children
from spanwise.cli.option_flags import LoadFlags
from spanwise.findings import refusal


def run(
    *,
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="A .py file, -m MODULE, or an installed command.")
    ],
    unprotected: Annotated[bool, flag("Simulator", "Show what happens without Spanwise.", "--unprotected")] = False,
    options: LoadFlags,
    simulation: Simulation,
) -> None:
    """Run a Python program unchanged, with Spanwise under its models. Spanwise's own flags go before SCRIPT."""
    if unprotected and simulation is None:
        raise refusal("usage", "--unprotected is for virtual GPUs.", "add --simulate 2xRTX4090")
    options.require_no_engine()
    with simulated_in_children(simulation):
        raise typer.Exit(run_program(words, None if unprotected else options))

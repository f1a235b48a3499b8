"""`spanwise doctor`."""

import sys
import time
from typing import Annotated

import typer
from rich.console import Console

from spanwise.cli.command import Json, exit_status, finish
from spanwise.cli.doctor_tables import as_markdown, for_terminal
from spanwise.cli.flags import Simulation, simulated_in_children
from spanwise.diagnostics.doctor.diagnose import diagnose
from spanwise.findings import refusal
from spanwise.utils.terminal import styled, tell


def doctor(
    *,
    skip_links: Annotated[
        bool, typer.Option("--skip-links", help="Don't copy between GPUs: on a bad link that can hang one.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="For a bug report: no user or host names.")] = False,
    json: Json = False,
    simulation: Simulation,
) -> None:
    """Check each GPU, and whether copies between them arrive."""
    if json and markdown:
        raise refusal("usage", "choose --json or --markdown, not both.")
    with simulated_in_children(simulation):
        report = diagnose(not skip_links, _warn)
    report = report.as_simulated() if simulation else report
    if json:
        finish(report.findings, report.as_dict())
    if markdown:
        print(as_markdown(report))
    else:
        console = Console()
        console.print(for_terminal(report))
        for finding in report.findings:
            console.print(styled(finding), soft_wrap=True)
    raise typer.Exit(exit_status(report.findings))


def _warn(risk: str) -> None:
    tell(f"{risk} --skip-links leaves it out.")
    if sys.stdin.isatty() and sys.stderr.isatty():
        tell("Starting in 3 seconds; Ctrl-C stops.")
        time.sleep(3)

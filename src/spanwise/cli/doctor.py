"""`spanwise doctor`."""

from typing import Annotated

import typer

from spanwise.cli.command import Json, Markdown, finish, finish_with_tables
from spanwise.cli.doctor_tables import as_markdown, for_terminal
from spanwise.cli.flags import Simulation, simulated_in_children
from spanwise.diagnostics.doctor.diagnose import diagnose
from spanwise.findings import refusal
from spanwise.utils.terminal import warn_and_pause


def doctor(
    *,
    skip_links: Annotated[
        bool, typer.Option("--skip-links", help="Don't copy between GPUs: on a bad link that can hang one.")
    ] = False,
    include_busy: Annotated[
        bool, typer.Option("--include-busy", help="Also test GPUs that other programs use, at the risk of their work.")
    ] = False,
    markdown: Markdown = False,
    json: Json = False,
    simulation: Simulation,
) -> None:
    """Check each GPU, and whether copies between them arrive."""
    if json and markdown:
        raise refusal("usage", "choose --json or --markdown, not both.")
    with simulated_in_children(simulation):
        report = diagnose(
            not skip_links,
            lambda risk: warn_and_pause(f"{risk} --skip-links leaves it out."),
            include_busy=include_busy,
        )
    report = report.as_simulated() if simulation else report
    if json:
        finish(report.findings, report.as_dict())
    finish_with_tables(report.findings, for_terminal(report), as_markdown(report) if markdown else None)

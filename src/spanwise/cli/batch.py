"""`spanwise batch`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from spanwise.cli.busy import HangTimeout, busy_job
from spanwise.cli.command import Debug
from spanwise.cli.display import show, tell
from spanwise.cli.flags import ChatTemplate, LoadOptions, SamplingOptions, Simulation, simulated_in_children
from spanwise.engine.supervisor import Engine
from spanwise.findings import Finding
from spanwise.units import counted


def batch(
    *,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name or a local folder.")],
    source: Annotated[str, typer.Argument(metavar="IN.jsonl", help="A prompt or messages on each line.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT.jsonl", help="A rerun continues this file.")],
    hang_timeout: HangTimeout = 300,
    template: ChatTemplate,
    sampling: SamplingOptions,
    options: LoadOptions,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Answer every row of a file, in batches. After a kill, run it again to go on."""
    from spanwise.batch.results import open_results
    from spanwise.batch.rows import read_rows
    from spanwise.batch.runner import outcomes

    rows, folder = read_rows(source), Path(source).expanduser().parent
    job = busy_job(model, options, template, hang_timeout, debug)
    with open_results(output, rows) as results:
        if left := [row for row in rows if row.line not in results.done]:
            with simulated_in_children(simulation), closing(Engine(job, show)) as engine:
                ready = engine.wait_until_ready()
                with Progress(
                    *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
                ) as bar:
                    task = bar.add_task("Answering", total=len(rows), completed=len(results.done))
                    for row, outcome in outcomes(engine, left, lambda row: row.request(folder, sampling, ready)):
                        results.add(row, outcome)
                        bar.advance(task)
    tell(f"{output} has {counted(len(results.done), 'row')}.")
    if results.errors:
        show(Finding("usage", f"an error is recorded against {counted(results.errors, 'row')}.", severity="warning"))

"""Answers the rows of a file that its output doesn't have yet."""

from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from spanwise.batch.results import open_results
from spanwise.batch.rows import read_rows
from spanwise.batch.runner import outcomes
from spanwise.config import SamplingParams
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding
from spanwise.utils.terminal import show, tell
from spanwise.utils.units import counted


def run_batch(config: EngineConfig, defaults: SamplingParams, source: str, output: str) -> None:
    rows, folder = read_rows(source), Path(source).expanduser().parent
    with open_results(output, rows) as results:
        if left := [row for row in rows if row.line not in results.done]:
            with closing(EngineClient(config, show)) as engine:
                model = engine.wait_until_ready()
                columns = *Progress.get_default_columns(), MofNCompleteColumn()
                with Progress(*columns, console=Console(stderr=True)) as bar:
                    task = bar.add_task("Answering", total=len(rows), completed=len(results.done))
                    for row, outcome in outcomes(engine, left, lambda row: row.request(folder, defaults, model)):
                        results.add(row, outcome)
                        bar.advance(task)
    tell(f"{output} has {counted(len(results.done), 'row')}.")
    if results.errors:
        show(Finding("usage", f"an error is recorded against {counted(results.errors, 'row')}.", severity="warning"))

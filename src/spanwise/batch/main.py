"""Answers the rows of a file that its output doesn't have yet."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from spanwise.batch.provenance import check_model, check_settings, provenance_of, settings_of
from spanwise.batch.requests import note_on_columns
from spanwise.batch.results import Results
from spanwise.batch.rows import Row, read_rows
from spanwise.batch.runner import outcomes
from spanwise.config import SamplingParams
from spanwise.distributed.launch import running_engine
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding
from spanwise.utils.terminal import show, tell
from spanwise.utils.units import counted


@dataclass(frozen=True)
class BatchConfig:
    source: str
    output: str
    sampling: SamplingParams  # for what a row doesn't set
    encoding: str | None = None
    retry_errors: bool = False
    allow_mixed: bool = False


def run_batch(batch: BatchConfig, config: EngineConfig) -> None:
    rows = read_rows(batch.source, batch.encoding)
    if note := note_on_columns(row.fields for row in rows):
        show(note)
    with closing(Results(batch.output, rows, batch.retry_errors)) as results:
        _answer_the_rest(batch, config, rows, results)
    tell(f"{batch.output} has {counted(len(results.records), 'row')}.")
    if results.failed:
        message = f"an error is recorded against {counted(len(results.failed), 'row')}."
        show(Finding("usage", message, "--retry-errors tries those again", "warning"))


def _answer_the_rest(batch: BatchConfig, config: EngineConfig, rows: list[Row], results: Results) -> None:
    settings = settings_of(config, batch.sampling)
    answers = [] if batch.allow_mixed else [record for record in results.records.values() if "error" not in record]
    check_settings(answers, settings, batch.output)
    done = results.records.keys() - (results.failed if batch.retry_errors else ())
    left = [row for row in rows if row.line not in done]
    if not left and not any("fingerprint" in record for record in answers):
        return
    if any("fingerprint" not in record for record in answers):
        message = f"{batch.output} has answers that don't say which model gave them, so that can't be checked."
        show(Finding("usage", message, severity="note"))

    with running_engine(replace(config, reports_fingerprint=True), show) as engine:
        fingerprint = engine.wait_for_fingerprint()
        if note := check_model(answers, config.model, fingerprint, batch.output):
            show(note)
        if not left:
            return
        engine.wait_until_ready()
        if batch.retry_errors:
            results.drop_errors()
        provenance = provenance_of(config, fingerprint.digest, settings)
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task("Answering", total=len(rows), completed=len(done))
            for row, outcome in outcomes(engine, left, batch.sampling, Path(batch.source).expanduser().parent):
                results.add(row, outcome | provenance)
                bar.advance(task)

"""`spanwise explain`."""

import io
import sys
from typing import Annotated

import typer
from rich.console import Console

from spanwise.cli.command import Encoding, Json, finish
from spanwise.utils.terminal import styled, tell
from spanwise.utils.textfiles import decode, read_bytes

Log = Annotated[str, typer.Argument(metavar="[LOG]", help="A file, or - for standard input.", show_default=False)]


def explain(*, log: Log = "-", encoding: Encoding = None, json: Json = False) -> None:
    """Say what is really wrong, from the log or traceback of any tool."""
    from spanwise.diagnostics import logs

    findings = logs.explain(decode(_read(log), "the log", encoding, errors="replace", has_flag=True))
    if not findings:
        tell("Nothing in this log is recognised. If you suspect the GPUs, `spanwise doctor` tests them.")
    if json:
        finish(findings, {})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # evidence can hold what the terminal cannot show
    for finding in findings:
        Console().print(styled(finding), soft_wrap=True)
    raise typer.Exit(1 if any(finding.severity == "error" for finding in findings) else 0)


def _read(log: str) -> bytes:
    if log != "-":
        return read_bytes(log, "log")
    if sys.stdin.isatty():
        tell("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
    return sys.stdin.buffer.read()

"""The command line: a module for each command. Importing it doesn't import torch."""

from typing import Annotated

import typer

from spanwise.cli import batch, bench, chat, doctor, explain, plan, run, serve, tune
from spanwise.cli.command import Command, command
from spanwise.utils.versions import installed

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"spanwise {installed('spanwise') or '(not installed)'}")
        raise typer.Exit


@app.callback()
def _spanwise(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run Hugging Face models across the GPUs you really have, with the answers one big GPU would give."""


_PASSES_ARGUMENTS_ON = {"allow_interspersed_args": False, "ignore_unknown_options": True}

_COMMANDS = (
    chat.chat,
    plan.plan,
    run.run,
    doctor.doctor,
    explain.explain,
    serve.serve,
    batch.batch,
    bench.bench,
    tune.tune,
)

for function in _COMMANDS:
    settings = _PASSES_ARGUMENTS_ON if function is run.run else None
    summary = (function.__doc__ or "").partition(". ")[0].removesuffix(".")
    app.command(cls=Command, short_help=f"{summary}.", context_settings=settings)(command(function))


def main() -> None:
    app(prog_name="spanwise")

"""The command line: a module for each command. Importing it doesn't import torch."""

import typer

from spanwise.cli import batch, chat, doctor, explain, plan, run, serve
from spanwise.cli.command import command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _spanwise() -> None:
    """Run Hugging Face models across the GPUs you really have, with the answers one big GPU would give."""


app.command("chat")(command(chat.chat))
app.command("plan")(command(plan.plan))
app.command("run", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    command(run.run)
)
app.command("doctor")(command(doctor.doctor))
app.command("explain")(command(explain.explain))
app.command("serve")(command(serve.serve))
app.command("batch")(command(batch.batch))


def main() -> None:
    app(prog_name="spanwise")

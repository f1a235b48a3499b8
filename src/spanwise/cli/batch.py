"""`spanwise batch`."""

from typing import Annotated

import typer

from spanwise.cli.command import Debug, Encoding
from spanwise.cli.engine_flags import HangTimeout, ServingFlags, Stages, batching_config
from spanwise.cli.flags import MODEL_HELP, ChatTemplate, Simulation, simulated_in_children
from spanwise.cli.option_flags import SamplingFlags
from spanwise.tuning.lookup import with_tuned_layout
from spanwise.utils.terminal import show


def batch(
    *,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    source: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="JSON Lines, a JSON array or CSV, with a prompt or messages in each row."),
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT.jsonl", help="A rerun continues this file.")],
    encoding: Encoding = None,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Do the rows that have an error again.")] = False,
    allow_mixed: Annotated[
        bool, typer.Option("--allow-mixed", help="Go on with an output of another model or other settings.")
    ] = False,
    stages: Stages = None,
    hang_timeout: HangTimeout = 300,
    template: ChatTemplate,
    sampling: SamplingFlags,
    options: ServingFlags,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Answer every row of a file, in batches. After a kill, run it again to go on."""
    from spanwise.batch.main import BatchConfig, run_batch

    config = batching_config(model, options, template, hang_timeout, stages, debug)
    with simulated_in_children(simulation):
        config = with_tuned_layout(config, show, audience="many users")
        run_batch(BatchConfig(source, output, sampling, encoding, retry_errors, allow_mixed), config)

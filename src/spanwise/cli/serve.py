"""`spanwise serve`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from spanwise.cli.command import Debug
from spanwise.cli.display import show, tell
from spanwise.cli.flags import ChatTemplate, LoadOptions, Model, Simulation, flag, simulated_in_children
from spanwise.engine.messages import Ready
from spanwise.engine.supervisor import Engine, Job
from spanwise.engine.templates import Template
from spanwise.findings import refusal
from spanwise.options import Options

HangTimeout = Annotated[
    float, flag("Engine", "Replace a worker whose step takes longer. Default: 300.", metavar="SECONDS")
]
_CONTEXTS, _IMAGES = 16, 4


def serve(
    *,
    model: Model,
    host: Annotated[str, flag("Server", "Default: 127.0.0.1. Any other address needs a key.")] = "127.0.0.1",
    port: Annotated[int, flag("Server", "Default: 8000. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SPANWISE_API_KEY", help="What clients must send.", rich_help_panel="Server")
    ] = None,
    name: Annotated[str | None, flag("Server", "What clients call the model. Default: MODEL.")] = None,
    max_queue: Annotated[int, flag("Server", "Answers that may wait. Default: 256.", metavar="N")] = 256,
    fetch_images: Annotated[bool, flag("Server", "Fetch pictures from public URLs.", "--fetch-images")] = False,
    hang_timeout: HangTimeout = 300,
    template: ChatTemplate,
    options: LoadOptions,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Serve a model through OpenAI's API, with continuous batching."""
    from spanwise.server.app import listen, run
    from spanwise.server.service import Service

    if max_queue < 1:
        raise refusal("usage", f"--max-queue must be at least 1, not {max_queue}.")
    job = busy_job(model, options, template, hang_timeout, debug)
    names = [name] if name else [model, model.rstrip("/"), Path(model).name]
    with (
        listen(host, port, api_key or None) as listener,
        simulated_in_children(simulation),
        closing(Engine(job, show)) as engine,
    ):

        def announce(ready: Ready) -> None:
            tell(f"{names[0]} is ready: {ready.placement}, with a context of {ready.context:,} tokens.")

        tell(f"Listening on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        run(Service(engine, names, max_queue, fetch_images), listener, api_key or None, announce)


def busy_job(model: str, options: Options, template: Template | None, hang_timeout: float, debug: bool) -> Job:
    """For an engine that has many requests at once."""
    if not hang_timeout >= 2:
        raise refusal("usage", f"--hang-timeout must be at least 2 seconds, not {hang_timeout:g}.")
    options = replace(options, images=_IMAGES) if options.images is None else options
    return Job(model, options, template, contexts=max(_CONTEXTS, options.batch), hang_timeout=hang_timeout, debug=debug)

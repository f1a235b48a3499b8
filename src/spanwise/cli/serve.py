"""`spanwise serve`."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from spanwise.cli.busy import HangTimeout, busy_job
from spanwise.cli.command import Debug
from spanwise.cli.display import tell
from spanwise.cli.flags import ChatTemplate, LoadOptions, ModelIfAny, Simulation, flag, simulated_in_children
from spanwise.engine.ranks import Rank
from spanwise.findings import refusal
from spanwise.options import Options

_MOST_STAGES = 64
_STATE = ".spanwise-state.json"


def serve(
    *,
    model: ModelIfAny,
    models_dir: Annotated[
        Path | None, flag("Server", "In place of MODEL: launch the models under DIR from the page.", metavar="DIR")
    ] = None,
    state: Annotated[
        Path | None, flag("Server", f"Where the launches are kept. Default: DIR/{_STATE}.", metavar="FILE")
    ] = None,
    host: Annotated[str, flag("Server", "Default: 127.0.0.1. Any other address needs a key.")] = "127.0.0.1",
    port: Annotated[int, flag("Server", "Default: 8000. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SPANWISE_API_KEY", help="What clients must send.", rich_help_panel="Server")
    ] = None,
    name: Annotated[str | None, flag("Server", "What clients call the model. Default: MODEL.")] = None,
    max_queue: Annotated[int, flag("Server", "Answers that may wait. Default: 256.", metavar="N")] = 256,
    fetch_images: Annotated[bool, flag("Server", "Fetch pictures from public URLs.", "--fetch-images")] = False,
    stages: Annotated[
        int | None, flag("Engine", "Run the model as a pipeline of N processes, which work at once.", metavar="N")
    ] = None,
    hang_timeout: HangTimeout = 300,
    template: ChatTemplate,
    options: LoadOptions,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Serve a model, or the models in a folder, through OpenAI's API and a web page."""
    from spanwise.cli.serving import follow, serve_many, serve_one
    from spanwise.server.adviser import Adviser
    from spanwise.server.app import listen
    from spanwise.server.roster import Roster
    from spanwise.server.site import Site

    if (model is None) == (models_dir is None):
        raise refusal("usage", "name one model, or a folder of them.", "give either MODEL or --models-dir DIR")
    if max_queue < 1:
        raise refusal("usage", f"--max-queue must be at least 1, not {max_queue}.")
    if models_dir:
        _check_for_many(models_dir, name, options)
    elif state:
        raise refusal("usage", "--state keeps the launches of --models-dir, and one MODEL has none.")
    job = busy_job(model or "", options, template, hang_timeout, debug)
    rank = Rank.from_torchrun()
    _check_for_stages(stages, rank, models_dir, options)
    if rank and rank.number:
        with simulated_in_children(simulation):
            follow(replace(job, rank=rank))
    label = str(simulation) if simulation else None
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, api_key or None))
        stack.enter_context(simulated_in_children(simulation))
        roster, adviser = stack.enter_context(closing(Roster())), stack.enter_context(closing(Adviser(debug)))
        site = Site(listener, roster, adviser, api_key or None, label, fetch_images)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        tell(f"Listening on {address}/v1, with a page at {address}")
        if models_dir:
            serve_many(site, models_dir.expanduser(), (state or models_dir / _STATE).expanduser(), job, max_queue)
        else:
            serve_one(site, replace(job, rank=rank), name or job.model, max_queue, 1 if rank else stages or 1)


def _check_for_many(folder: Path, name: str | None, options: Options) -> None:
    if not folder.expanduser().is_dir():
        raise refusal("usage", f"--models-dir {folder} is not a folder.")
    of_one_model = {
        "--name": name,
        "--device-map": options.device_map,
        "--adapter": options.adapter,
        "--tokenizer": options.tokenizer,
        "--revision": options.hub,
    }
    if given := next((flag for flag, value in of_one_model.items() if value), None):
        raise refusal("usage", f"{given} is for one MODEL, so it can't go with --models-dir.")


def _check_for_stages(stages: int | None, rank: Rank | None, folder: Path | None, options: Options) -> None:
    if stages is not None and not 1 <= stages <= _MOST_STAGES:
        raise refusal("usage", f"--stages must be from 1 to {_MOST_STAGES}, not {stages}.")
    if rank and stages not in (None, rank.count):
        message = f"torchrun has started {rank.count} ranks, which are the stages, but --stages is {stages}."
        raise refusal("usage", message, "leave --stages out")
    clashes = {
        "--models-dir": folder,
        "--offload": options.offload,
        "a --device-map other than cpu": options.device_map not in (None, "cpu"),
    }
    if (rank or (stages or 1) > 1) and (given := next((flag for flag, value in clashes.items() if value), None)):
        raise refusal("usage", f"a pipeline can't be run with {given}.")

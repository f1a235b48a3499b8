"""`spanwise serve`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from spanwise.cli.command import Debug, flag
from spanwise.cli.engine_flags import HangTimeout, ServingFlags, Stages, batching_config, check_stages
from spanwise.cli.flags import ChatTemplate, ModelIfAny, Simulation, simulated_in_children
from spanwise.config import LOAD_OPTIONS, LoadOptions
from spanwise.distributed.launch import as_rank
from spanwise.engine.ranks import Rank
from spanwise.findings import refusal

_STATE = ".spanwise-state.json"


def serve(
    *,
    model: ModelIfAny,
    models_dir: Annotated[
        Path | None,
        flag(
            "Server",
            "In place of MODEL: launch the models under DIR from the page.",
            metavar="DIR",
            envvar="SPANWISE_MODELS_DIR",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        flag("Server", f"Where the launches are kept. Default: DIR/{_STATE}.", metavar="FILE", envvar="SPANWISE_STATE"),
    ] = None,
    host: Annotated[
        str, flag("Server", "Default: 127.0.0.1. Any other address needs a key.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[int, flag("Server", "Default: 8000. 0 takes a free one.", metavar="N")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="SPANWISE_API_KEY", metavar="KEY", help="What clients must send.", rich_help_panel="Server"
        ),
    ] = None,
    name: Annotated[str | None, flag("Server", "What clients call the model. Default: MODEL.", metavar="NAME")] = None,
    max_queue: Annotated[int, flag("Server", "Answers that may wait. Default: 256.", metavar="N")] = 256,
    fetch_images: Annotated[bool, flag("Server", "Fetch pictures from public URLs.", "--fetch-images")] = False,
    separate_reasoning: Annotated[
        bool,
        flag("Server", "Chat completions have reasoning in reasoning_content, not in content.", "--separate-reasoning"),
    ] = False,
    allow_origin: Annotated[
        list[str] | None, flag("Server", "Let this site's pages use /v1. Repeatable.", metavar="URL")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        flag("Server", "Without a key, answer under this name too, as behind a proxy. Repeatable.", metavar="NAME"),
    ] = None,
    stages: Stages = None,
    hang_timeout: HangTimeout = 300,
    template: ChatTemplate,
    options: ServingFlags,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Serve a model, or the models in a folder, through OpenAI's and Anthropic's APIs and a web page."""
    from spanwise.server.main import ServerConfig, serve_folder, serve_model, serve_stage

    if (model is None) == (models_dir is None):
        raise refusal("usage", "name one model, or a folder of them.", "give either MODEL or --models-dir DIR")
    if max_queue < 1:
        raise refusal("usage", f"--max-queue must be at least 1, not {max_queue}.")
    if models_dir:
        _check_for_folder(models_dir, name, options)
    elif state:
        raise refusal("usage", "--state keeps the launches of --models-dir, and one MODEL has none.")
    config = replace(batching_config(model or "", options, template, hang_timeout, debug), is_serving=True)
    rank = Rank.from_torchrun()
    check_stages(stages, rank, models_dir, options)
    simulated = str(simulation) if simulation else None
    origins, hosts = allow_origin or (), allow_host or ()
    server = ServerConfig(
        host, port, api_key or None, max_queue, fetch_images, simulated, separate_reasoning, origins, hosts
    )
    with simulated_in_children(simulation):
        if models_dir:
            serve_folder(server, config, models_dir.expanduser(), (state or models_dir / _STATE).expanduser())
        elif rank is None:
            serve_model(server, config, name or config.model, stages or 1)
        elif rank.number == 0:
            serve_model(server, as_rank(config, rank), name or config.model, stages=1)  # torchrun starts the others
        else:
            serve_stage(as_rank(config, rank))


def _check_for_folder(folder: Path, name: str | None, options: LoadOptions) -> None:
    if not folder.expanduser().is_dir():
        raise refusal("usage", f"--models-dir {folder} is not a folder.")
    declared = {each.flag: getattr(options, each.attribute) for each in LOAD_OPTIONS.values() if each.one_model}
    of_one_model = {"--name": name, **declared, "--revision": options.hub}
    if given := next((flag for flag, value in of_one_model.items() if value), None):
        raise refusal("usage", f"{given} is for one MODEL, so it can't go with --models-dir.")

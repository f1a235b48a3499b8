"""`spanwise serve`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from spanwise.cli.command import Debug, flag
from spanwise.cli.engine_flags import HangTimeout, ServingFlags, Stages, batching_config
from spanwise.cli.flags import ChatTemplate, ModelIfAny, Simulation, simulated_in_children
from spanwise.config import LOAD_OPTIONS, LoadOptions
from spanwise.distributed.launch import as_rank
from spanwise.engine.config import Rank
from spanwise.findings import refusal

_STATE = ".spanwise-state.json"


def serve(
    *,
    model: ModelIfAny,
    models_dir: Annotated[
        Path | None,
        flag(
            "Server",
            "In place of MODEL: the models under DIR, each loaded when it is asked for.",
            metavar="DIR",
            envvar="SPANWISE_MODELS_DIR",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        flag("Server", "In place of MODEL: models with their options, in TOML or YAML.", metavar="FILE"),
    ] = None,
    idle_unload: Annotated[
        float | None, flag("Server", "Unload a model that has had no request for so long.", metavar="SECONDS")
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
    name: Annotated[
        str | None, flag("Server", "What clients call the model. Default: MODEL, or a file's stem.", metavar="NAME")
    ] = None,
    max_queue: Annotated[int, flag("Server", "Answers that may wait. Default: 256.", metavar="N")] = 256,
    fetch_images: Annotated[bool, flag("Server", "Fetch pictures from public URLs.", "--fetch-images")] = False,
    separate_reasoning: Annotated[
        bool | None,
        flag(
            "Server",
            "Chat completions have reasoning in its own field (the default), or in content.",
            "--separate-reasoning/--no-separate-reasoning",
        ),
    ] = None,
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
    """Serve a model, or several, through OpenAI's and Anthropic's APIs and a web page."""
    from spanwise.server.main import ServerConfig, serve_catalog, serve_model, serve_stage, serve_when_asked

    catalog_flag, rank = "--models-dir" if models_dir else "--config" if config else None, Rank.from_torchrun()
    if (model is None) == (catalog_flag is None):
        raise refusal("usage", "name one model, or several.", "give either MODEL, or --models-dir DIR or --config FILE")
    if max_queue < 1:
        raise refusal("usage", f"--max-queue must be at least 1, not {max_queue}.")
    if idle_unload is not None and not idle_unload > 0:
        raise refusal("usage", f"--idle-unload must be more than 0 seconds, not {idle_unload:g}.")
    if catalog_flag:
        _check_for_catalog(catalog_flag, models_dir, name, options)
    elif state:
        raise refusal("usage", "--state keeps the launches of --models-dir or --config, and one MODEL has none.")
    if rank:
        _check_for_torchrun(rank, stages, options, catalog_flag or ("--idle-unload" if idle_unload else None))
    engine = replace(batching_config(model or "", options, template, hang_timeout, stages, debug), is_serving=True)
    simulated = str(simulation) if simulation else None
    origins, hosts = allow_origin or (), allow_host or ()
    server = ServerConfig(
        host, port, api_key or None, max_queue, fetch_images, simulated, separate_reasoning, origins, hosts, idle_unload
    )
    with simulated_in_children(simulation):
        if catalog_flag:
            paths = models_dir, config, state or (models_dir and models_dir / _STATE)
            serve_catalog(server, engine, *(path and path.expanduser() for path in paths))
        elif idle_unload:
            serve_when_asked(server, engine, name)
        elif rank is None:
            serve_model(server, engine, name)
        elif rank.number == 0:
            serve_model(server, as_rank(engine, rank), name)  # torchrun starts the others
        else:
            serve_stage(as_rank(engine, rank))


def _check_for_catalog(catalog_flag: str, folder: Path | None, name: str | None, options: LoadOptions) -> None:
    if folder and not folder.expanduser().is_dir():
        raise refusal("usage", f"--models-dir {folder} is not a folder.")
    declared = {each.flag: getattr(options, each.attribute) for each in LOAD_OPTIONS.values() if each.one_model}
    of_one_model = {"--name": name, **declared, "--revision": options.hub}
    if given := next((flag for flag, value in of_one_model.items() if value), None):
        fix = "set it for that model in a --config file"
        raise refusal("usage", f"{given} is for one MODEL, so it can't go with {catalog_flag}.", fix)


def _check_for_torchrun(rank: Rank, stages: int | None, options: LoadOptions, clash: str | None) -> None:
    if options.shard_count > 1:
        raise refusal("usage", "--tensor-parallel starts its own ranks, on one machine.", "start it without torchrun")
    if stages not in (None, rank.count):
        message = f"torchrun has started {rank.count} ranks, which are the stages, but --stages is {stages}."
        raise refusal("usage", message, "leave --stages out")
    if clash:
        raise refusal("usage", f"a pipeline under torchrun can't be run with {clash}.", "start it with --stages")

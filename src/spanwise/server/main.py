"""The ways in which the server runs: one model, a later stage of a pipeline, or a catalog of models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from spanwise.config import LoadOptions
from spanwise.distributed.launch import running_engine
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.server.announcements import announce
from spanwise.server.app import listen, run
from spanwise.server.app_state import AppState
from spanwise.server.exchange import Exchange
from spanwise.server.launching.catalog import Catalog, Listing
from spanwise.server.launching.config_file import read_config
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.on_demand import OnDemand
from spanwise.server.launching.state import StateFile
from spanwise.server.names import names_of
from spanwise.server.origins import as_host, as_origin
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel
from spanwise.tuning.lookup import with_tuned_layout
from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import Start
from spanwise.utils.terminal import show, tell

_PRELOADED = ("spanwise.engine_process", "spanwise.distributed.worker", "spanwise.server.planner_worker")


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    api_key: str | None
    max_queue: int
    fetch_images: bool
    simulated: str | None  # the virtual GPUs, in words
    separate_reasoning: bool | None
    allow_origins: Sequence[str]
    allow_hosts: Sequence[str]
    idle_unload: float | None  # seconds


def serve_model(server: ServerConfig, config: EngineConfig, name: str | None) -> None:
    """Serve one model, until the server is told to stop or the load fails."""
    with fork_server(_PRELOADED) as fork, _listening(server, config.debug, fork) as state:
        config = with_tuned_layout(config, show, fork)
        model = _start(config, Listing(names_of(config.model, name), config), server.max_queue, fork, show)
        state.registry.add(model)
        announce(model, on_failure=lambda error: state.closing.set())
        run(state)
    if model.engine.failure:
        raise SpanwiseError(*model.engine.failure.findings)


def serve_when_asked(server: ServerConfig, config: EngineConfig, name: str | None) -> None:
    """Serve one model that is unloaded when idle. It is loaded at the start, so that a refusal ends the server."""
    listing = Listing(names_of(config.model, name), config, is_alone=True)
    listed_as = listing.names[0]
    failures: list[SpanwiseError] = []

    async def load() -> None:
        try:
            with closing(Exchange()) as exchange:
                await state.lease(listed_as, None, exchange)
        except SpanwiseError as error:
            _, *reported = error.findings  # a worker's own are in the log already
            failures.append(
                refusal(reported[0].cause, f"{listed_as} didn't load, so the server stops.") if reported else error
            )
            state.closing.set()

    with _launching(server, Catalog(config, None, [listing]), config.options, None) as state:
        state.chores.append(load)
        run(state)
    if failures:
        raise failures[0]


def serve_stage(config: EngineConfig) -> NoReturn:
    """Run as a rank after the first under torchrun, with no HTTP server, until a signal ends the process."""
    assert config.rank
    with fork_server(_PRELOADED) as fork, closing(EngineClient(config, show, fork)) as engine:
        tell(f"Rank {config.rank.number} is ready: {engine.wait_until_ready().placement}.")
        engine.wait_until_ended()
    raise SpanwiseError(*engine.failure.findings if engine.failure else ())


def serve_catalog(
    server: ServerConfig, flags: EngineConfig, folder: Path | None, config_file: Path | None, state_file: Path | None
) -> None:
    """Serve the models of a folder and of a config file. `flags` are their defaults, and bound their memory."""
    options = replace(flags.options, gpus="all" if flags.options.gpus == "all" else None, max_memory=None)
    defaults = replace(flags, options=options)
    catalog = Catalog(defaults, folder, read_config(config_file, defaults) if config_file else ())
    with _launching(server, catalog, flags.options, state_file) as state:
        run(state)


@contextmanager
def _launching(
    server: ServerConfig, catalog: Catalog, limits: LoadOptions, state_file: Path | None
) -> Iterator[AppState]:
    def start(config: EngineConfig, listing: Listing) -> ServedModel:
        def report(error: SpanwiseError) -> None:
            if error.findings and error.findings[0].cause != "model-stopped":
                tell(f"{model.name} didn't load:")
                show(*error.findings)

        def notify(finding: Finding) -> None:
            show(replace(finding, message=f"{listing.names[0]}: {finding.message}"))

        announce(model := _start(config, listing, server.max_queue, fork, notify), on_failure=report)
        return model

    with (
        fork_server(_PRELOADED) as fork,
        _listening(server, catalog.defaults.debug, fork) as state,
        closing(StateFile(state_file)) if state_file else nullcontext() as saved,
    ):
        state.launcher = Launcher(catalog, limits, saved, state.registry, state.planner, start, fork)
        state.on_demand = OnDemand(state.launcher, server.max_queue, tell)
        if server.idle_unload:
            state.chores.append(partial(state.on_demand.unload_idle_models, server.idle_unload))
        state.launcher.restore()
        for uid, launch in state.launcher.launches.items():
            if launch.refused:
                tell(f"{uid} can't be launched{'' if launch.is_configured else ' again'}:")
                show(*launch.refused)
        yield state


def _start(
    config: EngineConfig, listing: Listing, max_queue: int, fork: Start, notify: Callable[[Finding], None]
) -> ServedModel:
    stages = ExitStack()
    engine = stages.enter_context(running_engine(config, notify, fork))
    return ServedModel(engine, listing.names, max_queue, listing.sampling, stages)


@contextmanager
def _listening(server: ServerConfig, debug: bool, fork: Start) -> Iterator[AppState]:
    origins = [*map(as_origin, server.allow_origins)]
    hosts = [server.host.lower(), *map(as_host, server.allow_hosts)]
    with (
        listen(server.host, server.port, server.api_key) as listener,
        closing(ModelRegistry()) as registry,
        closing(PlannerClient(debug, fork)) as planner,
    ):
        host = f"[{server.host}]" if ":" in server.host else server.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        tell(f"Listening on {address}/v1, with a page at {address}")
        yield AppState(
            listener,
            registry,
            planner,
            server.api_key,
            server.simulated,
            server.fetch_images,
            server.separate_reasoning,
            origins,
            hosts,
        )

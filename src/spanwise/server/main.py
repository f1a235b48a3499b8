"""The ways in which the server runs: one model, a later stage of a pipeline, or a folder of models."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from spanwise.distributed.launch import running_engine
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig
from spanwise.findings import SpanwiseError
from spanwise.server.announcements import announce
from spanwise.server.app import listen, run
from spanwise.server.app_state import AppState
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.state import StateFile
from spanwise.server.names import aliases_of
from spanwise.server.origins import as_host, as_origin
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel
from spanwise.utils.terminal import show, tell


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    api_key: str | None
    max_queue: int
    fetch_images: bool
    simulated: str | None  # the virtual GPUs, in words
    separate_reasoning: bool
    allow_origins: Sequence[str]
    allow_hosts: Sequence[str]


def serve_model(server: ServerConfig, config: EngineConfig, name: str, stages: int) -> None:
    """Serve one model, in this many stages on this machine, until the server is told to stop or the load fails."""
    with _listening(server, config.debug) as state, running_engine(config, stages, show) as engine:
        model = ServedModel(engine, aliases_of(name), server.max_queue)
        state.registry.add(model)
        announce(model, on_failure=lambda error: state.closing.set())
        run(state)
    if engine.failure:
        raise SpanwiseError(*engine.failure.findings)


def serve_stage(config: EngineConfig) -> NoReturn:
    """Run as a rank after the first under torchrun, with no HTTP server, until a signal ends the process."""
    assert config.rank
    with closing(EngineClient(config, show)) as engine:
        tell(f"Rank {config.rank.number} is ready: {engine.wait_until_ready().placement}.")
        engine.wait_until_ended()
    raise SpanwiseError(*engine.failure.findings if engine.failure else ())


def serve_folder(server: ServerConfig, defaults: EngineConfig, folder: Path, state_file: Path) -> None:
    """Serve whichever models under `folder` clients launch, starting with those that the state file lists."""

    def start(config: EngineConfig, names: Sequence[str]) -> ServedModel:
        def report(error: SpanwiseError) -> None:
            if not model.engine.closed:
                tell(f"{model.name} didn't load:")
                show(*error.findings)

        model = ServedModel(EngineClient(config, show), names, server.max_queue)
        announce(model, on_failure=report)
        return model

    with _listening(server, defaults.debug) as state, closing(StateFile(state_file)) as saved:
        state.launcher = Launcher(folder, saved, defaults, state.registry, state.planner, start)
        state.launcher.restore()
        for uid, launch in state.launcher.launches.items():
            if launch.refused:
                tell(f"{uid} can't be launched again:")
                show(*launch.refused)
        with closing(state.launcher):
            run(state)


@contextmanager
def _listening(server: ServerConfig, debug: bool) -> Iterator[AppState]:
    origins = [*map(as_origin, server.allow_origins)]
    hosts = [server.host.lower(), *map(as_host, server.allow_hosts)]
    with (
        listen(server.host, server.port, server.api_key) as listener,
        closing(ModelRegistry()) as registry,
        closing(PlannerClient(debug)) as planner,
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

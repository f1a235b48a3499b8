"""The two ways in which `spanwise serve` runs: one model, or a folder of them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from spanwise.cli.display import show, tell
from spanwise.engine.supervisor import Engine, Job
from spanwise.findings import SpanwiseError
from spanwise.server.app import run
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.state import StateFile
from spanwise.server.names import aliases_of
from spanwise.server.service import Service
from spanwise.server.site import Site


def serve_one(site: Site, job: Job, name: str, max_queue: int) -> None:

    service = _start(max_queue, job, aliases_of(name), on_failure=site.closing.set)
    site.roster.add(service)
    run(site)
    if service.engine.failure:
        raise SpanwiseError(*service.engine.failure.findings)


def serve_many(site: Site, folder: Path, state: Path, defaults: Job, max_queue: int) -> None:

    with closing(StateFile(state)) as kept:
        site.launcher = Launcher(folder, kept, defaults, site.roster, site.adviser, partial(_start, max_queue))
        site.launcher.restore()
        for uid, launch in site.launcher.launches.items():
            if launch.refused:
                tell(f"{uid} can't be launched again:")
                show(*launch.refused)
        run(site)


def _start(max_queue: int, job: Job, names: Sequence[str], on_failure: Callable[[], None] | None = None) -> Service:
    """Says on the terminal how the loading ended."""

    service = Service(Engine(job, show), names, max_queue)

    def announce() -> None:
        try:
            ready = service.engine.wait_until_ready()
        except SpanwiseError as error:
            if on_failure:
                on_failure()
            elif error.findings[0].cause != "overloaded":  # which means that it was stopped
                tell(f"{service.name} didn't load:")
                show(*error.findings)
        else:
            tell(f"{service.name} is ready: {ready.placement}, with a context of {ready.context:,} tokens.")

    threading.Thread(target=announce, daemon=True).start()
    return service

"""The ways in which `spanwise serve` runs: one model, a later stage of one, or a folder of them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from spanwise.cli.display import show, tell
from spanwise.engine.ranks import Rank
from spanwise.engine.supervisor import Engine, Job
from spanwise.findings import Finding, SpanwiseError
from spanwise.server.app import run
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.state import StateFile
from spanwise.server.names import aliases_of
from spanwise.server.service import Service
from spanwise.server.site import Site


def serve_one(site: Site, job: Job, name: str, max_queue: int, stages: int) -> None:
    """Starts all the `stages` here, if there are several."""
    with ExitStack() as stack:
        others: list[Job] = []
        if stages > 1:
            store = str(Path(stack.enter_context(TemporaryDirectory(prefix="spanwise-")), "store"))
            job, *others = (replace(job, rank=Rank(number, stages, number, stages, store)) for number in range(stages))
        service = _start(max_queue, job, aliases_of(name), on_failure=site.closing.set)
        site.roster.add(service)
        for other in others:
            follower = stack.enter_context(closing(Engine(other, _show_own)))
            threading.Thread(target=_fail_together, args=(follower, service.engine), daemon=True).start()
        stack.callback(service.engine.close)  # first, or it would report the others' ends
        run(site)
    if service.engine.failure:
        raise SpanwiseError(*service.engine.failure.findings)


def follow(job: Job) -> NoReturn:
    """As a later rank under torchrun, until a signal ends it."""
    assert job.rank
    with closing(Engine(job, show)) as engine:
        tell(f"Rank {job.rank.number} is ready: {engine.wait_until_ready().placement}.")
        engine.wait_until_ended()
    raise SpanwiseError(*engine.failure.findings if engine.failure else ())


def _show_own(finding: Finding) -> None:
    """Rank 0 speaks for all the stages, but can't say how another's process ended, or that rank 0 is awaited."""
    if finding.message.startswith("the process of rank") or finding.message.endswith("waiting for rank 0."):
        show(finding)


def _fail_together(follower: Engine, leader: Engine) -> None:
    follower.wait_until_ended()
    if follower.failure:
        leader.close(follower.failure)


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

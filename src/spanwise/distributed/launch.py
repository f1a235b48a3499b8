"""Starts an engine as a rank of a pipeline, or as all of them. Nothing here imports torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from spanwise.distributed.secret import new_secret, shared_secret
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig, Rank
from spanwise.findings import Finding
from spanwise.utils.subprocesses import Start, spawn


def as_rank(config: EngineConfig, rank: Rank) -> EngineConfig:
    rank = replace(rank, secret=rank.secret or shared_secret())
    return replace(config, rank=rank, stages=1, worker=f"{__package__}.worker:main")


@contextmanager
def running_engine(
    config: EngineConfig, notify: Callable[[Finding], None], start: Start = spawn
) -> Iterator[EngineClient]:
    """An engine whose stages all run on this machine. The client is rank 0's, which takes the requests."""
    with ExitStack() as stack:
        followers: list[EngineConfig] = []
        if (stages := config.stages) > 1:
            store = str(Path(stack.enter_context(TemporaryDirectory(prefix="spanwise-")), "store"))
            secret = new_secret()
            ranks = [Rank(number, stages, number, stages, store, secret=secret) for number in range(stages)]
            config, *followers = (as_rank(config, rank) for rank in ranks)
        leader = EngineClient(config, notify, start)
        for each in followers:
            follower = stack.enter_context(
                closing(EngineClient(replace(each, only_local_findings=True), notify, start))
            )
            threading.Thread(target=_fail_together, args=(follower, leader), daemon=True).start()
        with closing(leader):  # before the followers, or it would report them as lost
            yield leader


def _fail_together(follower: EngineClient, leader: EngineClient) -> None:
    follower.wait_until_ended()
    if follower.failure:
        leader.close(follower.failure)

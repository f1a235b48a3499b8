"""Starts an engine as one of its ranks, or as all of them, and its replicas too. Nothing here imports torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from spanwise.distributed.replicas.client import DEALER, ReplicasClient
from spanwise.distributed.secret import new_secret, shared_secret
from spanwise.engine.client import EngineClient, ServingClient, Siblings
from spanwise.engine.config import EngineConfig, Rank
from spanwise.findings import Finding
from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import Start, spawn

_RANK = f"{__package__}.worker"


def as_rank(config: EngineConfig, rank: Rank) -> EngineConfig:
    rank = replace(rank, secret=rank.secret or shared_secret())
    return replace(config, rank=rank, stages=1, worker=f"{_RANK}:main")


@contextmanager
def running_engine(
    config: EngineConfig, notify: Callable[[Finding], None], start: Start | None = None
) -> Iterator[ServingClient]:
    """A model whose replicas and ranks all run on this machine."""
    with ExitStack() as stack:
        if config.options.replica_count > 1:
            start = start or stack.enter_context(fork_server((DEALER, _RANK)))
            yield stack.enter_context(closing(ReplicasClient(config, notify, start, _running_ranks)))
        else:
            yield stack.enter_context(_running_ranks(config, notify, start or spawn))


@contextmanager
def _running_ranks(
    config: EngineConfig, notify: Callable[[Finding], None], start: Start, siblings: Siblings | None = None
) -> Iterator[EngineClient]:
    """One engine, with its stages or its shards. The client is rank 0's, which takes the requests."""
    with ExitStack() as stack:
        followers: list[EngineConfig] = []
        if (count := max(config.stages, config.options.shard_count)) > 1:
            store = str(Path(stack.enter_context(TemporaryDirectory(prefix="spanwise-")), "store"))
            secret = new_secret()
            ranks = [Rank(number, count, number, count, store, secret=secret) for number in range(count)]
            config, *followers = (as_rank(config, rank) for rank in ranks)
        leader = EngineClient(config, notify, start, siblings)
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

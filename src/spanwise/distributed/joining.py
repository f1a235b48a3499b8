"""What every rank's worker does first: read the checkpoint, find the other ranks, and check that they agree."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.tasks import require_generation
from spanwise.distributed.rank_info import RankInfo, check_agreement
from spanwise.distributed.rendezvous import Meeting, connect, rendezvous
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Progress
from spanwise.findings import findings_of
from spanwise.hardware import host
from spanwise.hardware.gpus import Gpu
from spanwise.planning.plan import Plan
from spanwise.runtime.loader import Loader


@dataclass(frozen=True)
class Assignment:
    """A follower's part of the plan, sent by rank 0. The follower replies with its number when it has loaded."""

    plan: Plan
    machine: Sequence[Gpu]


def join(config: EngineConfig, notify: Callable[[Any], None]) -> tuple[Checkpoint, Meeting]:
    """Return once all the ranks agree and are connected. A rank that can't take part still joins, to say why."""
    assert config.rank
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // config.rank.local_count, 1))
    if config.options.shard_count > 1:
        host.sharers *= config.rank.local_count
    try:
        options, flag = config.options, "--tensor-parallel"
        if options.shard_count == 1:  # the flags that choose GPUs are each stage's own. The planner gets their choice
            options, flag = replace(options, gpus="all", max_memory=None, device_map=None), "--stages"
        require_generation(config.model, config.options, why=f"runs without {flag}")
        checkpoint = Loader.read(config.model, options)
        info = RankInfo.of(config.rank, config.options, checkpoint)
    except Exception as error:
        info = RankInfo(errors=findings_of(error))
    notify(Progress("meeting"))
    meeting = rendezvous(config.rank, info, config.restarted, notify)
    check_agreement(meeting.ranks)
    connect(meeting, config.rank)
    return checkpoint, meeting

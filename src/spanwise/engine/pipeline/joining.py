"""What every rank's worker does first."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.engine.messages import Progress
from spanwise.engine.pipeline.meeting import connect, meet
from spanwise.engine.pipeline.member import Member, check_agreement
from spanwise.engine.supervisor import Job
from spanwise.findings import findings_of
from spanwise.machine.gpus import Gpu
from spanwise.planning.plan import Plan
from spanwise.runtime.loading import Loader


@dataclass(frozen=True)
class Assignment:
    """From rank 0 to another. That answers with its number when it has loaded."""

    plan: Plan
    machine: Sequence[Gpu]


def join(job: Job, notify: Callable[[Any], None]) -> tuple[Checkpoint, list[Member]]:
    """Returns once all the ranks agree and are connected. One that can't take part still comes, to say why."""
    assert job.rank
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // job.rank.local_count, 1))
    try:
        # The flags that choose GPUs are each rank's own. The planner gets what they have chosen.
        checkpoint = Loader.read(job.model, replace(job.options, gpus="all", max_memory=None, device_map=None))
        member = Member.of(job.rank, job.options, checkpoint)
    except Exception as error:
        member = Member(trouble=findings_of(error))
    notify(Progress("meeting"))
    store, members = meet(job.rank, member, job.again, notify)
    check_agreement(members)
    connect(store, job.rank)
    return checkpoint, members

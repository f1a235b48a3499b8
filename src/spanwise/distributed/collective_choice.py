"""Chooses the ranks' collectives."""

import torch
import torch.distributed as dist

from spanwise.distributed.collective import HostCollective
from spanwise.findings import Finding
from spanwise.sharding.rule import Ranks


def choose_collective(
    plain: HostCollective, store: dist.Store, device: torch.device, direct: bool = False, limit: float | None = None
) -> tuple[Ranks, list[Finding]]:
    return plain, []

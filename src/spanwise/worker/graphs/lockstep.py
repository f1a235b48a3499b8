"""Lets the ranks of tensor parallelism decide alike while each records the same function.

NCCL requires that a collective which one rank has captured is captured by all.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from torch import nn


class Peers(Protocol):
    def agree(self, numbers: list[int]) -> set[int]:
        """The numbers that any rank has given. Raises `Uncapturable` if one has failed instead."""


recording_with: ContextVar[Peers | None] = ContextVar("recording_with", default=None)  # if all ranks are recording


def agree(modules: Sequence[nn.Module], eager: set[nn.Module]) -> None:
    """Go on only if every rank has got this far. Each of `modules` that is in `eager` on one is then so on all."""
    if peers := recording_with.get():
        eager.update(modules[at] for at in peers.agree([at for at, each in enumerate(modules) if each in eager]))

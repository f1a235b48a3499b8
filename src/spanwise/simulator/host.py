"""The host's memory. Named hardware says nothing of it, so there is plenty, unless a virtual GPU shares it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from spanwise.hardware import host
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched
from spanwise.utils.units import GiB

_PLENTY = 4096 * GiB


@contextmanager
def host_memory(rig: Rig) -> Iterator[None]:
    """The plenty is swap, which a plan counts on but the engine's cache doesn't: that has to be really there."""
    index = next((index for index, card in enumerate(rig.cards) if card.unified), None)
    real_memory, real_swap = psutil.virtual_memory, psutil.swap_memory

    def virtual_memory() -> Any:
        assert index is not None
        return real_memory()._replace(total=rig.cards[index].memory, available=rig.free_memory(index))

    if index is None:
        machine = patched(psutil, swap_memory=lambda: real_swap()._replace(total=_PLENTY, free=_PLENTY))
        container = patched(host, swap_left_in_container=lambda: sys.maxsize)
    else:
        machine = patched(psutil, virtual_memory=virtual_memory)
        container = patched(host, memory_left_in_container=lambda: sys.maxsize)
    with machine, container:
        yield

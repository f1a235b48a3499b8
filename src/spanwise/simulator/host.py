"""The host's memory, for a virtual GPU that shares it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil

from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched


def unified_host_memory(rig: Rig) -> AbstractContextManager[None]:
    index = next((index for index, card in enumerate(rig.cards) if card.unified), None)
    real = psutil.virtual_memory

    def virtual_memory() -> Any:
        assert index is not None
        return real()._replace(total=rig.cards[index].memory, available=rig.free_memory(index))

    return nullcontext() if index is None else patched(psutil, virtual_memory=virtual_memory)

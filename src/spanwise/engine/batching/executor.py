"""Runs the forward passes of a batch. In one process a pass is only deferred; a pipeline overlaps several."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Result = TypeVar("Result")
Around = Callable[[], AbstractContextManager[Any]]


class Executor:
    depth = 1  # how many steps may have been started and not finished

    def start(self, work: Callable[[], Result], around: Around) -> Callable[[], Result]:
        """Returns the function that finishes `work` and gives its result. `around()` is in force only while it runs."""

        def finish() -> Result:
            with around():
                return work()

        return finish

    def collective_rpc(self, rpc: Callable[..., Result], *args: Any) -> list[Result]:
        """Call `rpc(plan, *args)` on each other rank, with that rank's plan, and return the results."""
        return []

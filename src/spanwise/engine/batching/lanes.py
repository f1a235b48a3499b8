"""How a batcher's steps get run. In one process that is one at a time; a pipeline has several in flight."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Result = TypeVar("Result")
Around = Callable[[], AbstractContextManager[Any]]


class Lanes:
    depth = 1  # how many steps may have been started and not finished

    def start(self, work: Callable[[], Result], around: Around) -> Callable[[], Result]:
        """Returns the function that finishes `work`. `around()` is in force while, and only while, it runs."""

        def finish() -> Result:
            with around():
                return work()

        return finish

    def ask_others(self, question: Callable[..., Result], *args: Any) -> list[Result]:
        """`question(plan, *args)`, from each other process that holds a part of the model, with its own plan."""
        return []

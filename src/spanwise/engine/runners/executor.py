"""Runs the forward passes of a batch. In one process a pass is only deferred; a pipeline overlaps several."""

from collections.abc import Callable
from typing import Any, TypeVar

from spanwise.planning.plan import Plan

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

RPCS: dict[str, Callable[..., Any]] = {}  # the only functions that a rank calls at another's request


def rpc(function: Function) -> Function:
    """Allow a function in `collective_rpc`."""
    RPCS[f"{function.__module__}.{function.__qualname__}"] = function
    return function


class Executor:
    depth = 1  # how many steps may have been started and not finished

    def __init__(self, plan: Plan) -> None:
        self.plan = plan  # of this rank

    def start(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Returns the function that finishes `work` and gives its result."""
        return work

    def collective_rpc(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Call `function(plan, *args)` on each rank, with that rank's plan and KV cache, and return the results."""
        return [function(self.plan, *args)]

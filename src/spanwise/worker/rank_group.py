"""The processes that run a model's forward passes: this one alone, a pipeline's stages, or tensor-parallel ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from spanwise import verify
from spanwise.checkpoint.memo import memo_of
from spanwise.planning.plan import Plan
from spanwise.planning.whole_prompts import WholePrompts
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.loader import Loader
from spanwise.utils.memo import Memo

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

RPCS: dict[str, Callable[..., Any]] = {}  # the only functions that a rank calls at another's request


def rpc(function: Function) -> Function:
    """Allow a function in `collective_rpc`."""
    RPCS[f"{function.__module__}.{function.__qualname__}"] = function
    return function


class RankGroup:
    depth = 1  # how many steps may have been started and not finished
    shards = 1  # how many ranks each have a part of every layer

    def __init__(self, plan: Plan, memo: Memo | None = None, whole_prompts: WholePrompts | None = None) -> None:
        self.plan = plan  # of this rank
        self.memo = memo or Memo()  # of what earlier processes have measured of the model, as it is placed
        self.whole_prompts = whole_prompts  # on all the ranks' GPUs, where the plan is for chunks

    @classmethod
    def for_loaded(cls, loader: Loader, model: Any) -> "RankGroup":
        plan = loader.plan
        choices = plan.dtype, plan.attention, plan.experts_kernel, plan.device_map, plan.context, plan.speculation
        kernels = sorted(kernels_in_use(model)), sorted(verify.supervisor.barred)
        return cls(plan, memo_of(loader.checkpoint).under(choices, kernels), loader.whole_prompts)

    def lead(self, runner: Any) -> None:
        """Take note of the model's `ModelRunner`. Tensor-parallel ranks each make one, and follow this one's steps."""

    def start(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Run `work`, and return the function that gives its result. A pipeline returns while it is under way."""
        result = work()
        return lambda: result

    def collective_rpc(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Call `function(plan, *args)` on each rank, with that rank's plan and KV cache, and return the results."""
        return [function(self.plan, *args)]

"""What reading a prompt in one piece would take, on GPUs that were planned for reading it in chunks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from spanwise.findings import Finding, refusal
from spanwise.hardware.attention import Capability
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.plan import Plan
from spanwise.planning.tracing.footprint import Footprint
from spanwise.utils.units import counted, format_size

_SHORTEST = 64  # tokens. No shorter context is worth serving


@dataclass(frozen=True)
class WholePrompts:
    """For `spanwise.load`, and for a model or a request that the engine can't chunk after all."""

    problem: PlacementProblem  # with the needs of an engine that reads each prompt in one step
    plan: Plan
    tracing: Callable[[], AbstractContextManager[None]]  # what must be in force while the model's code is traced

    def longest_context(self, limit: int, cause: str) -> int:
        """The longest up to `limit` that fits with the blocks where they are. If none does, it refuses with `cause`."""
        if self._measure(limit).fits:
            return limit
        for start in (min(max(self.plan.prefill_chunk or 0, _SHORTEST), limit), min(_SHORTEST, limit)):
            if (layout := self._measure(start)).fits:
                with self.tracing():
                    return self.problem.longest_context(start, limit - 1, self.plan.device_map)
        message = f"{cause}, which the plan didn't foresee. Even {start} tokens take {_shortage(layout)}."
        raise refusal("out-of-memory", message, "allow it more memory or more GPUs, or use --quantize 4bit")

    def activations(self, context: int) -> list[int]:
        """On each GPU, without the graphs."""
        return [gpu.activations - gpu.graphs for gpu in self._measure(context).allocations]

    def shortage(self, inputs: dict[str, Any]) -> str | None:
        """What `generate()` lacks to read this prompt, in words. None if it has enough."""

        def footprint(capability: Capability) -> Footprint:
            return self.problem.needs.whole_profiler.of_prompt(inputs, capability)

        return _shortage(self._measure(inputs["input_ids"].shape[1], footprint)) or None

    def note_on_load(self) -> Finding | None:
        """A note, if `spanwise.load` wouldn't fit these GPUs."""
        problem, context = replace(self.problem, needs=self.problem.needs.of_load, draft=0), self.plan.context
        with self.tracing():
            if problem.options.device_map is None:
                layout = replace(problem, by_speed=False).lay_out(context, problem.options.offload)
            else:
                layout = problem.measure(self.plan.device_map, context)
        if layout.fits:
            return None
        message = (
            f"spanwise.load would need {format_size(layout.shortfall)} more on these GPUs, "
            f"because generate() reads {counted(context, 'token')} in one piece."
        )
        return Finding("out-of-memory", message, "use spanwise.Engine; spanwise.plan() plans for load", "note")

    def _measure(self, context: int, footprint: Callable[[Capability], Footprint] | None = None) -> Layout:
        with self.tracing():
            return self.problem.measure(self.plan.device_map, context, footprint)


def _shortage(layout: Layout) -> str:
    return "; and ".join(
        f"{format_size(gpu.needed)} on GPU {gpu.index}, which has {format_size(gpu.available)}"
        for gpu in layout.allocations
        if gpu.needed > gpu.available
    )

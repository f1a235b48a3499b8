"""Words why a model doesn't fit: by how much, what takes the memory, and what would help."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spanwise.findings import Finding
from spanwise.planning.gpu_selection import available
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.levers import LONG_CONTEXT, SHORTEST_CONTEXT
from spanwise.planning.plan import Remedy
from spanwise.utils.units import counted, format_size

_ABSENT = {"device_map": "device map"}


def too_large(
    problem: PlacementProblem, layout: Layout, context: int, images: int, remedies: Sequence[Remedy]
) -> Finding:
    def total(part: str) -> int:
        return sum(getattr(gpu, part) for gpu in layout.allocations)

    if len(layout.allocations) == 1 or layout.shortfall == total("needed") - total("available"):
        gpus = counted(len(layout.allocations), "GPU")
        where = f"it needs {format_size(total('needed'))} on {gpus} with {format_size(total('available'))} available"
    else:
        where = "; ".join(
            f"GPU {gpu.index} needs {format_size(gpu.needed)} and has {format_size(gpu.available)}"
            for gpu in layout.allocations
            if gpu.needed > gpu.available
        )
    activations = f"activations with {counted(images, 'picture')}" if images else "activations"
    drafter = "MTP head" if problem.needs.head else "draft model"
    names = {"weights": "weights", "cache": "KV cache", "activations": activations, "draft": drafter}
    parts = [f"{names[part]} {format_size(total(part))}" for part in sorted(names, key=total)[::-1] if total(part)]
    message = (
        f"the model is {format_size(layout.shortfall)} too large at {counted(context, 'token')}: {where}.\n"
        f"What takes the memory: {', '.join(parts)}."
    )
    unlimited = replace(problem.options, max_memory=None)
    held_back = sum(available(gpu, unlimited, layout.cpu_weights) for gpu in problem.gpus) - total("available")
    if held_back:
        message += f"\n--max-memory, or a server's other models, keep a further {format_size(held_back)} from it."
    room = "allow it more memory" if held_back else "larger GPUs"
    nothing = f"nothing fits, even with {min(context, SHORTEST_CONTEXT)} tokens; use a smaller model, or {room}"
    return Finding("out-of-memory", message, listed(remedies) or nothing)


def listed(remedies: Sequence[Remedy]) -> str:
    return "\n  ".join(["any one of these makes it fit:", *(each.text for each in remedies)]) if remedies else ""


def remedy_text(changes: dict[str, Any], cards: Sequence[str], images: int, offloaded: int) -> str:
    """`changes` are `load`'s keywords. `images` and the `offloaded` bytes are those of the plan that they lead to."""
    parts = [f"no {_ABSENT[name]}" for name, value in changes.items() if value is None]
    parts += filter(None, [" ".join(_flag(name, value) for name, value in changes.items() if value is not None)])
    parts += [f"{counted(len(cards), 'more GPU')} like the {cards[0]}"] if cards else []
    text = " and ".join(parts) + ", for text alone" * (changes.get("images") == 0)
    if changes.get("context", LONG_CONTEXT) < LONG_CONTEXT and images:
        text += ", with room for fewer or smaller pictures"
    if offloaded:
        text += f", which runs {format_size(offloaded)} of the weights on the CPU, much more slowly"
    return text


def _flag(name: str, value: Any) -> str:
    written = ",".join(map(str, value)) if isinstance(value, list) else value
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {written}")


def is_shortfall(finding: Finding) -> bool:
    """Whether it says that a plan doesn't fit."""
    return finding.cause == "out-of-memory" and finding.severity == "error"

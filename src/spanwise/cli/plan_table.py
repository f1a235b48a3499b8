"""Draws a plan on the terminal."""

import itertools
from collections.abc import Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from spanwise.config import NO_SPECULATION
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.utils.terminal import printable
from spanwise.utils.units import counted, format_size

_BAR = 24
_PARTS = (("weights", "█", "blue"), ("cache", "▓", "magenta"), ("activations", "▒", "yellow"))
_DRAFT = "draft", "░", "green"


def plan_table(plan: Plan) -> Group:
    verdict = ("fits", "bold green") if plan.fits else ("does not fit", "bold red")
    lines: list[Text | Table] = [Text.assemble((printable(plan.model), "bold"), " ", verdict), Text()]
    ranks = len(plan.ranks) // max(len(plan.replicas), 1)
    shares = [
        f"replica {at // ranks}, " * bool(plan.replicas) + f"rank {at % ranks}: {share.summary}"
        for at, share in enumerate(plan.ranks)
    ]
    for allocation, share in zip(plan.gpus, shares or [""] * len(plan.gpus), strict=False):
        lines += [*_allocation(allocation, share or _ranges(allocation.blocks)), Text()]
    if plan.ranks and not plan.gpus:
        for rank, share in zip(plan.ranks, shares, strict=True):
            lines += [
                Text.assemble(("CPU", "bold"), f"  weights {format_size(rank.weights)}  ", (share, "dim")),
                Text(),
            ]
    elif plan.cpu_weights:
        lines += [Text.assemble(("CPU", "bold"), f"  weights {format_size(plan.cpu_weights)}"), Text()]

    room = f"{counted(plan.context, 'token')}, batch {plan.batch}" + f", {counted(plan.images, 'image')}" * bool(
        plan.images
    )
    chosen = {
        "gpus": ", ".join(str(allocation.index) for allocation in plan.gpus),
        "split": counted(sum(len(allocation.blocks) for allocation in plan.gpus), "block"),
        "sharding": counted(ranks, "rank"),
        "dtype": plan.dtype,
        "attention": plan.attention,
        "quantization": plan.quantization,
        "context": room,
        "speculation": plan.speculation or NO_SPECULATION,
    }
    reasons = Table.grid("", "", "", padding=(0, 2))
    for topic, reason in plan.reasons.items():
        reasons.add_row(Text(topic, style="bold"), Text(chosen.get(topic) or ""), Text(reason, style="dim"))
    if speed := plan.speed:
        rates = f"prefill {_rough(speed.prefill)}, decode {_rough(speed.decode)} tokens/s"
        how = f"estimated from the cards' peaks, for one request of {counted(plan.context, 'token')}; expect less"
        reasons.add_row(Text("speed", style="bold"), Text(rates), Text(how, style="dim"))
        if speed.speculative_decode:
            rate = f"decode {_rough(speed.speculative_decode)} tokens/s with drafts"
            how = f"estimated likewise, if {speed.acceptance_rate:.0%} of the draft tokens are accepted"
            reasons.add_row("", Text(rate), Text(how, style="dim"))
    return Group(*lines, reasons)


def _rough(rate: float) -> str:
    """With two significant digits."""
    return f"~{float(f'{rate:.2g}'):,.10g}"


def _allocation(allocation: GpuAllocation, holds: str) -> list[Text]:
    scale = _BAR / max(allocation.needed, allocation.available, 1)
    bar, legend, filled = Text("  "), Text("  "), 0
    for part, symbol, colour in (*_PARTS, _DRAFT) if allocation.draft else _PARTS:
        before, filled = filled, filled + getattr(allocation, part)
        bar.append(symbol * (round(filled * scale) - round(before * scale)), colour)
        legend.append_tokens([(symbol, colour), (f" {part} {format_size(getattr(allocation, part))}  ", "")])
        if part == "activations" and allocation.graphs:
            legend.append(f"(graphs {format_size(allocation.graphs)})  ", "dim")
    bar.append("·" * (_BAR - round(filled * scale)), "dim")
    over = allocation.needed > allocation.available
    bar.append(f"  {format_size(allocation.needed)} of {format_size(allocation.available)}", "bold red" if over else "")
    bar.append(f", after a reserve of {format_size(allocation.reserve)}", "dim")
    heading = Text.assemble((f"GPU {allocation.index}", "bold"), f"  {allocation.name}  ", (holds, "dim"))
    return [heading, bar, legend]


def _ranges(names: Sequence[str]) -> str:
    """Block names with their runs of numbers joined, such as "model.layers.0-19"."""
    numbered = [name.rpartition(".") for name in names]

    def run(entry: tuple[int, tuple[str, str, str]]) -> object:
        position, (stack, _, number) = entry
        return stack, int(number) - position if number.isdigit() else number

    runs = [[parts for _, parts in group] for _, group in itertools.groupby(enumerate(numbered), run)]
    return ", ".join("".join(group[0]) + (f"-{group[-1][2]}" if len(group) > 1 else "") for group in runs)

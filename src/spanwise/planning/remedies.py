"""When a model doesn't fit: by how much, and which changes would make it. Each one is planned for real."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from spanwise.findings import Finding
from spanwise.machine.gpus import Gpu
from spanwise.options import QUANTIZATIONS
from spanwise.planning.demand import Demand
from spanwise.planning.layout import Layout, Site
from spanwise.units import counted, format_size

_SHORTEST_CONTEXT = 128
_MOST_EXTRA_GPUS = 16


def too_large(layout: Layout, context: int, remedies: Sequence[str]) -> Finding:
    needed, room = (sum(getattr(share, part) for share in layout.shares) for part in ("needed", "available"))
    if len(layout.shares) == 1 or layout.shortfall == needed - room:
        where = (
            f"it needs {format_size(needed)} on {counted(len(layout.shares), 'GPU')} with {format_size(room)} available"
        )
    else:
        where = "; ".join(
            f"GPU {share.index} needs {format_size(share.needed)} and has {format_size(share.available)}"
            for share in layout.shares
            if share.needed > share.available
        )
    message = f"the model is {format_size(layout.shortfall)} too large at {counted(context, 'token')}: {where}."
    fix = "any one of these makes it fit:\n" + "\n".join(f"  {remedy}" for remedy in remedies)
    return Finding("out-of-memory", message, fix if remedies else "no single change is enough; use a smaller model")


def remedies(site: Site, context: int, spare: Sequence[Gpu], quantized: Callable[[str], Demand]) -> Iterator[str]:
    """`spare` are the machine's other GPUs."""
    if context > _SHORTEST_CONTEXT and site.lay_out(_SHORTEST_CONTEXT).fits:
        yield f"--context {site.longest_context(_SHORTEST_CONTEXT, context - 1)}"

    current = site.demand.quantization
    for name in QUANTIZATIONS:
        if current and (current.stored or current.bits <= int(name[0])):
            continue
        demand = quantized(name)
        assert demand.quantization
        if demand.quantization.runs_on(site.gpus) and replace(site, demand=demand).lay_out(context).fits:
            yield f"--quantize {name}"

    if more := _more_gpus(site, context, spare):
        yield more

    if not (site.options.offload or site.demand.seams) and (layout := site.lay_out(context, offload=True)).fits:
        yield f"--offload, which runs {format_size(layout.cpu_weights)} of the weights on the CPU, much more slowly"


def _more_gpus(site: Site, context: int, spare: Sequence[Gpu]) -> str | None:
    largest = max(site.gpus, key=lambda gpu: gpu.total)
    first_new = max(gpu.index for gpu in (*site.gpus, *spare)) + 1
    bought = [replace(largest, index=first_new + offset, free=largest.total) for offset in range(_MOST_EXTRA_GPUS)]
    gpus = list(site.gpus)
    for extra in (*spare, *bought):
        gpus.append(extra)
        larger = replace(site, gpus=gpus, options=replace(site.options, gpus="all"))
        if sum(gpu.free for gpu in gpus) > site.demand.weights.total and larger.lay_out(context).fits:
            if extra in spare:
                return "--gpus " + ",".join(str(gpu.index) for gpu in gpus)
            return f"{counted(extra.index - first_new + 1, 'more GPU')} like the {largest.name}, {len(gpus)} in all"
    return None

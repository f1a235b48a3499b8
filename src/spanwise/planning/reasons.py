"""Why a plan is as it is, in words, by topic."""

from collections.abc import Iterator

from spanwise.options import DEFAULT_CONTEXT
from spanwise.planning.demand import pins_experts
from spanwise.planning.layout import Layout, Site
from spanwise.units import counted, format_size


def placement_reasons(site: Site, layout: Layout, context: int) -> Iterator[tuple[str, str]]:
    options = site.options
    if options.device_map is not None:
        yield "gpus", "as the device map has them"
    elif site.gpus:
        enough = layout.fits and not layout.cpu_weights
        chosen = f"the fewest that hold {counted(context, 'token')}" if enough else "all there are"
        yield "gpus", chosen if options.gpus is None else "as asked"
        yield "split", "whole blocks in order, with the fullest GPU as empty as it can be"
    if len(site.gpus) > 1:
        direct = "each is tested at loading, and used if it passes"
        yield "links", direct if options.links == "direct" else "through the host, which no bad link can affect"


def size_reasons(site: Site, context: int, longest: int | None) -> Iterator[tuple[str, str]]:
    options, demand = site.options, site.demand
    if demand.quantization:
        shrunk = sum(demand.weights.by_name.get(f"{name}.weight", 0) for name in demand.quantized)
        which = (
            f"the language model's linear layers; the other {format_size(demand.weights.total - shrunk)} stay full-size"
        )
        yield "quantization", "as saved" if demand.quantization.stored else which
    if pins_experts(demand.model, options):
        yield "experts", "grouped_mm, since the other kernel copies an expert for each token"
    why = "as asked" if options.context else "the default" if context == DEFAULT_CONTEXT else "the model's limit"
    stretches = longest and longest > context and site.gpus
    yield "context", f"{why}; up to {longest:,} fit on these GPUs" if stretches else why

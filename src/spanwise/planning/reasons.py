"""Words the reasons for a plan's choices, by topic."""

from collections.abc import Iterator

from spanwise.config import DEFAULT_CONTEXT
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.utils.units import counted, format_size


def placement_reasons(problem: PlacementProblem, layout: Layout, planned_context: int) -> Iterator[tuple[str, str]]:
    options = problem.options
    if options.device_map is not None:
        yield "gpus", "as the device map has them"
    elif problem.gpus:
        enough = layout.fits and not layout.cpu_weights
        chosen = f"the fewest that hold {counted(planned_context, 'token')}" if enough else "all there are"
        yield "gpus", chosen if options.gpus is None else "as asked"
        yield "split", "whole blocks in order, with the fullest GPU as empty as it can be"
    if len(problem.gpus) > 1:
        direct = "each is tested at loading, and used if it passes"
        yield "links", direct if options.links == "direct" else "through the host, which no bad link can affect"


def size_reasons(
    problem: PlacementProblem, planned_context: int, longest: int | None, experts_kernel: str | None
) -> Iterator[tuple[str, str]]:
    options, needs = problem.options, problem.needs
    if needs.quantization:
        shrunk = sum(needs.weights.by_name.get(f"{name}.weight", 0) for name in needs.quantized)
        which = (
            f"the language model's linear layers; the other {format_size(needs.weights.total - shrunk)} stay full-size"
        )
        yield "quantization", "as saved" if needs.quantization.stored else which
    if experts_kernel:
        yield "experts", f"{experts_kernel}, since the other kernel copies an expert for each token"
    why = (
        "as asked"
        if options.requested_context
        else "the default"
        if planned_context == DEFAULT_CONTEXT
        else "the model's limit"
    )
    has_longer = longest and longest > planned_context and problem.gpus
    yield "context", f"{why}; up to {longest:,} fit on these GPUs" if has_longer else why

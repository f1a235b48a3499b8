"""The findings of a plan, apart from whether it fits."""

from collections.abc import Iterable, Iterator
from typing import Any

from spanwise.checkpoint.adapters import check_adapter
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.settings import check_settings
from spanwise.checkpoint.tokens import check_tokens
from spanwise.checkpoint.weights import WeightMatch, check_weights
from spanwise.findings import Finding, SpanwiseError
from spanwise.planning.blocks import blocks_by_name
from spanwise.planning.host import check_host
from spanwise.planning.layout import Layout, PlacementProblem, planned_context
from spanwise.planning.precision import overflows_float16
from spanwise.quantization.checks import check_bitsandbytes, check_recipe, check_settings_of
from spanwise.quantization.library import LIBRARY_NAMES, LibraryQuantization
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.quantization.scheme import Quantization


def check_checkpoint(
    checkpoint: Checkpoint, quantization: Quantization | None, model: Any, matches: list[WeightMatch]
) -> Iterator[Finding]:
    """Check the files, and the options that depend on them. `model` is a skeleton, which an adapter will change."""
    options = checkpoint.options
    yield from _check_tensors(checkpoint, quantization, model, matches)
    yield from checkpoint.config_findings
    yield from check_settings(checkpoint, model)
    if isinstance(quantization, PackedCheckpoint):
        yield from check_settings_of(checkpoint, quantization)
    if checkpoint.adapter:
        yield from check_adapter(checkpoint, model, bool(quantization or options.quantize))
    try:
        yield from check_tokens(checkpoint, model)
    except SpanwiseError as error:
        yield from error.findings
    else:
        yield from checkpoint.picture_findings
    if quantization and options.quantize:
        message = f"--quantize {options.quantize} is ignored: the model is in {quantization.title} already."
        yield Finding("quantization", message, severity="warning")
    context, limit = options.requested_context, checkpoint.context_limit
    if context and limit and context > limit:
        message = f"the context of {context:,} tokens is beyond the {limit:,} that the model was made for."
        yield Finding("context-overflow", message, f"--context {limit}", "warning")


def _check_tensors(
    checkpoint: Checkpoint, quantization: Quantization | None, model: Any, matches: list[WeightMatch]
) -> Iterable[Finding]:
    if not (isinstance(quantization, LibraryQuantization) and quantization.stored):
        return check_weights(checkpoint, model, matches, packed=False)
    refused = list(check_bitsandbytes(checkpoint, model, matches)) if quantization.method == "bitsandbytes" else []
    return refused or check_weights(checkpoint, model, matches, True, LIBRARY_NAMES.get(quantization.method, ""))


def check_layout(checkpoint: Checkpoint, problem: PlacementProblem, layout: Layout) -> Iterator[Finding]:
    """Check what depends on where the blocks went."""
    if quantization := problem.needs.quantization:
        if problem.needs.recipe:
            yield from check_recipe(quantization, problem.needs.recipe, blocks_by_name(problem.needs.model))
        yield from quantization.check(problem.gpus)
        if quantization.computes_in_float16 and problem.gpus and overflows_float16(checkpoint):
            family = checkpoint.text_config.model_type
            message = f"on a GPU, {quantization.title} computes in float16 whatever the dtype, and {family} overflows."
            yield Finding("fp16-overflow", message, "--quantize 8bit or 4bit in its place", "warning")
        if problem.gpus and layout.cpu_weights and not problem.needs.can_offload:
            message = f"blocks that are stored in {quantization.title} can't be offloaded to the CPU."
            yield Finding("quantization", message, "use more GPUs, or the original weights")
    if problem.options.kv_cache and (why := _without_kv_cache(problem, planned_context(checkpoint, problem.options))):
        yield Finding("usage", f"--kv-cache needs the engine's KV cache, and {why}.", "leave it out")
    for caveat in layout.caveats:
        yield Finding("estimate", f"memory beyond the weights is an estimate: {caveat}.", severity="note")
    yield from check_host(layout.cpu_weights, problem.options, bool(problem.gpus), layout.host_embedding)


def _without_kv_cache(problem: PlacementProblem, context: int) -> str | None:
    if problem.options.pools:
        return f"the task {problem.options.task} has none"
    if not problem.needs.for_engine:
        return "this plan is for load"
    whole = problem.needs.not_chunked(context, problem.gpus[0].capability) if problem.gpus else None
    return f"generate() answers for this model, because {whole.reason}" if whole and whole.uses_generate else None

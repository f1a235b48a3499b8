"""The findings of a plan, apart from whether it fits."""

from collections.abc import Iterator
from typing import Any

import psutil

from spanwise.checkpoint.adapters import check_adapter
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.tokens import check_tokens
from spanwise.checkpoint.weights import WeightMatch, check_weights
from spanwise.findings import Finding, SpanwiseError
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.precision import overflows_float16
from spanwise.quantization.scheme import Quantization
from spanwise.utils.units import format_size


def check_checkpoint(checkpoint: Checkpoint, model: Any, matches: list[WeightMatch]) -> Iterator[Finding]:
    """Check the files, and the options that depend on them. `model` is a skeleton, which an adapter will change."""
    options, quantization = checkpoint.options, Quantization.of(checkpoint, None)
    yield from check_weights(checkpoint, model, matches, packed=bool(quantization and quantization.stored))
    yield from checkpoint.config_findings
    if checkpoint.adapter:
        yield from check_adapter(
            checkpoint.adapter, checkpoint.adapter_headers, model, bool(quantization or options.quantize)
        )
    try:
        yield from check_tokens(checkpoint, model)
    except SpanwiseError as error:
        yield from error.findings
    else:
        tiling = getattr(checkpoint.processor, "image_processor", checkpoint.family)
        if options.max_tiles and not {"max_patches", "max_tiles"} & set(dir(tiling)):
            yield Finding("image", "--max-tiles is ignored: this model has no such setting.", severity="warning")
    if quantization and options.quantize:
        message = f"--quantize {options.quantize} is ignored: the model is in {quantization.title} already."
        yield Finding("quantization", message, severity="warning")
    if "gguf_file" in checkpoint.model_arguments:
        message = "transformers expands a GGUF file to full size, and it is planned so."
        yield Finding("quantization", message, "llama.cpp keeps it quantized", "warning")
    context, limit = options.requested_context, checkpoint.context_limit
    if context and limit and context > limit:
        message = f"the context of {context:,} tokens is beyond the {limit:,} that the model was made for."
        yield Finding("context-overflow", message, f"--context {limit}", "warning")


def check_layout(checkpoint: Checkpoint, problem: PlacementProblem, layout: Layout) -> Iterator[Finding]:
    """Check what depends on where the blocks went."""
    if quantization := Quantization.of(checkpoint, problem.options.quantize):
        yield from quantization.check(problem.gpus)
        if quantization.computes_in_float16 and problem.gpus and overflows_float16(checkpoint):
            family = checkpoint.text_config.model_type
            message = f"on a GPU, {quantization.title} computes in float16 whatever the dtype, and {family} overflows."
            yield Finding("fp16-overflow", message, "use 4 bits", "warning")
        if quantization.stored and problem.gpus and layout.cpu_weights:
            message = f"blocks that are stored in {quantization.title} can't be offloaded to the CPU."
            yield Finding("quantization", message, "use more GPUs, or the original weights")
    for caveat in layout.caveats:
        yield Finding("estimate", f"memory beyond the weights is an estimate: {caveat}.", severity="note")
    host, size = psutil.virtual_memory().total, format_size(layout.cpu_weights)
    beyond = f" That is more than this machine's {format_size(host)} of memory." if layout.cpu_weights > host else ""
    if layout.cpu_weights and problem.gpus:
        message = f"{size} of the weights run on the CPU, much more slowly.{beyond}"
        yield Finding("offload", message, severity="warning")
    elif beyond:
        fix = "use GPUs; to plan for some, add --simulate 2xRTX4090"
        yield Finding("out-of-memory", f"the weights take {size}.{beyond}", fix)

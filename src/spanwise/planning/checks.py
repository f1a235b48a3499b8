"""The findings of a plan, apart from whether it fits."""

from collections.abc import Iterator
from typing import Any

import psutil

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.tokens import check_tokens
from spanwise.checkpoint.weights import WeightMatch, check_weights
from spanwise.findings import Finding, SpanwiseError
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.quantization.scheme import Quantization
from spanwise.utils.units import format_size
from spanwise.utils.versions import installed


def check_checkpoint(checkpoint: Checkpoint, model: Any, matches: list[WeightMatch]) -> Iterator[Finding]:
    """Check the files, and the options that depend on them. `model` is the checkpoint's skeleton."""
    options, quantization = checkpoint.options, Quantization.of(checkpoint, None)
    yield from check_weights(checkpoint, model, matches, packed=bool(quantization and quantization.stored))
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
    if checkpoint.adapter:
        yield from checkpoint.adapter_headers.findings
        if not checkpoint.adapter_headers.files:
            yield Finding("model-missing", f"there is no adapter_model.safetensors in {checkpoint.adapter.name}.")
        if installed("peft") is None:
            yield Finding("package-missing", "an adapter needs peft, not installed here.", "pip install peft")
    if options.requested_context and options.requested_context > (
        limit := checkpoint.context_limit or options.requested_context
    ):
        message = (
            f"the context of {options.requested_context:,} tokens is beyond the {limit:,} that the model was made for."
        )
        yield Finding("context-overflow", message, f"--context {limit}", "warning")


def check_layout(checkpoint: Checkpoint, problem: PlacementProblem, layout: Layout) -> Iterator[Finding]:
    """Check what depends on where the blocks went."""
    if quantization := Quantization.of(checkpoint, problem.options.quantize):
        yield from quantization.check(problem.gpus)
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

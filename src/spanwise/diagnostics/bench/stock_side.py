"""Measures stock transformers. Runs in a child process, in which nothing of Spanwise's is patched in."""

import gc
import importlib
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch
import transformers

from spanwise.checkpoint.gguf.filenames import part_names
from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.generation import generate
from spanwise.diagnostics.bench.job import Answer, Job, Meter, Send, Size, Stage, StockArguments
from spanwise.diagnostics.bench.logits import compare
from spanwise.diagnostics.bench.measure import measure
from spanwise.diagnostics.bench.report import Placement
from spanwise.findings import Finding, refusal
from spanwise.hardware.gpus import describe_gpus
from spanwise.hardware.host import available_memory
from spanwise.utils.versions import DTYPE_ARGUMENT, TRANSFORMERS_5


def run(
    send: Send, meter: Meter | None, job: Job, arguments: StockArguments, engine: Placement, answers: list[Answer]
) -> None:
    send(Stage("loading", loads=True))
    model = _load(arguments, engine.dtype, job.options, send)
    gc.freeze()  # as for the engine
    send(_placement(model, engine.dtype))
    if not engine.quantization:  # another library's rounding of the weights gives other logits
        send(Stage("comparing logits"))
        send(compare(model, "stock", answers, engine, job.options.kv_cache))

    def prepare(sizes: Sequence[Size]) -> Callable[[], object]:
        prompts = [answer.prompt[: size.prompt_tokens] for size, answer in zip(sizes, cycle(answers))]
        return lambda: generate(model, prompts, max(size.new_tokens for size in sizes)).cpu()

    measure(prepare, job.workload, meter, send)


def _load(arguments: StockArguments, dtype: str, options: LoadOptions, send: Send) -> Any:
    keywords = {
        **({"use_kernels": False} if TRANSFORMERS_5 else {}),  # kernels from the Hub fail offline
        **arguments.keywords,
        DTYPE_ARGUMENT: getattr(torch, dtype),
        "device_map": "cpu" if options.device_map == "cpu" else "auto",
        "max_memory": _max_memory(options),
    }
    if len(part_names(keywords.get("gguf_file", ""))) > 1:  # it would read one, and leave the other weights random
        raise refusal("model-unsupported", "transformers can't load a GGUF file that is in parts.", "--skip-stock")
    if arguments.quantize and (config := _bitsandbytes_config(arguments.quantize, dtype, send)):
        keywords["quantization_config"] = config
    model = getattr(transformers, arguments.model_class).from_pretrained(arguments.location, **keywords)
    if arguments.adapter:
        model.load_adapter(arguments.adapter)
    return model


def _max_memory(options: LoadOptions) -> dict[int | str, int] | None:
    """Holds stock to the GPUs and the memory that the user has allowed. Without such options it chooses by itself."""
    if options.chooses_gpus and options.max_memory is None:
        return None
    limits: dict[int | str, int] = {}
    for gpu in describe_gpus():
        limit = options.memory_limit(gpu.index)
        if limit != 0 and (options.gpus is None or options.gpus == "all" or gpu.index in options.gpus):
            limits[gpu.index] = min(limit or gpu.free, gpu.free)
    return limits | {"cpu": options.host_limit or available_memory()}


def _bitsandbytes_config(quantize: str, dtype: str, send: Send) -> Any:
    try:
        importlib.import_module("bitsandbytes")
    except Exception:  # it is missing, or fails to load its library
        message = f"bitsandbytes can't be imported, so stock transformers runs unquantized, in {dtype}."
        send(Finding("package-missing", message, "pip install bitsandbytes", "note"))
        return None
    if quantize == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _placement(model: Any, dtype: str) -> Placement:
    places = (getattr(model, "hf_device_map", None) or {"": model.device}).values()
    devices = {f"cuda:{place}" if isinstance(place, int) else str(place) for place in places}
    method = getattr(model, "quantization_method", None)
    bits = "".join(f" {bits}-bit" for bits in (4, 8) if getattr(model, f"is_loaded_in_{bits}bit", False))
    return Placement(dtype, method and f"{getattr(method, 'value', method)}{bits}", tuple(sorted(devices)))

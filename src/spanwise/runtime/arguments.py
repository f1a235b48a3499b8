"""Translates a plan into the arguments of transformers' `from_pretrained`."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, GenerationConfig

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.dtypes import config_in
from spanwise.planning.blocks import place_of
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import Plan
from spanwise.quantization.library import EXPANDING, LibraryQuantization
from spanwise.quantization.linear import is_linear
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.utils.versions import DTYPE_ARGUMENT, TRANSFORMERS_5


def from_pretrained_arguments(checkpoint: Checkpoint, plan: Plan, needs: MemoryNeeds) -> dict[str, Any]:
    arguments = {
        **({"use_kernels": False} if TRANSFORMERS_5 else {}),  # kernels from the Hub fail offline
        **checkpoint.model_arguments,
        **checkpoint.source.hub,
        "config": config_in(checkpoint.config, plan.dtype),
        DTYPE_ARGUMENT: getattr(torch, plan.dtype),
        "device_map": _device_map(plan),
    }
    arguments.pop("code_revision", None)
    if checkpoint.gguf:  # transformers is given no file, and gets the tensors through `divert_weights`
        arguments["state_dict"] = {}
        arguments.pop("quantization_config", None)
        if arguments.get("generation_config") is None:
            arguments["generation_config"] = GenerationConfig(**checkpoint.gguf.generation)
    if plan.attention == "eager":
        arguments["attn_implementation"] = "eager"
    elif plan.attention == "flash" and not checkpoint.options.may_use_cpu and _supports_flash(checkpoint.model_class):
        arguments["attn_implementation"] = "flash_attention_2"
    quantization = needs.quantization
    if isinstance(quantization, PackedCheckpoint):
        _store_settings(arguments, None)
    elif isinstance(quantization, LibraryQuantization):
        if quantization.is_expanded:
            _store_settings(arguments, quantization.settings | EXPANDING[quantization.method])
        elif quantization.method == "bitsandbytes" and not quantization.stored:
            arguments["quantization_config"] = _bitsandbytes_config(quantization.settings, plan, needs)
    return arguments


def _store_settings(arguments: dict[str, Any], settings: dict[str, Any] | None) -> None:
    """Replace the checkpoint's `quantization_config`. Without one, transformers takes the model for unquantized."""
    arguments.pop("quantization_config", None)
    for config in (arguments["config"], arguments["config"].get_text_config()):
        vars(config).pop("quantization_config", None)
        vars(config).pop("compression_config", None)
    if settings:
        arguments["config"].quantization_config = settings


def _device_map(plan: Plan) -> dict[str, Any]:
    """For a rank on the CPU, "cpu" is spelled as a device: bitsandbytes would take the string for offloading."""
    if OTHER_RANK not in plan.device_map.values():
        return dict(plan.device_map)
    return {name: torch.device("cpu") if place == "cpu" else place for name, place in plan.device_map.items()}


def _supports_flash(model_class: Any) -> bool:
    return bool(getattr(model_class, "_supports_flash_attn" if TRANSFORMERS_5 else "_supports_flash_attn_2", False))


def _bitsandbytes_config(settings: dict[str, Any], plan: Plan, needs: MemoryNeeds) -> Any:
    """A config that quantizes exactly the layers that the plan counted as quantized."""
    offloads = bool(plan.gpus and plan.cpu_weights)
    unquantized = [OTHER_RANK, "cpu"] if offloads else [OTHER_RANK]
    skipped = [
        name
        for name, module in needs.model.named_modules()
        if is_linear(module) and (name not in needs.library_layers or place_of(name, plan.device_map) in unquantized)
    ]
    given = {name: value for name, value in settings.items() if name.startswith(("load_in", "llm_int8", "bnb_4bit"))}
    uses_host = "cpu" in plan.device_map.values() and any(gpu.index >= 0 for gpu in plan.gpus)  # if only the embedding
    planned = {"llm_int8_skip_modules": skipped, "llm_int8_enable_fp32_cpu_offload": offloads or uses_host}
    return BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": plan.dtype} | given | planned)

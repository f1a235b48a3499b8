"""Plans a checkpoint, and loads it as planned. transformers reads the files; Spanwise connects the devices."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig, modeling_utils

from spanwise.checkpoint.model import Checkpoint, read_checkpoint
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.findings import raise_errors, refusal, summary
from spanwise.machine.gpus import describe_gpus
from spanwise.options import Options
from spanwise.patching import SharedPatch, patched
from spanwise.planning.blocks import place_of
from spanwise.planning.demand import Demand, undecided_experts
from spanwise.planning.plan import Plan
from spanwise.planning.planner import Planner
from spanwise.planning.quantization import is_linear
from spanwise.runtime.placement import apply_map
from spanwise.runtime.routes import safe_copies
from spanwise.versions import DTYPE_ARGUMENT, TRANSFORMERS_5


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    plan: Plan
    demand: Demand

    @classmethod
    def prepare(cls, name_or_path: str | os.PathLike[str], options: Options) -> "Loader":
        checkpoint = read_checkpoint(name_or_path, options)
        return cls(checkpoint, *Planner(checkpoint, describe_gpus()).plan())

    def check(self) -> None:
        """Raise whatever stands in the way of loading."""
        raise_errors(self.plan.findings)
        if any(finding.cause == "weights-missing" for finding in self.plan.findings):
            message = (
                f"{self.checkpoint.name} has no weights: no model.safetensors, pytorch_model.bin or index of shards."
            )
            raise refusal("weights-missing", message, "copy them into that folder")

    def load(self) -> Any:
        self.check()
        checkpoint, device_map = self.checkpoint, self.plan.device_map
        try:
            with safe_copies.held(), _without_dispatch.held():
                model = checkpoint.model_class.from_pretrained(checkpoint.source.location, **self._arguments())
                if checkpoint.adapter:
                    model.hf_device_map = device_map
                    model.load_adapter(checkpoint.adapter.location)
                apply_map(model, device_map)
        except torch.cuda.OutOfMemoryError as error:
            message = f"a GPU ran out of memory while {checkpoint.name} was loading. {summary(error)}"
            raise refusal("out-of-memory", message, "see with nvidia-smi whether another program took it") from error
        except OSError as error:
            raise refusal(
                "checkpoint-damaged", f"can't read the weights of {checkpoint.name}. {summary(error)}"
            ) from error
        if "experts" in self.plan.reasons:
            for layer in undecided_experts(model):
                layer.config._experts_implementation_internal = "grouped_mm"
        settings, rows = getattr(model, "generation_config", None), embedding_rows(model)
        if settings and rows and (settings.pad_token_id or 0) >= rows:
            settings.pad_token_id = None  # generate() would look it up for each row of a batch that has finished
        return model

    def _arguments(self) -> dict[str, Any]:
        checkpoint, quantization = self.checkpoint, self.demand.quantization
        arguments = {
            **({"use_kernels": False} if TRANSFORMERS_5 else {}),  # kernels from the Hub fail offline
            **checkpoint.model_arguments,
            **checkpoint.source.hub,
            "config": checkpoint.config,
            DTYPE_ARGUMENT: getattr(torch, self.plan.dtype),
            "device_map": dict(self.plan.device_map),
        }
        arguments.pop("code_revision", None)
        if quantization and quantization.method == "bitsandbytes" and not quantization.stored:
            arguments["quantization_config"] = self._bitsandbytes_config(quantization.settings)
        return arguments

    def _bitsandbytes_config(self, settings: dict[str, Any]) -> Any:
        """Quantizes exactly the layers that the plan counted as quantized."""
        device_map, quantized = self.plan.device_map, self.demand.quantized
        offloads = bool(self.plan.gpus and self.plan.cpu_weights)
        skipped = [
            name
            for name, module in self.demand.model.named_modules()
            if is_linear(module) and (name not in quantized or (offloads and place_of(name, device_map) == "cpu"))
        ]
        own = {name: value for name, value in settings.items() if name.startswith(("load_in", "llm_int8", "bnb_4bit"))}
        ours = {"llm_int8_skip_modules": skipped, "llm_int8_enable_fp32_cpu_offload": offloads}
        return BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": self.plan.dtype} | own | ours)


@contextmanager
def _leave_dispatch_to_us() -> Iterator[None]:
    """Stop `from_pretrained` before accelerate's dispatch, which adds hooks and moves CPU blocks to `meta`."""
    changes: dict[str, Any] = {
        name: lambda *_, **__: None
        for name in ("accelerate_dispatch", "dispatch_model")
        if hasattr(modeling_utils, name)
    }
    if warm_up := getattr(modeling_utils, "caching_allocator_warmup", None):

        def try_to_warm_up(*args: Any, **kwargs: Any) -> None:
            with suppress(RuntimeError):  # it asks for a negative size on a GPU of under 1.2 GiB
                warm_up(*args, **kwargs)

        changes["caching_allocator_warmup"] = try_to_warm_up
    with patched(modeling_utils, **changes):
        yield


_without_dispatch = SharedPatch(_leave_dispatch_to_us)

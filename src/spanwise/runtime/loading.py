"""Plans a checkpoint, and loads it as planned. transformers reads the files; Spanwise connects the devices."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig, modeling_utils

from spanwise.checkpoint.model import Checkpoint, read_checkpoint
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.compat.environment import own_code_support
from spanwise.compat.legacy.classes import is_foreign
from spanwise.findings import Finding, raise_errors, refusal, summary
from spanwise.machine.attention import asked_kernel
from spanwise.machine.doctor.examination import RISK, probe_links
from spanwise.machine.gpus import Gpu, describe_gpus
from spanwise.options import Options
from spanwise.patching import SharedPatch, patched, setting
from spanwise.planning.blocks import place_of
from spanwise.planning.demand import Demand, pins_experts, undecided_experts
from spanwise.planning.plan import Plan
from spanwise.planning.planner import Planner
from spanwise.planning.quantization import is_linear
from spanwise.planning.stages import ELSEWHERE
from spanwise.quiet import drop_casting_notice
from spanwise.runtime.calls import Conduct
from spanwise.runtime.placement import apply_map
from spanwise.runtime.routes import safe_copies
from spanwise.runtime.skipping import skipping_others
from spanwise.versions import DTYPE_ARGUMENT, TRANSFORMERS_5

_CPU = torch.device("cpu")
_log = logging.getLogger("spanwise")
# True inside a `from_pretrained`, whose own calls and moves are not a program's.
loading = ContextVar("loading", default=False)


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    plan: Plan
    demand: Demand

    @classmethod
    def prepare(cls, name_or_path: str | os.PathLike[str], options: Options, model_class: Any = None) -> "Loader":
        with _reading(options, model_class):
            return cls.planned(read_checkpoint(name_or_path, options, model_class), describe_gpus())

    @staticmethod
    def read(name_or_path: str, options: Options) -> Checkpoint:
        with _reading(options, None):
            return read_checkpoint(name_or_path, options)

    @classmethod
    def planned(cls, checkpoint: Checkpoint, machine: Sequence[Gpu]) -> "Loader":
        with _reading(checkpoint.options, None):
            return cls(checkpoint, *Planner(checkpoint, machine).plan())

    @classmethod
    def assigned(cls, checkpoint: Checkpoint, machine: Sequence[Gpu], plan: Plan) -> "Loader":
        """For a part of a plan that another process has made."""
        with _reading(checkpoint.options, None):
            return cls(checkpoint, plan, Planner(checkpoint, machine).demand())

    def check(self) -> None:
        """Raise whatever stands in the way of loading."""
        raise_errors(self.plan.findings)
        if any(finding.cause == "weights-missing" for finding in self.plan.findings):
            message = (
                f"{self.checkpoint.name} has no weights: no model.safetensors, pytorch_model.bin or index of shards."
            )
            raise refusal("weights-missing", message, "copy them into that folder")

    def load(self, notify: Callable[[Finding], object] = _log.warning) -> Any:
        """Call `check` first. Returns what `from_pretrained` does."""
        checkpoint, plan = self.checkpoint, self.plan
        recast = checkpoint.options.dtype_name == "auto" and plan.dtype != checkpoint.dtype
        conduct = Conduct(plan.attention, getattr(torch, plan.dtype) if recast else None, self._prove_links(notify))
        drop_casting_notice()
        support = _support(checkpoint.options, checkpoint.model_class)
        try:
            with (
                support,
                setting(loading, True),
                _building(checkpoint.options, plan.attention),
                safe_copies.held(),
                _without_dispatch.held(),
                skipping_others(self.demand.packed, plan.device_map),
            ):
                loaded = checkpoint.model_class.from_pretrained(checkpoint.source.location, **self._arguments())
                model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
                if checkpoint.adapter:
                    model.hf_device_map = plan.device_map
                    model.load_adapter(checkpoint.adapter.location)
                apply_map(model, plan.device_map, conduct)
        except torch.cuda.OutOfMemoryError as error:
            message = f"a GPU ran out of memory while {checkpoint.name} was loading. {summary(error)}"
            raise refusal("out-of-memory", message, "see with nvidia-smi whether another program took it") from error
        except OSError as error:
            raise refusal(
                "checkpoint-damaged", f"can't read the weights of {checkpoint.name}. {summary(error)}"
            ) from error
        if pins_experts(self.demand.model, checkpoint.options):
            for layer in undecided_experts(model):
                layer.config._experts_implementation_internal = "grouped_mm"
        settings, rows = getattr(model, "generation_config", None), embedding_rows(model)
        if settings and rows and (settings.pad_token_id or 0) >= rows:
            settings.pad_token_id = None  # generate() would look it up for each row of a batch that has finished
        return loaded

    def _prove_links(self, notify: Callable[[Finding], object]) -> frozenset[tuple[int, int]]:
        if self.checkpoint.options.links != "direct" or len(self.plan.gpus) < 2:
            return frozenset()
        notify(Finding("peer-copy", RISK, severity="note"))
        links = probe_links([share.index for share in self.plan.gpus])
        if failed := [f"{link.source}->{link.target}: {link.detail}" for link in links if link.status != "ok"]:
            message = "\n".join(["these links didn't pass, so their tensors go through the host:", *failed])
            notify(Finding("peer-copy", message, "spanwise doctor says more", "warning"))
        return frozenset((link.source, link.target) for link in links if link.status == "ok")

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
        if ELSEWHERE in self.plan.device_map.values():  # bitsandbytes would take "cpu" beside another place for offload
            arguments["device_map"] |= {name: _CPU for name, place in self.plan.device_map.items() if place == "cpu"}
        arguments.pop("code_revision", None)
        wanted = {"flash": "flash_attention_2", "eager": "eager"}.get(self.plan.attention)
        if wanted == "eager" or (
            wanted and not checkpoint.options.may_use_cpu and _takes_flash(checkpoint.model_class)
        ):
            arguments["attn_implementation"] = wanted
        if quantization and quantization.method == "bitsandbytes" and not quantization.stored:
            arguments["quantization_config"] = self._bitsandbytes_config(quantization.settings)
        return arguments

    def _bitsandbytes_config(self, settings: dict[str, Any]) -> Any:
        """Quantizes exactly the layers that the plan counted as quantized."""
        device_map, quantized = self.plan.device_map, self.demand.quantized
        offloads = bool(self.plan.gpus and self.plan.cpu_weights)
        unquantized = [ELSEWHERE, "cpu"] if offloads else [ELSEWHERE]
        skipped = [
            name
            for name, module in self.demand.model.named_modules()
            if is_linear(module) and (name not in quantized or place_of(name, device_map) in unquantized)
        ]
        own = {name: value for name, value in settings.items() if name.startswith(("load_in", "llm_int8", "bnb_4bit"))}
        ours = {"llm_int8_skip_modules": skipped, "llm_int8_enable_fp32_cpu_offload": offloads}
        return BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": self.plan.dtype} | own | ours)


@contextmanager
def _reading(options: Options, model_class: Any) -> Iterator[None]:
    with _support(options, model_class), _building(options, options.attention.replace("flash", "auto")):
        yield


def _support(options: Options, model_class: Any) -> AbstractContextManager[None]:
    wanted = options.trust_remote_code or options.attention == "flash" or (model_class and is_foreign(model_class))
    return own_code_support.held() if wanted else nullcontext()


def _building(options: Options, attention: str) -> AbstractContextManager[None]:
    """A block that may run on the CPU must be built without its FlashAttention code."""
    return setting(asked_kernel, "eager" if options.may_use_cpu else attention)


def _takes_flash(model_class: Any) -> bool:
    return bool(getattr(model_class, "_supports_flash_attn" if TRANSFORMERS_5 else "_supports_flash_attn_2", False))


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

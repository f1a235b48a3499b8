"""Which weights are quantized, how large they then are, and whether this machine can run the format."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import Finding, Severity
from spanwise.machine.attention import Capability
from spanwise.machine.gpus import Gpu
from spanwise.planning.blocks import Block
from spanwise.torch_internals import allocation_size
from spanwise.versions import TRANSFORMERS_5, at_least, installed

_VISION = re.compile(r"vision|visual|image|audio|projector|connector|perceiver|resampler|merger|qformer", re.IGNORECASE)


@dataclass(frozen=True)
class _Format:
    title: str
    packages: tuple[str, ...]
    lowest: Capability = (0, 0)
    expands: bool = False  # where it can't run, transformers loads it at full size instead of failing


def _format(method: str, bits: int) -> _Format:
    older_8bit = bits == 8 and installed("bitsandbytes") and not at_least("bitsandbytes", "0.50")
    formats = {
        "bitsandbytes": _Format(f"{bits}-bit bitsandbytes", ("bitsandbytes",), (7, 5) if older_8bit else (6, 0)),
        "awq": _Format("AWQ", ("gptqmodel",) if TRANSFORMERS_5 else ("autoawq",), (7, 5)),
        "gptq": _Format("GPTQ", ("optimum", "gptqmodel")),
        "fp8": _Format("FP8", (), (8, 9), expands=TRANSFORMERS_5),
        "fbgemm_fp8": _Format("FBGEMM FP8", ("fbgemm-gpu-genai",), (9, 0)),
        "mxfp4": _Format("MXFP4", ("kernels", "triton"), (7, 5), expands=True),
        "compressed-tensors": _Format("compressed-tensors", ("compressed-tensors",)),
    }
    return formats.get(method, _Format(method, ()))


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int
    stored: bool  # the checkpoint is quantized already
    settings: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint, asked: str | None) -> "Quantization | None":
        stored = getattr(checkpoint.config, "quantization_config", None)
        stored = stored or getattr(checkpoint.text_config, "quantization_config", None)
        settings = stored or checkpoint.model_arguments.get("quantization_config")
        if not settings and asked:
            nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            settings = nf4 if asked == "4bit" else {"load_in_8bit": True}
        if not settings:
            return None
        settings = dict(settings) if isinstance(settings, dict) else settings.to_dict()
        method = settings.get("quant_method") or "bitsandbytes"
        method = str(getattr(method, "value", method)).lower()
        eight = settings.get("load_in_8bit") or "8" in method
        return cls(method, settings.get("bits") or (8 if eight else 4), bool(stored), settings)

    @property
    def title(self) -> str:
        return _format(self.method, self.bits).title

    def check(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        needs = _format(self.method, self.bits)
        severity: Severity = "warning" if needs.expands else "error"
        outcome = " It will be expanded to full size, and is planned so." if needs.expands else ""
        if missing := [package for package in needs.packages if installed(package) is None]:
            message = f"{needs.title} needs {' and '.join(missing)}, not installed here.{outcome}"
            yield Finding("quantization", message, f"pip install {' '.join(missing)}", severity)
        if old := [gpu for gpu in gpus if gpu.capability < needs.lowest]:
            lowest, has = (".".join(map(str, level)) for level in (needs.lowest, old[0].capability))
            message = (
                f"{needs.title} needs compute capability {lowest}, and GPU {old[0].index} ({old[0].name}) has {has}."
            )
            fix = "use newer GPUs" + (", or the original weights with --quantize 8bit or 4bit" if self.stored else "")
            yield Finding("quantization", message + outcome, fix, severity)

    def runs_on(self, gpus: Sequence[Gpu]) -> bool:
        return all(gpu.capability >= _format(self.method, self.bits).lowest for gpu in gpus)

    def is_expanded(self, gpus: Sequence[Gpu]) -> bool:
        return _format(self.method, self.bits).expands and (not gpus or any(self.check(gpus)))

    def targets(self, model: nn.Module, blocks: Sequence[Block]) -> dict[str, nn.Module]:
        """The linear layers of the language model's blocks, unless the settings have their own list of exceptions."""
        skipped = self.settings.get("llm_int8_skip_modules") or self.settings.get("modules_to_not_convert")
        patterns = [*(skipped or ()), *(getattr(model, "_keep_in_fp32_modules", None) or ())]
        exception = re.compile("|".join(rf"(^|\.){re.escape(name)}($|\.)" for name in patterns) or "(?!)")
        everywhere = skipped and self.method == "bitsandbytes"
        scopes = [("", model)] if everywhere else [(b.name, b.module) for b in blocks if not _VISION.search(b.name)]
        return {
            name: module
            for prefix, scope in scopes
            for name, module in scope.named_modules(prefix=prefix)
            if is_linear(module) and not exception.search(name)
        }

    def size(self, layer: nn.Module) -> int:
        """A layer's matrix with its scales, in bytes."""
        inputs, outputs = widths(layer)
        count = inputs * outputs
        if self.method != "bitsandbytes":
            groups = count // max(self.settings.get("group_size") or 128, 32)
            parts = [count * self.bits // 8, 3 * groups, 4 * inputs]
        elif self.bits == 8:
            parts = [count, 4 * outputs]
        elif self.settings.get("bnb_4bit_use_double_quant"):
            parts = [count // 2, count // 64, 4 * math.ceil(count / 64 / 256), 1024, 64, 4]
        else:
            parts = [count // 2, count // 16, 64]
        return sum(map(allocation_size, parts))

    def scratch(self, layer: nn.Module, itemsize: int) -> tuple[int, int]:
        """What its kernel takes for each row of input, and for each call."""
        inputs, outputs = widths(layer)
        if self.method == "bitsandbytes" and self.bits == 8:
            return 3 * inputs + 6 * outputs, 0  # the input in 16 and 8 bits, the product in 32 and 16
        return 0, inputs * outputs * itemsize  # the matrix, expanded


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def widths(layer: Any) -> tuple[int, int]:
    """Of its input and its output. GPT-2's Conv1D stores its matrix the other way round."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)

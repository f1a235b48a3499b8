"""A model's quantization: which layers it covers, how large they then are, and whether these GPUs can run it."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.newer import too_new
from spanwise.findings import Finding, Severity, refusal
from spanwise.hardware.gpus import Gpu
from spanwise.quantization.formats import format_of
from spanwise.quantization.linear import is_linear, widths
from spanwise.utils.torch_internals import allocation_size
from spanwise.utils.versions import installed

_VISION = re.compile(r"vision|visual|image|audio|projector|connector|perceiver|resampler|merger|qformer", re.IGNORECASE)


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int
    stored: bool  # the checkpoint is quantized already
    settings: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint, asked: str | None) -> "Quantization | None":
        """The checkpoint's own quantization, or else the one that was asked for. None if there is neither."""
        stored = getattr(checkpoint.config, "quantization_config", None)
        stored = stored or getattr(checkpoint.text_config, "quantization_config", None)
        settings = stored or checkpoint.model_arguments.get("quantization_config")
        if not settings and asked:
            nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            settings = nf4 if asked == "4bit" else {"load_in_8bit": True}
        if not settings:
            return None
        if not isinstance(settings, dict) and not hasattr(settings, "to_dict"):
            raise refusal("quantization", f"quantization_config must be a config or a dict, not {settings!r:.60}.")
        settings = dict(settings) if isinstance(settings, dict) else settings.to_dict()
        method = settings.get("quant_method") or "bitsandbytes"
        method = str(getattr(method, "value", method)).lower()
        eight = settings.get("load_in_8bit") or "8" in method
        return cls(method, settings.get("bits") or (8 if eight else 4), bool(stored), settings)

    @property
    def title(self) -> str:
        return format_of(self.method, self.bits).title

    def check(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        requirements = format_of(self.method, self.bits)
        severity: Severity = "warning" if requirements.expands else "error"
        outcome = " It will be expanded to full size, and is planned so." if requirements.expands else ""
        if missing := [package for package in requirements.packages if installed(package) is None]:
            message = f"{requirements.title} needs {' and '.join(missing)}, not installed here.{outcome}"
            yield Finding("quantization", message, f"pip install {' '.join(missing)}", severity)
        yield from self._check_settings()
        if old := [gpu for gpu in gpus if gpu.capability < requirements.min_capability]:
            lowest, has = (".".join(map(str, level)) for level in (requirements.min_capability, old[0].capability))
            message = (
                f"{self.title} needs compute capability {lowest}, and GPU {old[0].index} ({old[0].name}) has {has}."
            )
            fix = "use newer GPUs" + (", or the original weights with --quantize 8bit or 4bit" if self.stored else "")
            yield Finding("quantization", message + outcome, fix, severity)

    def _check_settings(self) -> Iterator[Finding]:
        if self.method != "bitsandbytes":
            if not any(self.method == name or name.startswith(f"{self.method}_") for name in AUTO_QUANTIZER_MAPPING):
                problem = (
                    f"it doesn't know the quantization method {self.method!r}, and would load the weights unscaled."
                )
                yield too_new(problem, None)
        elif not (self.settings.get("load_in_4bit") or self.settings.get("load_in_8bit")):
            message = "the bitsandbytes config asks for neither 4 nor 8 bits."
            yield Finding("quantization", message, "set load_in_4bit or load_in_8bit")
        elif self.bits == 4 and (kind := self.settings.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
            yield Finding("quantization", f"bitsandbytes has no bnb_4bit_quant_type {kind!r}.", "use nf4 or fp4")
        elif self.bits == 8 and self.settings.get("llm_int8_has_fp16_weight"):
            message = "llm_int8_has_fp16_weight keeps the weights in 16 bits, for training, so it saves no memory."
            yield Finding("quantization", message, "leave it out")

    @property
    def computes_in_float16(self) -> bool:
        """On a GPU, bitsandbytes' 8-bit product writes float16, whatever the model's dtype."""
        return self.method == "bitsandbytes" and self.bits == 8

    def runs_on(self, gpus: Sequence[Gpu]) -> bool:
        return all(gpu.capability >= format_of(self.method, self.bits).min_capability for gpu in gpus)

    def is_expanded(self, gpus: Sequence[Gpu]) -> bool:
        """Whether transformers would load the weights at full size on these GPUs."""
        return format_of(self.method, self.bits).expands and (not gpus or any(self.check(gpus)))

    def targets(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """The layers to quantize, by name: the linear ones of the language model's blocks, or all but a skip list.

        A layer whose weight is tied to another, as a head's often is to the embedding, stays as it is.
        """
        skipped = self.settings.get("llm_int8_skip_modules") or self.settings.get("modules_to_not_convert")
        patterns = [*(skipped or ()), *(getattr(model, "_keep_in_fp32_modules", None) or ())]
        everywhere = skipped and self.method == "bitsandbytes"
        scopes = (
            {"": model} if everywhere else {name: block for name, block in blocks.items() if not _VISION.search(name)}
        )
        owners = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        return {
            name: module
            for prefix, scope in scopes.items()
            for name, module in scope.named_modules(prefix=prefix)
            if is_linear(module)
            and owners[module.get_parameter("weight")] == 1
            and not any(_names(each, name) for each in patterns)
        }

    def size(self, layer: nn.Module) -> int:
        """The bytes of a layer's quantized matrix, with its scales."""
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
        """The temporary bytes that a layer's kernel takes: for each row of input, and for each call."""
        inputs, outputs = widths(layer)
        if self.method == "bitsandbytes" and self.bits == 8:
            return 3 * inputs + 6 * outputs, 0  # the input in 16 and 8 bits, the product in 32 and 16
        return 0, inputs * outputs * itemsize  # the matrix, expanded


def _names(pattern: str, layer: str) -> bool:
    """Whether an entry of a skip list covers a layer: as a part of its name, or as a regular expression."""
    with suppress(re.error):
        if re.match(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))", layer):
            return True
    return f".{pattern}." in f".{layer}." or layer.endswith(pattern)

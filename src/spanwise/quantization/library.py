"""Quantization that transformers loads through another library: what that needs, and how large the layers then are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from spanwise.checkpoint.newer import too_new
from spanwise.findings import Finding
from spanwise.hardware.builds import Capability
from spanwise.hardware.gpus import Gpu
from spanwise.quantization.linear import is_stock_linear, widths
from spanwise.quantization.scheme import Quantization
from spanwise.quantization.targets import is_listed, kept_in_float32, language_blocks, layers_in
from spanwise.utils.torch_internals import allocation_size
from spanwise.utils.versions import TRANSFORMERS_5, at_least, installed

# With these settings a stored format is expanded as it loads. Left alone, that depends on the current GPU, or happens
# at the first forward pass.
EXPANDING: dict[str, dict[str, bool]] = {
    "fp8": {"dequantize": True},
    "mxfp4": {"dequantize": True},
    "compressed-tensors": {"dequantize": True} if at_least("transformers", "5.27") else {"run_compressed": False},
}
# Patterns for what transformers reads beside a layer's matrix, in the formats that it reads by rules of its own.
LIBRARY_NAMES = {"bitsandbytes": r"\.weight\b|SCB$", "fp8": r"\.weight$|scale", "mxfp4": r"\.weight$|blocks|scales"}


@dataclass(frozen=True)
class _Library:
    title: str
    packages: tuple[str, ...] = ()
    min_capability: Capability = (0, 0)


def _library_for(method: str, bits: int, stored: bool) -> _Library:
    older_8bit = bits == 8 and installed("bitsandbytes") and not at_least("bitsandbytes", "0.50")
    libraries = {
        "bitsandbytes": _Library(f"{bits}-bit bitsandbytes", ("bitsandbytes",), (7, 5) if older_8bit else (6, 0)),
        "auto-round": _Library("AutoRound", ("auto-round",)),
        "awq": _Library("AWQ", ("gptqmodel",) if TRANSFORMERS_5 else ("autoawq",), (7, 5)),
        "gptq": _Library("GPTQ", ("optimum", "gptqmodel")),
        "fp8": _Library("FP8") if stored else _Library("FP8", (), (8, 9)),
        "fbgemm_fp8": _Library("FBGEMM FP8", ("fbgemm-gpu-genai",), (9, 0)),
        "mxfp4": _Library("MXFP4") if stored else _Library("MXFP4", ("kernels", "triton"), (7, 5)),
        "compressed-tensors": _Library("compressed-tensors", ("compressed-tensors",)),
    }
    return libraries.get(method, _Library(method))


@dataclass(frozen=True, eq=False)
class LibraryQuantization(Quantization):
    method: str
    bits: int
    settings: dict[str, Any]
    unread: str = ""  # what keeps it from Spanwise's own reader for this method

    @classmethod
    def of(cls, method: str, settings: dict[str, Any], stored: bool, unread: str = "") -> "LibraryQuantization":
        bits = settings.get("bits") or (8 if settings.get("load_in_8bit") or "8" in method else 4)
        return cls(_library_for(method, bits, stored).title, stored, method, bits, settings, unread)

    @property
    def is_expanded(self) -> bool:
        return self.stored and self.method in EXPANDING

    @property
    def computes_in_float16(self) -> bool:
        return self.method == "bitsandbytes" and self.bits == 8

    def check(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        library = _library_for(self.method, self.bits, self.stored)
        why = f"Spanwise doesn't read {self.title} with {self.unread}. " if self.unread else ""
        another = "use a checkpoint in plain 4 or 8 bits, or the original weights with --quantize 4bit"
        if missing := [package for package in library.packages if installed(package) is None]:
            message = f"{why}{'transformers' if why else self.title} needs {' and '.join(missing)}, not installed here."
            yield Finding("quantization", message, f"pip install {' '.join(missing)}" + f"; or {another}" * bool(why))
        elif why:
            outcome = "expands it to full size" if self.is_expanded else "loads it through the format's library"
            yield Finding("quantization", f"{why}transformers {outcome}, and it is planned so.", another, "warning")
        yield from self._check_settings()
        if old := [gpu for gpu in gpus if gpu.capability < library.min_capability]:
            lowest, has = (".".join(map(str, level)) for level in (library.min_capability, old[0].capability))
            message = (
                f"{self.title} needs compute capability {lowest}, and GPU {old[0].index} ({old[0].name}) has {has}."
            )
            yield Finding("quantization", message, "use newer GPUs, or the original weights with --quantize 4bit")

    def _check_settings(self) -> Iterator[Finding]:
        if self.method != "bitsandbytes":
            if not any(self.method == name or name.startswith(f"{self.method}_") for name in AUTO_QUANTIZER_MAPPING):
                problem = (
                    f"it doesn't know the quantization method {self.method!r}, and would load the weights unscaled."
                )
                finding = too_new(problem, None)
                yield replace(finding, fix=f"{finding.fix}; or use the original weights with --quantize 4bit")
        elif not (self.settings.get("load_in_4bit") or self.settings.get("load_in_8bit")):
            message = "the bitsandbytes config asks for neither 4 nor 8 bits."
            yield Finding("quantization", message, "set load_in_4bit or load_in_8bit")
        elif self.bits == 4 and (kind := self.settings.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
            yield Finding("quantization", f"bitsandbytes has no bnb_4bit_quant_type {kind!r}.", "use nf4 or fp4")
        elif self.bits == 8 and self.settings.get("llm_int8_has_fp16_weight"):
            message = "llm_int8_has_fp16_weight keeps the weights in 16 bits, for training, so it saves no memory."
            yield Finding("quantization", message, "leave it out")

    def targets(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """The layers to quantize, by name: the linear ones of the language model's blocks, or all but a skip list."""
        skipped = self.settings.get("llm_int8_skip_modules") or self.settings.get("modules_to_not_convert")
        scopes = {"": model} if skipped and self.method == "bitsandbytes" else language_blocks(blocks)
        skip_list = [*(skipped or ()), *kept_in_float32(model)]
        layers = layers_in(model, scopes, is_stock_linear)
        return {name: layer for name, layer in layers.items() if not is_listed(name, skip_list)}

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

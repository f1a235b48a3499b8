"""Chooses the dtype and the attention kernel that the GPUs can run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.own_code import is_own_code
from spanwise.compat.stand_ins.routing import really_imports
from spanwise.findings import Finding, listing
from spanwise.hardware.attention import AMPERE, flash_runs
from spanwise.hardware.gpus import Gpu
from spanwise.kernels.sinks import is_in_parts

# Model types, by prefix, whose activations go beyond float16's range.
_OVERFLOWS = ("gemma2", "gemma3", "gemma4", "t5gemma", "glm4", "plamo2", "t5", "mt5", "umt5")
_MAY_OVERFLOW = ("qwen2",)


@dataclass(frozen=True)
class Decision:
    """An automatic choice, with its reason."""

    value: str
    reason: str
    findings: tuple[Finding, ...] = ()


def overflows_float16(checkpoint: Checkpoint) -> bool:
    return checkpoint.text_config.model_type.startswith(_OVERFLOWS) and _trained_in(checkpoint) != "float16"


def _trained_in(checkpoint: Checkpoint) -> str:
    """llama.cpp's converter writes float16 whatever the original was, so that doesn't show that a model can bear it."""
    is_at_risk = checkpoint.gguf and checkpoint.text_config.model_type.startswith(_OVERFLOWS + _MAY_OVERFLOW)
    return "bfloat16" if is_at_risk and checkpoint.dtype == "float16" else checkpoint.dtype


def choose_dtype(checkpoint: Checkpoint, gpus: Sequence[Gpu]) -> Decision:
    asked, saved = checkpoint.options.dtype, _trained_in(checkpoint)
    family, overflows = checkpoint.text_config.model_type, overflows_float16(checkpoint)
    old = listing(f"GPU {gpu.index} ({gpu.name})" for gpu in gpus if gpu.capability < AMPERE)
    if asked == "bfloat16" and old:
        message = f"{old} can only emulate bfloat16: it is slow, and attention takes much more memory."
        return Decision(asked, "as asked", (Finding("dtype-unsupported", message, "leave out the dtype", "warning"),))
    if asked == "float16" and overflows:
        message = f"{family} models overflow in float16."
        return Decision(asked, "as asked", (Finding("fp16-overflow", message, "leave out the dtype", "warning"),))
    if asked != "auto":
        return Decision(asked, "as asked")
    is_assumed = checkpoint.gguf and (checkpoint.gguf.is_quantized or saved != checkpoint.dtype)
    if saved != "bfloat16" or not old:
        return Decision(
            saved, "a GGUF file doesn't say, and most models are trained in it" if is_assumed else "as saved"
        )
    reason = f"{'presumably trained' if is_assumed else 'saved'} in bfloat16, which {old} can't compute in"
    if overflows:
        message = f"{reason}, and {family} overflows in float16. float32 takes twice the memory, and is slower."
        is_stored = getattr(checkpoint.config, "quantization_config", checkpoint.gguf and checkpoint.gguf.is_quantized)
        is_full_size = not (checkpoint.options.quantize or is_stored)
        has_newer = any(gpu.capability >= AMPERE for gpu in gpus)
        fixes = ["--quantize 4bit saves most of it"] * is_full_size + [
            "leave out the old cards with --gpus"
        ] * has_newer
        warning = Finding("fp16-overflow", f"the model was {message}", "; or ".join(fixes), "warning")
        return Decision("float32", f"{reason}; float16 would overflow", (warning,))
    if family.startswith(_MAY_OVERFLOW):
        message = f"the model runs in float16, since it was {reason}. Some {family} models overflow in float16."
        return Decision("float16", reason, (Finding("fp16-overflow", message, "if so, --dtype float32", "note"),))
    return Decision("float16", reason)


def as_built(wanted: Decision, built: str | None, asked: str) -> Decision:
    """The dtype that the model really has when it is built in the wanted one. Its own code may convert it."""
    if built in (None, wanted.value):
        return wanted
    assert built
    message = f"the model's code converts it to {built}, so it can't run in {wanted.value}."
    warning = Finding("dtype-unsupported", message, "leave out the dtype", "warning")
    return Decision(built, "the model's code converts it to that", () if asked == "auto" else (warning,))


def choose_attention(asked: str, dtype: str, gpus: Sequence[Gpu], model: Any) -> Decision:
    """With "auto", transformers uses SDPA, which picks a kernel at each call, as the stand-ins do."""
    own = _without_sdpa(model)
    if own and (asked in ("auto", "sdpa") or is_in_parts(model.config.get_text_config())):
        ignored = Finding(
            "attention-unsupported", f"--attention {asked} is ignored: the model runs {own}.", "", "warning"
        )
        return Decision("auto", own, () if asked == "auto" else (ignored,))
    flash = ", ".join(str(gpu.index) for gpu in gpus if flash_runs(gpu.capability, getattr(torch, dtype)))
    others = ", ".join(str(gpu.index) for gpu in gpus if not flash_runs(gpu.capability, getattr(torch, dtype)))
    kernels = [f"FlashAttention on GPU {flash}"] * bool(flash) + [f"SDPA's other kernels on GPU {others}"] * bool(
        others
    )
    each = "; ".join(kernels) or "SDPA on the CPU"
    if asked == "flash" and not flash:
        message = f"flash_attn needs an Ampere or newer GPU and a 16-bit dtype, so SDPA is used. The dtype is {dtype}."
        return Decision("auto", each, (Finding("attention-unsupported", message, severity="warning"),))
    if asked == "flash" and not really_imports("flash_attn"):
        message = (
            "flash_attn is missing or fails to import, so SDPA is used. It has a FlashAttention kernel of its own."
        )
        return Decision("auto", each, (Finding("attention-install", message, severity="warning"),))
    return Decision(asked, each if asked in ("auto", "flash") else "as asked")


def _without_sdpa(model: Any) -> str | None:
    """What a model of transformers runs, if it can't run SDPA. A model's own code chooses by itself."""
    config = model.config.get_text_config()
    if is_in_parts(config):
        return "its own attention with sinks, on a few queries at a time"
    if is_own_code(type(model)) or config._attn_implementation != "eager":
        return None
    return "its own code, since it has no SDPA"

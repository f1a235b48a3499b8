"""Formats that only their own programs read. Unless they are named, their files would be taken for damaged ones."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import refusal


class _Foreign(NamedTuple):
    title: str
    program: str
    leaf: str  # a tensor that only this format has


_FOREIGN = {
    "exl2": _Foreign("EXL2", "ExLlamaV2", ".q_invperm"),
    "exl3": _Foreign("EXL3", "ExLlamaV3", ".trellis"),
    "mlx": _Foreign("MLX's quantized format", "MLX", ".biases"),
}
_EXL2_FILE = re.compile(r"output(-\d+-of-\d+)?\.safetensors")


def refuse_foreign(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    """`settings` is its `quantization_config`, if it has one."""
    if found := _FOREIGN.get(str(settings.get("quant_method") or _unnamed_method(checkpoint)).lower()):
        message = f"{checkpoint.name} is in {found.title}, which {found.program} reads and Spanwise doesn't."
        fix = "use a GGUF, GPTQ or AWQ release of the model, or the original weights with --quantize 4bit"
        raise refusal("quantization", message, fix)


def _unnamed_method(checkpoint: Checkpoint) -> str | None:
    """MLX writes no `quant_method`, and the first releases of ExLlamaV2 wrote no settings."""
    own, tensors = vars(checkpoint.config).get("quantization"), checkpoint.headers.tensors
    has_scales = any(name.endswith(".scales") for name in tensors)
    if isinstance(own, dict) and {"bits", "group_size"} <= own.keys() and (has_scales or not tensors):
        return "mlx"
    if not tensors and any(map(_EXL2_FILE.fullmatch, checkpoint.source.filenames)):
        return "exl2"
    for method, each in _FOREIGN.items():
        if (has_scales or method != "mlx") and any(name.endswith(each.leaf) for name in tensors):
            return method
    return None

"""Stops logits that aren't numbers, and names the block where that began."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from spanwise.findings import SpanwiseError, refusal


class Trail:
    """Something of each block's latest result, kept without waiting for a GPU and read only after a failure."""

    def __init__(self) -> None:
        self._marks: dict[nn.Module, tuple[torch.Tensor, torch.dtype]] = {}

    def mark(self, block: nn.Module, result: Any) -> None:
        hidden = result[0] if isinstance(result, (tuple, list)) and result else result
        if isinstance(hidden, torch.Tensor) and hidden.is_floating_point():
            hidden = hidden.detach()
            one_token = hidden.shape[1:2] == (1,)  # small enough to keep, which costs no kernel
            self._marks[block] = hidden if one_token else hidden.sum(dtype=torch.float32), hidden.dtype

    def check(self, model: nn.Module, logits: torch.Tensor) -> None:
        """Models mask tokens with -inf, so it is the highest logit that has to be finite."""
        marks, self._marks = self._marks, {}
        last = logits[:, -1] if logits.dim() == 3 else logits
        if not last.is_floating_point() or not last.numel() or last.amax(-1).isfinite().all():
            return
        block = next((block for block, (mark, _) in marks.items() if not mark.isfinite().all()), None)
        name = next((name for name, module in model.named_modules() if module is block), None)
        raise _not_finite(name, block or model, [dtype for _, dtype in marks.values()] + [logits.dtype])


def _not_finite(name: str | None, culprit: nn.Module, dtypes: Iterable[torch.dtype]) -> SpanwiseError:
    where = f"The first block to produce them is {name}." if name else "They arise after the last block."
    message = f"the logits are infinite or NaN. {where}"
    for weight_name, weight in culprit.named_parameters():
        if weight.is_floating_point() and weight.dtype != torch.float16 and not weight.isfinite().all():
            return refusal("checkpoint-damaged", f"{message} Its {weight_name} isn't finite.", "download it again")
    if torch.float16 in dtypes:
        fix = "--dtype float32, or bfloat16 on Ampere and newer GPUs"
        return refusal("fp16-overflow", f"{message} float16 holds numbers only up to 65504.", fix)
    return refusal("non-finite", message, "check the inputs, and the checkpoint against its source")

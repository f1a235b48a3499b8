"""The arguments of a model's forward pass for a batch, modelled on those that `generate()` gave it for one token."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.worker.cache.spec import Unbatchable
from spanwise.engine.batch import AttentionMetadata
from spanwise.runtime.recording import CACHE_NAMES

_BUILT = frozenset({"input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_NAMES})
_LOGITS_KEPT = ("logits_to_keep", "num_logits_to_keep")

# What is added to a token's index to give its position: one number, or one for each axis of multimodal positions.
Shift = tuple[int, ...]


class CallConvention:
    def __init__(self, model: Any, call: dict[str, Any], index: int, has_keys: bool) -> None:
        """`call` has the keyword arguments that read the token at `index`. Raises `Unbatchable`.

        Without `has_keys`, the layers keep only states, and so there is no padding to mask.
        """
        self._has_keys = has_keys
        given = {name: value for name, value in call.items() if value is not None}
        self.cache_name = next((name for name in CACHE_NAMES if name in given), "")
        if not self.cache_name or getattr(given.get("input_ids"), "shape", None) != (1, 1):
            raise Unbatchable("it doesn't decode one token at a time from a cache")
        self._others = {name: value for name, value in given.items() if name not in _BUILT}
        for name, value in self._others.items():
            if isinstance(value, Tensor) and value.shape != (1, 1):
                raise Unbatchable(f"each of its steps takes {name}")
        self._needs_mask, self._needs_cache_position = "attention_mask" in given, "cache_position" in given
        parameters = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in parameters or any(
            each.kind is each.VAR_KEYWORD for each in parameters.values()
        )
        self.text_shift = shift_of(given["position_ids"], index) if "position_ids" in given else (0,)

    def inputs(self, tokens: list[list[int]], shifts: list[Shift], metadata: AttentionMetadata) -> Tensor:
        """A line for each row: its tokens, its start, and its shift. An empty shift stands for that of text."""
        by_axis = np.broadcast_arrays(*(shift or self.text_shift for shift in shifts))
        return torch.from_numpy(np.hstack([tokens, [[row.start] for row in metadata.rows], by_axis]).astype(np.int64))

    def arguments(self, inputs: Tensor, metadata: AttentionMetadata, cache: Any) -> dict[str, Any]:
        """They are computed from `inputs` on its device, so that a graph can be replayed for other rows."""
        past, count, device = metadata.past, metadata.count, inputs.device
        starts, built = inputs[:, count : count + 1], {"input_ids": inputs[:, :count].contiguous()}
        if self._needs_mask or (self._has_keys and metadata.is_padded):
            built["attention_mask"] = (torch.arange(past + count, device=device) >= past - starts).long()
        if self._needs_cache_position:
            built["cache_position"] = torch.arange(past, past + count, device=device)
        if self._takes_positions:
            firsts = (inputs[:, count + 1 :] + starts).T.contiguous()
            positions = firsts[..., None] + torch.arange(count, device=device)
            built["position_ids"] = positions if len(positions) > 1 else positions[0]
        others = {
            name: value.repeat(len(inputs), count) if isinstance(value, Tensor) else value
            for name, value in self._others.items()
            if not (metadata.keeps_all_logits and name in _LOGITS_KEPT)
        }
        return others | built | {self.cache_name: cache}


def shift_of(position_ids: Tensor, index: int) -> Shift:
    """From the positions of the one token at `index`."""
    return tuple(position - index for position in position_ids.flatten().tolist())

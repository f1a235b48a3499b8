"""The arguments of a model's forward pass for a batch, modelled on those that `generate()` gave it for one token."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.batch import Row, Shift
from spanwise.runtime.recording import CACHE_NAMES
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.spec import Unbatchable

_BUILT = frozenset({"input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_NAMES})
_LOGITS_KEPT = ("logits_to_keep", "num_logits_to_keep")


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

    def arguments(self, inputs: Tensor, metadata: AttentionMetadata, cache: Any, is_ragged: bool) -> dict[str, Any]:
        """They are computed from `inputs` on its device, so that a graph can be replayed for other rows."""
        past, count, device = metadata.past, metadata.count, inputs.device
        starts, built = inputs[:, count : count + 1], {"input_ids": inputs[:, :count].contiguous()}
        if not is_ragged and (self._needs_mask or (self._has_keys and metadata.is_padded)):
            built["attention_mask"] = (torch.arange(past + count, device=device) >= past - starts).long()
        if self._takes_positions:
            firsts = (inputs[:, count + 1 :] + starts).T.contiguous()
            built["position_ids"] = firsts[..., None] + torch.arange(count, device=device)
        return self._completed(built, cache, past, trims_logits=not (is_ragged or metadata.keeps_all_logits))

    def ragged_arguments(self, rows: Sequence[Row], cache: Any, device: torch.device) -> dict[str, Any]:
        """For all these rows' tokens in one row."""
        shifts = np.broadcast_arrays(*(row.position_shift or self.text_shift for row in rows))
        positions = [
            shift[:, None] + np.arange(row.slots.start, row.stop) for row, shift in zip(rows, shifts, strict=True)
        ]
        lines = np.vstack([np.concatenate([row.tokens for row in rows]), np.hstack(positions)]).astype(np.int64)
        inputs = torch.from_numpy(lines).to(device, non_blocking=True)
        built = {"input_ids": inputs[:1]} | ({"position_ids": inputs[1:, None]} if self._takes_positions else {})
        return self._completed(built, cache, cache.get_seq_length(), trims_logits=False)

    def _completed(self, built: dict[str, Tensor], cache: Any, past: int, trims_logits: bool) -> dict[str, Any]:
        """`built` has the ids, and positions with an axis for their kinds."""
        ids = built["input_ids"]
        if len(built.get("position_ids", ())) == 1:
            built["position_ids"] = built["position_ids"][0]
        if self._needs_cache_position:
            built["cache_position"] = torch.arange(past, past + ids.shape[1], device=ids.device)
        others = {
            name: value.repeat(*ids.shape) if isinstance(value, Tensor) else value
            for name, value in self._others.items()
            if trims_logits or name not in _LOGITS_KEPT
        }
        return others | built | {self.cache_name: cache}


def shift_of(position_ids: Tensor, index: int) -> Shift:
    """From the positions of the one token at `index`."""
    return tuple(position - index for position in position_ids.flatten().tolist())

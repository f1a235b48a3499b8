"""The arguments of a model's forward pass for a batch, modelled on those that `generate()` gave it for one token."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.cache.spec import Unbatchable
from spanwise.engine.runners.recording import CACHE_NAMES
from spanwise.engine.scheduling.metadata import AttentionMetadata

_BUILT = frozenset({"input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_NAMES})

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

    def arguments(
        self, tokens: list[list[int]], shifts: list[Shift], metadata: AttentionMetadata, cache: Any, device: Any
    ) -> dict[str, Any]:
        """An empty shift stands for that of text."""
        starts, past, count = np.array([[row.start] for row in metadata.rows]), metadata.past, metadata.count
        arrays = {"input_ids": np.array(tokens)}
        if self._needs_mask or (self._has_keys and starts.min() < past):
            arrays["attention_mask"] = np.arange(past + count) >= past - starts
        if self._needs_cache_position:
            arrays["cache_position"] = np.arange(past, past + count)
        if self._takes_positions:
            by_axis = np.stack(np.broadcast_arrays(*(shift or self.text_shift for shift in shifts)), axis=1)
            positions = by_axis[..., None] + starts + np.arange(count)
            arrays["position_ids"] = positions if len(positions) > 1 else positions[0]
        others = {
            name: value.repeat(len(tokens), count) if isinstance(value, Tensor) else value
            for name, value in self._others.items()
        }
        built = {name: torch.from_numpy(array).to(device, torch.long) for name, array in arrays.items()}
        return others | built | {self.cache_name: cache}


def shift_of(position_ids: Tensor, index: int) -> Shift:
    """From the positions of the one token at `index`."""
    return tuple(position - index for position in position_ids.flatten().tolist())

"""Cuts a LoRA adapter with its layers. `B @ A` is linear, so B's rows go with a layer's outputs, A's columns with its
inputs, and every rank has the whole of the other factor."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from spanwise.checkpoint.adapter_layout import PREFIX, AdapterLayout
from spanwise.checkpoint.adapters import needs_wrapper, read_adapter_config
from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import listing
from spanwise.quantization.formats.base import COLUMNS, ROWS
from spanwise.sharding.finders import output_embeddings
from spanwise.sharding.layers import is_linear
from spanwise.sharding.packed import matrix_axis
from spanwise.sharding.tensors import Selection
from spanwise.utils.indexing import take

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_LEAVES_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # ways to initialize, which PEFT repeats as it loads


def why_not_cut(checkpoint: Checkpoint) -> str | None:
    """What keeps the checkpoint's adapter from being cut, as a clause that follows its name."""
    assert checkpoint.adapter
    config = read_adapter_config(checkpoint.adapter)
    if config.peft_type != "LORA" or config.use_dora or needs_wrapper(config):
        return "isn't a plain LoRA"
    if config.init_lora_weights not in _LEAVES_THE_BASE:
        return "changes its base model's weights"
    if not checkpoint.adapter_headers.tensors:
        return "has weights that can't be inspected before loading"
    layout = AdapterLayout(checkpoint.skeleton(checkpoint.dtype), checkpoint.adapter_headers.tensors)
    head = output_embeddings(layout.model)

    def can_cut(name: str) -> bool:
        layer = (factor := _FACTOR.fullmatch(name)) and layout.modules.get(factor[1])
        return bool(layer and is_linear(layer) and layer is not head) or layout.is_for_absent_part(name)

    others = [name for name in layout.names.values() if not can_cut(name)]
    return f"changes more than the linear layers of the blocks: {listing(others)}" if others else None


def cut_adapter(model: Any, selections: Mapping[str, Selection], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A rank's part of each weight, under the same stored name."""
    cut = dict(weights)
    for stored, name in AdapterLayout(model, weights).names.items():
        factor = _FACTOR.fullmatch(name.removeprefix(PREFIX))
        if factor and (selection := selections.get(f"{factor[1]}.weight")):
            axis = matrix_axis(model, factor[1], selection.dim)
            is_whole = weights[stored].shape[axis] == selection.shape[selection.dim]  # or PEFT reports the misfit
            if axis == (COLUMNS if factor[2] == "A" else ROWS) and is_whole:
                cut[stored] = take(weights[stored], axis, selection.indices)
    return cut

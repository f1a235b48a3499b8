"""The `card-rounding` fault: different models of card add in different orders, so their results' last bits differ."""

from functools import partial

import torch
from torch import Tensor

from spanwise.simulator import memory
from spanwise.simulator.rig import Rig

SUMMING = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution", "scaled_dot_product_attention", "rms_norm"}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def round_as_card(rig: Rig, result: Tensor) -> None:
    """The first model of card rounds as the CPU does. Each other one moves its own choice of columns by one step."""
    if result.is_cuda and result.is_floating_point() and result.dim():
        names = [card.name for card in rig.cards]
        if model := names.index(names[index := result.get_device()]):
            rig.submit(index, partial(_nudge, memory.on_host(result), model))


def _nudge(values: Tensor, model: int) -> None:
    bits = values.view(_BITS[values.element_size()])
    steps = torch.randint(-1, 2, values.shape[-1:], generator=torch.Generator().manual_seed(model), dtype=bits.dtype)
    bits += steps * (values.isfinite() & (values != 0))

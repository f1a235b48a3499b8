"""The attention function that transformers calls for a packed step. It keeps the keys and values itself."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spanwise.compat.kernels.attention import attend
from spanwise.engine.batching.slots import Slots

_HARMLESS = frozenset({"position_ids", "cache_position"})


class Unbatchable(Exception):
    """Says why a model has to answer one request at a time."""


@dataclass
class Pool:
    """Each layer's keys and values, by slot, on the device where that layer first ran."""

    size: int
    windows: Sequence[int | None]  # by layer
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """A sequence's part in a step: `new` tokens, whose slots are the last of `slots`."""

    slots: Slots
    new: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Slots lie in a few stretches, and every step of a pipeline sends them to each stage."""
        starts = np.flatnonzero(np.diff(self.slots, prepend=-2) != 1)
        return _run_of, (self.slots[starts].tolist(), np.diff(starts, append=len(self.slots)).tolist(), self.new)


def _run_of(firsts: list[int], lengths: list[int], new: int) -> Run:
    stretches = [np.arange(first, first + length) for first, length in zip(firsts, lengths, strict=True)]
    return Run(np.concatenate(stretches), new)


@dataclass(frozen=True)
class _Group:
    """Runs that attend in one call: any one run, or several of one token each."""

    rows: slice
    slots: Tensor  # (runs, keys)
    mask: Tensor | None  # None where no run is padded


class Step:
    """Runs of one token come first, longest first, so that neighbours need little padding."""

    def __init__(self, pool: Pool, runs: Sequence[Run], most_keys: int) -> None:
        self.pool, self._runs, self._most_keys = pool, runs, most_keys
        self._layouts: dict[tuple[torch.device, int | None, bool], tuple[Tensor, list[_Group]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.pool, self._runs, self._most_keys)

    def layout(self, device: torch.device, window: int | None, alone: bool) -> tuple[Tensor, list[_Group]]:
        """Where the new tokens go, and what each group reads. Worked out once for all the layers of a device."""
        if (device, window, alone) not in self._layouts:
            written = np.concatenate([run.slots[-run.new :] for run in self._runs])
            groups = self._groups(device, window, alone)
            self._layouts[device, window, alone] = torch.from_numpy(written).to(device), groups
        return self._layouts[device, window, alone]

    def _groups(self, device: torch.device, window: int | None, alone: bool) -> list[_Group]:
        members: list[list[Run]] = []
        for run in self._runs:
            run = Run(run.slots[-(window + run.new - 1) :], run.new) if window else run
            first = members[-1][0] if members and not alone else None
            width = len(first.slots) if first and first.new == run.new == 1 else None
            if width and width * (len(members[-1]) + 1) <= self._most_keys and width <= 2 * len(run.slots) + 64:
                members[-1].append(run)
            else:
                members.append([run])
        groups, row = [], 0
        for runs in members:
            lengths, count = np.array([len(run.slots) for run in runs]), sum(run.new for run in runs)
            slots = np.stack([np.resize(run.slots, lengths.max()) for run in runs])  # padded with its own
            real = np.arange(lengths.max()) < lengths[:, None]
            mask = None if real.all() else torch.from_numpy(real[:, None, None]).to(device)
            groups.append(_Group(slice(row, row + count), torch.from_numpy(slots).to(device), mask))
            row += count
        return groups


current_step: ContextVar[Step] = ContextVar("current_step")


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size), and gives (1, tokens, heads, size)."""
    if extra := [name for name, given in others.items() if isinstance(given, Tensor) and name not in _HARMLESS]:
        raise Unbatchable(f"its attention takes {extra[0]}")
    step = current_step.get()
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    pool, layer = step.pool, module.layer_idx
    if layer not in pool.layers:
        pool.layers[layer] = key.new_empty(pool.size, *key.shape[1:]), value.new_empty(pool.size, *value.shape[1:])
    keys, values = pool.layers[layer]
    window = pool.windows[layer]
    written, groups = step.layout(query.device, window, alone=bool(softcap))
    keys.index_copy_(0, written, key)
    values.index_copy_(0, written, value)

    outputs = []
    for group in groups:
        runs, asking = len(group.slots), query[group.rows]
        seen = [stored.index_select(0, group.slots.view(-1)).unflatten(0, (runs, -1)) for stored in (keys, values)]
        if len(asking) == runs and not softcap:
            # The heads that share a key act as that many queries, so no key is repeated.
            asking = asking.unflatten(1, (key.shape[1], -1))
            by_head = seen[0].transpose(1, 2), seen[1].transpose(1, 2)
            outputs.append(scaled_dot_product_attention(asking, *by_head, group.mask, scale=scaling).flatten(1, 2))
        else:
            reach = (window - 1 if window else None), 0
            outputs.append(attend(asking[None], seen[0], seen[1], scale=scaling, window=reach, softcap=softcap or 0)[0])
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None

"""Recurrent states as the kernels take them: in the cache's slots, so that a step reads and writes each one once."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.utils.lazy_tensor import LazyTensor

# Set around code whose kernels take a `StoredState`. The cache then hands out those, in place of copies.
takes_stored_states: ContextVar[bool] = ContextVar("takes_stored_states", default=False)
# Set around a layer's code that would make a call for each draft token, where one call of its kernel keeps every state.
kernel_keeps_states: ContextVar[bool] = ContextVar("kernel_keeps_states", default=False)


class Slots(NamedTuple):
    """Rows with the same target must be copies of each other, and no other row may have that slot as its source."""

    states: Tensor  # (slots, ...), contiguous
    sources: Tensor  # the slot that each row goes on from
    targets: Tensor  # and the one for its new state. Or (kept, rows), for the state after each of its last tokens


class StoredState(LazyTensor):
    """(rows, ...). A kernel advances it where it is. For any other use, it is copied out of its slots."""

    read: Callable[[], Tensor]
    claim: Callable[[], Slots]  # for a kernel that is about to write to them
    verifies: bool  # the step has draft tokens, so the state after each token is kept
    gathered: Tensor | None = None

    @classmethod
    def of(
        cls, states: Tensor, rows: int, read: Callable[[], Tensor], claim: Callable[[], Slots], verifies: bool
    ) -> "StoredState":
        state = states.as_strided((rows, *states.shape[1:]), (0,) * states.dim()).as_subclass(cls)
        state.read, state.claim, state.verifies = read, claim, verifies
        return state

    def resolved(self) -> Tensor:
        if self.gathered is None:
            self.gathered = self.read()
        return self.gathered

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """A model's code ends by copying the new state over the old, and after a kernel they are the same."""
        return self if other is self else self.resolved().copy_(other, non_blocking)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self if (args, kwargs) == ((self.dtype,), {}) else self.resolved().to(*args, **kwargs)


def is_stored(state: Tensor | None) -> bool:
    return isinstance(state, StoredState) and state.gathered is None


def verifies_drafts(state: Tensor | None) -> bool:
    return isinstance(state, StoredState) and state.verifies


def fits(state: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return state is None or (state.shape, state.dtype, state.device) == (shape, dtype, device)


def to_advance(
    state: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Slots, Tensor]:
    """The slots for a kernel, and what will then be the new state. None stands for zeros."""
    if isinstance(state, StoredState) and is_stored(state):
        return state.claim(), state
    new, rows = torch.zeros(shape, dtype=dtype, device=device), torch.arange(shape[0], device=device)
    return Slots(new if state is None else new.copy_(state), rows, rows), new


def by_token(tensor: Tensor) -> Tensor:
    """With one axis for all the rows' tokens, each of which is contiguous. A slice of a projection needs no copy."""
    tokens = tensor.flatten(0, 1)
    return tokens if tokens[0].is_contiguous() else tokens.contiguous()

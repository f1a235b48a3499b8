"""Holds a recurrent kernel against the model's own function, which it is to stand in for."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.cc import DTYPES
from spanwise.kernels.paged.entries import KNOWN_TENSORS
from spanwise.kernels.recurrent.states import Slots

COUNTS = (35, 2, 1)  # tokens in a proof's steps: more than a tile, fewer than a convolution's taps, and a decode step
ROWS = 2
_FOR_ATTENTION = KNOWN_TENSORS | {"position_embeddings"}  # arguments that a block hands to either kind of layer
_WITH_TWIN, _TARGETS = [0, 1, 0], [2, 1, 2]  # the kernel's batch is padded as a graph's is

Comparisons = Iterator[tuple[Tensor, Tensor]]  # a kernel's outputs or states, each beside the model's own


@dataclass(frozen=True)
class Original:
    """One of a model's functions. `proves` judges some comparisons, once for each kernel and variant."""

    function: Callable[..., Any]
    proves: Callable[[str, Tensor, Hashable, Callable[[], Comparisons]], bool]

    def is_matched(
        self,
        name: str,
        tensors: Sequence[Tensor],
        variant: Hashable,
        options: dict[str, Any],
        check: Callable[[Callable[..., Any]], Comparisons],
    ) -> bool:
        """Whether a kernel may take a call with these `tensors`. It ignores the further keyword arguments, `options`.

        So `check` gets the function with those already given, and fails if one of them matters.
        """
        device = tensors[0].device
        settings = {key: value for key, value in options.items() if key not in _FOR_ATTENTION and value is not None}
        if not all(isinstance(value, int | float | str) for value in settings.values()):
            return False
        if device.type not in ("cpu", "cuda") or any(t.device != device or t.dtype not in DTYPES for t in tensors):
            return False
        variant = variant, *(tensor.dtype for tensor in tensors), *settings.items()
        return self.proves(name, tensors[0], variant, partial(check, partial(self.function, **settings)))


def compare(
    own: Callable[..., tuple[Tensor, Tensor]],
    fused: Callable[..., Tensor],
    example: Callable[[int, Callable[..., Tensor]], Sequence[Tensor]],
    counts: Sequence[int] = COUNTS,
) -> Comparisons:
    """Run a few steps both ways, from an empty state.

    `example(count, random)` makes a step's inputs for `ROWS` rows, from `random(like, *shape)`.
    `own(*inputs, state)` gives the outputs and the new state, and `fused(*inputs, slots)` the outputs.
    """
    generator = torch.Generator().manual_seed(0)

    def random(like: Tensor, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device, like.dtype)

    state, slots = None, None
    for count in counts:
        inputs = example(count, random)
        expected, state = own(*inputs, state)
        if slots is None:
            targets = torch.tensor(_TARGETS, device=state.device)
            slots = Slots(state.new_zeros(len(_TARGETS), *state.shape[1:]), torch.zeros_like(targets), targets)
        yield fused(*(each[_WITH_TWIN] for each in inputs), slots), expected[_WITH_TWIN]
        yield slots.states[slots.targets], state[_WITH_TWIN]
        slots = slots._replace(sources=slots.targets)


def empty_cache(layer: int = 0) -> Any:
    """One of transformers' own, for a function that keeps its state in this layer."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    return Cache(layers=[LinearAttentionLayer()] * (layer + 1))

"""What a multi-token-prediction head keeps in the KV cache: the model's hidden states, and a layer of keys and values.

Every step stores both, under the model's own block tables and state slots. The head's entry in slot i is made from
hidden state i - 1 and input embedding i, so a page depends on no later token. That is why chunks, rejected draft
tokens, prefix hits, swaps and preemption need no code here.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.findings import summary
from spanwise.kernels.paged.entries import mask_maker
from spanwise.planning.blocks import find_blocks
from spanwise.utils.scoped import patched, scoped_value
from spanwise.verify import is_fatal
from spanwise.worker.backends.ragged import RaggedView
from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.kv_cache import Name
from spanwise.worker.cache.mtp_views import HeadView, SparseHeadView, Stored
from spanwise.worker.cache.views import StepView, current_view

Tap = tuple[nn.Module, str]  # where the hidden state is read: a module, and its "input" or "output"

HIDDEN: Name = -1, "hidden states"
_POSITIONS: Name = -1, "positions"
_ROTARY_AXES = 3  # of multimodal positions: time, height and width. A model may put the token's index before them


class HiddenStates:
    """Stores the hidden state of each token from which a sequence may go on. An error ends that, and no step.

    Without a recurrent state that is any token, so they are in pages. A hybrid goes on only from one of its states, so
    each state slot has one, which takes far less memory.
    """

    def __init__(self, tap: Tap) -> None:
        module, side = tap
        self.failure: str | None = None
        self._takes_input = side == "input"
        self._hooks = [module.register_forward_hook(self._on_hidden)]

    def last(self, access: CacheAccess) -> Tensor:
        """Of the token before each row's one new token: (rows, 1, size)."""
        state = access.read_state(HIDDEN)
        return access.read_previous(HIDDEN) if state is None else state[:, None]

    def close(self) -> None:
        """Leave later steps alone. A graph that has been captured goes on writing, which does no harm."""
        for hook in self._hooks:
            hook.remove()

    def _on_hidden(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if (view := current_view.get()) is not None:
            with self._contained():
                self._store(view, args[0] if self._takes_input else output)

    def _store(self, view: StepView, hidden: Tensor) -> None:
        for access, own in _by_rectangle(view, hidden):
            self._write(access, own.expand(-1, access.count, -1))  # a prefill may compute only the last

    def _write(self, access: CacheAccess, hidden: Tensor) -> Callable[[], Tensor]:
        """Returns the function that gives the hidden state before each token. A sequence's first gets its own."""
        if not access.kv_cache.states:
            access.write(HIDDEN, None, hidden)
            return partial(access.read_previous, HIDDEN)
        last = access.read_state(HIDDEN)
        access.write_state(HIDDEN, list(hidden[:, -access.metadata.kept_states :].unbind(1)))
        return lambda: torch.cat([hidden[:, :1] if last is None else last[:, None], hidden[:, :-1]], dim=1)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A lack of memory is the whole step's, and the memory budget has to see it."""
        try:
            yield
        except Exception as error:
            if is_fatal(error) or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            self.failure = summary(error)
            self.close()


class HeadLayer(HiddenStates):
    """Fills the head's layer from the true hidden states in each step, and runs the head on that layer to draft.

    An entry has the position of its hidden state's token, as in vLLM. Only around a picture does that matter.
    """

    def __init__(self, model: Any, head: MtpHead, axes: int = 1) -> None:
        """`model` has the output layer. `axes` is how many positions it gives a token."""
        super().__init__(head.tap(model))
        self.head, self._output_layer, self._axes = head, model.get_output_embeddings(), min(axes, _ROTARY_AXES)
        self._inputs = threading.local()  # of the step under way. In a pipeline, each step in flight has a thread
        self._is_drafting = False
        self._group_sizes: dict[str, int] = {}
        decoder = model.get_decoder()
        self._hooks += [
            decoder.register_forward_pre_hook(self._on_positions, with_kwargs=True),
            find_blocks(decoder)[0].module.register_forward_pre_hook(self._on_embeddings),
        ]

    def draft(self, view: StepView, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """One pass, for one new token in each row. The verifying step writes over the entries that it stores.

        Each row of the result has the next token's logits, and then the hidden state for the next pass.
        """
        access = view.access
        positions = access.read_previous(_POSITIONS)
        with patched(self, _is_drafting=True):
            output, carried = self._run_head(access, hidden, embeddings, positions)
        access.write(_POSITIONS, None, positions + 1)
        return torch.cat([self._output_layer(output), carried], dim=-1)[:, 0]

    def _run_head(self, access: CacheAccess, hidden: Tensor, embeddings: Tensor, positions: Tensor) -> Any:
        """`positions` is (rows, tokens, axes). Unless the head is drafting, this raises `Stored`."""
        only_fills, is_sparse = not self._is_drafting, self.head.wiring.attention != "full_attention"
        cache = SparseHeadView(access, only_fills, self._group_sizes) if is_sparse else HeadView(access, only_fills)
        mask, ids = cache.attention_mask(hidden), positions.movedim(-1, 0).squeeze(0)
        with scoped_value(mask_maker, _no_mask if mask is None else None):
            return self.head(hidden, embeddings, ids, cache=cache, attention_mask=mask)

    def _on_positions(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._inputs.positions = kwargs.get("position_ids")

    def _on_embeddings(self, block: nn.Module, args: tuple[Tensor, ...]) -> None:
        """The first block's input has pictures in the place of their tokens. Each of several streams is a copy."""
        if args and current_view.get() is not None:
            self._inputs.embeddings = args[0][..., : self.head.config.hidden_size]

    def _store(self, view: StepView, hidden: Tensor) -> None:
        if self._is_drafting:  # the head shares the model's final norm
            return
        ids, embeddings = (vars(self._inputs).pop(name) for name in ("positions", "embeddings"))
        by_axis = (ids[-self._axes :] if ids.dim() == 3 else ids).expand(self._axes, *hidden.shape[:2])
        for access, own, embedded, positions in _by_rectangle(view, hidden, embeddings, by_axis.movedim(0, -1).long()):
            previous = self._write(access, own)
            access.write(_POSITIONS, None, positions)
            with suppress(Stored):
                self._run_head(access, previous(), embedded, access.read_previous(_POSITIONS))


def _no_mask(implementation: str, **given: Any) -> Any:
    return None


def _by_rectangle(view: StepView, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """The `CacheAccess` of each rectangle of a pass, with its part of these tensors as (rows, tokens, ...)."""
    if isinstance(view, RaggedView):
        yield from zip((part.access for part in view.parts), *map(view.split, tensors), strict=True)
    else:
        yield view.access, *tensors

"""One rectangle's rows of the KV cache, as the cache that a model's code expects: a `DynamicCache`, or older tuples.

The rows are padded on the left, so the model's own masks and attention can do the rest. Hooks say when each block runs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from spanwise.engine.batch import Window
from spanwise.kernels.recurrent.states import is_stored, kernel_keeps_states
from spanwise.planning.blocks import find_blocks
from spanwise.runtime.cache_rollback import Reversible, Rollback
from spanwise.runtime.hooks import MethodHook
from spanwise.utils.nested import map_leaves
from spanwise.utils.scoped import patched
from spanwise.worker.cache.access import ONLY_LAST_STATE, AttentionMetadata, CacheAccess
from spanwise.worker.cache.kv_cache import (
    DynamicCacheSpec,
    KVCache,
    Name,
    TupleCacheSpec,
    Unbatchable,
    is_key_value_pair,
)

_STATES = ("conv_states", "recurrent_states", "compression_tails")  # the attributes in which layers keep them


class DynamicCacheView(DynamicCache, Reversible):
    """Nothing is gathered from the KV cache until a layer asks for it, and nothing is kept after its block."""

    def __init__(self, access: CacheAccess, spec: DynamicCacheSpec) -> None:
        super().__init__()
        self.access, self.spec = access, spec
        self._updated: set[int] = set()
        self._ended = False
        self._states: list[_LayerStates] = []
        if spec.layers:
            self.layers = [self._layer(index) for index in range(len(spec.layers))]
            self.layer_class_to_replicate = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DynamicCacheView, (self.access, self.spec)

    def as_argument(self) -> Any:
        return self

    def run_block(self, layer: int, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.write_states()
        result = forward(*args, **kwargs)
        self.write_states()
        return result

    def end_step(self) -> None:
        self.write_states()
        self._ended = True

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Around a block that runs between graphs, again at each replay."""
        with self.access.afresh(), patched(self, _updated=set(), _ended=False):
            yield

    @contextmanager
    def only_token(self, token: int) -> Iterator[None]:
        """Around a recurrent layer's call for one token of a step with drafts."""
        self.write_states()
        with self.access.only_token(token):
            yield
            self.write_states()

    def rollback(self) -> Rollback | None:
        """Writing keys again does no harm, and states are written only after their block, unless by a kernel."""
        updated, advances = self._updated.copy(), self.access.advances

        def roll_back() -> None:
            if self.access.advances != advances:
                raise Unbatchable("one of its blocks failed after its recurrent state had been advanced")
            self._updated = updated
            for states in self._states:
                states.clear()

        return roll_back if self.access.past or not self._states else None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if key_states is None:  # a layer that keeps nothing
            return key_states, value_states
        read_keys, read_values = self.store(key_states, value_states, layer_idx)
        return read_keys(), read_values()

    def store(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Callable[[], Tensor], ...]:
        """Write a layer's new keys and values. Returns the functions that give those which its tokens attend to."""
        if layer in self._updated:
            raise Unbatchable("it writes to a layer's cache twice in a step")
        self._updated.add(layer)
        access, names = self.access, ((layer, "keys"), (layer, "values"))

        def write(name: Name, new: Tensor) -> Callable[[], Tensor]:
            stored = access.write(name, self._window(layer), new.transpose(1, 2))
            if access.past:
                return partial(access.read_for_attention, name)
            # A first chunk too sees its entries as they are stored, so it doesn't matter where a prompt is cut.
            return lambda: access.values_of(name, stored).transpose(1, 2)

        return tuple(map(write, names, (keys, values)))

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """For so many tokens, the layer's own code takes its decode path, and gives `update_recurrent_state` a list."""
        return self.access.count if self.access.keeps_every_state and not kernel_keeps_states.get() else 0

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Any:
        """With drafts, this takes the states after each token: a list, or a stack."""
        layer: Any = self.layers[layer_idx]
        if not self.access.keeps_every_state or is_stored(recurrent_states):  # a kernel has stored them
            return super().update_recurrent_state(recurrent_states, layer_idx, state_idx, **kwargs)
        if recurrent_states[0].shape != layer.recurrent_states[state_idx].shape:
            raise Unbatchable(ONLY_LAST_STATE)
        layer.recurrent_states[state_idx] = [*recurrent_states]
        return recurrent_states[-1]

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        """Returns the old state followed by the new inputs. The state after any token is a window of that."""
        inputs = super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)
        if self.access.keeps_every_state:
            layer: Any = self.layers[layer_idx]
            layer.conv_states[state_idx] = [*inputs.unfold(-1, layer.conv_kernel_size[state_idx], 1).unbind(-2)[1:]]
        return inputs

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The keys of sparse attention's indexer: one for each group of tokens, and a state for the unfinished one."""
        self.access.check_counts((layer_idx, name), attention_mask)
        if tail is not None:
            layer: Any = self.layers[layer_idx]
            layer.compression_tails[name] = tail
            if self.access.keeps_every_state and groups is not None:
                layer.compression_tails[name] = _tails(groups, tail, attention_mask[:, -query_length - 1 :])
        self.access.write((layer_idx, name), None, states, group_size, is_exact=True)  # noise would change its picks
        length = -(-(self.access.past + query_length) // group_size)
        return self.access.read_groups((layer_idx, name), group_size, length)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.access.past + self.access.count * (self._ended or layer_idx in self._updated)

    @property
    def seen_tokens(self) -> int:
        """transformers 4 has a counter for this."""
        return self.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        attending = (index for index in range(layer_idx, len(self.layers)) if hasattr(self.layers[index], "keys"))
        first = self.access.first_visible(self._window(next(attending, layer_idx)))
        return self.access.past + self.access.count - first, first

    def _window(self, layer: int) -> Window:
        return self.spec.layers[layer].window if self.spec.layers else None

    def _layer(self, index: int) -> Any:
        spec, stored = self.spec.layers[index], self.access.kv_cache.states
        layer = spec.new_layer()
        for kind in _STATES:
            if hasattr(layer, kind):
                self._states.append(_LayerStates(self.access, index, kind))
                setattr(layer, kind, self._states[-1])
        for number in range(spec.states) if self.access.past else ():
            layer.has_previous_state[number] = True
            layer.is_recurrent_states_initialized[number] = (index, f"recurrent_states {number}") in stored
            if (convolution := stored.get((index, f"conv_states {number}"))) is not None:
                layer.is_conv_states_initialized[number], layer.conv_kernel_size[number] = True, convolution.shape[-1]
                layer.dtype, layer.device = convolution.dtype, convolution.device
        return layer

    def write_states(self) -> None:
        for states in filter(None, self._states):
            states.write_back()


def _tails(groups: Tensor, last_tail: Tensor, counts: Tensor) -> list[Tensor]:
    """The unfinished group after each new token, with zeros for the tokens still to come.

    `groups` are (rows, groups, size, ...), and `counts` a row's tokens before the step and after each new one.
    """
    size, rows = groups.shape[2], torch.arange(len(groups), device=groups.device)[:, None]
    own = torch.cat([groups, last_tail[:, None]], dim=1)[rows, counts[:, 1:] // size - counts[:, :1] // size]
    is_to_come = torch.arange(size, device=groups.device) >= counts[:, 1:, None] % size
    return [*own.masked_fill(is_to_come[..., None], 0).unbind(1)]


class _LayerStates(dict[int | str, Any]):
    """A layer's states of one kind. Its block may change one in place, or replace it: with drafts, by a list."""

    def __init__(self, access: CacheAccess, layer: int, kind: str) -> None:
        super().__init__()
        self._access, self._layer, self._kind = access, layer, kind

    def __missing__(self, key: int | str) -> Tensor | None:
        return self.setdefault(key, self._access.read_state((self._layer, f"{self._kind} {key}")))

    def get(self, key: int | str) -> Tensor | None:  # type: ignore[override]
        return self[key]

    def write_back(self) -> None:
        while self:
            key, state = self.popitem()
            if state is not None:
                self._access.write_state((self._layer, f"{self._kind} {key}"), state)


_PARTS = ("keys", "values")


@dataclass(frozen=True)
class TupleCacheView:
    """A layer's pair exists only while its block runs, and only on the rank that has the block."""

    access: CacheAccess
    spec: TupleCacheSpec

    def as_argument(self) -> Any:
        return tuple(_LazyPair(self, layer) for layer in range(self.spec.layers)) if self.access.past else None

    def run_block(self, layer: int, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves((args, kwargs), tuple, _LazyPair, within=(tuple, dict))
        result = forward(*args, **kwargs)
        if not isinstance(result, tuple):
            return result
        return tuple(self._store(layer, item) if is_key_value_pair(item) else item for item in result)

    def end_step(self) -> None:
        """Everything has been written by then."""

    def afresh(self) -> AbstractContextManager[None]:
        return self.access.afresh()

    @property
    def axes(self) -> tuple[int, int]:
        return self.spec.row_axis, self.spec.token_axis

    def _store(self, layer: int, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Write the new tokens' part. The model gets tensors of the same shapes back, which take no memory."""
        for part, tensor in zip(_PARTS, pair, strict=True):
            self.access.write((layer, part), None, tensor.movedim(self.axes, (0, 1))[:, self.access.past :])
        return tuple(tensor.new_zeros(()).expand(tensor.shape) for tensor in pair)


@dataclass(frozen=True)
class _LazyPair:
    view: TupleCacheView
    layer: int

    def __len__(self) -> int:
        return len(_PARTS)

    def __getitem__(self, index: int) -> Tensor:
        return self.view.access.read((self.layer, _PARTS[index]), with_new=False).movedim((0, 1), self.view.axes)


class StepView(Protocol):
    """The KV cache as a model's forward pass sees it."""

    @property
    def access(self) -> CacheAccess: ...

    def as_argument(self) -> Any: ...

    def run_block(self, layer: int, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...

    def end_step(self) -> None: ...


CacheView = DynamicCacheView | TupleCacheView  # of one rectangle

current_view: ContextVar[StepView | None] = ContextVar("current_view", default=None)


def view_of(kv_cache: KVCache, metadata: AttentionMetadata, locations: torch.Tensor | None = None) -> CacheView:
    access, spec = CacheAccess(kv_cache, metadata, locations), kv_cache.spec
    return TupleCacheView(access, spec) if isinstance(spec, TupleCacheSpec) else DynamicCacheView(access, spec)


def hook_blocks(model: nn.Module) -> None:
    """Hook the blocks that this process has."""
    layer = 0
    for block in find_blocks(model):
        if not any(weight.is_meta for weight in block.module.parameters()):
            _CacheHook(block.module, layer)
        layer = 0 if block.ends_stack else layer + 1


class _CacheHook(MethodHook):
    def __init__(self, block: nn.Module, layer: int) -> None:
        super().__init__(block, "forward", torch.device("meta"))
        self._layer = layer

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (view := current_view.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        return view.run_block(self._layer, self.__wrapped__, args, kwargs)

"""One step's rows of the KV cache, as the `DynamicCache` of a batch that is padded on the left.

So the model's own masks and attention do the rest: windows, chunks, sinks, soft-capping, shared and latent keys.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.spec import DynamicCacheSpec, Unbatchable
from spanwise.engine.batch import Window
from spanwise.runtime.cache_rollback import Reversible, Rollback
from spanwise.utils.scoped import patched

_STATES = ("conv_states", "recurrent_states", "compression_tails")  # the attributes in which layers keep them


class DynamicCacheView(DynamicCache, Reversible):
    """Nothing is gathered from the KV cache until a layer asks for it, and nothing is kept after its block."""

    def __init__(self, access: CacheAccess, spec: DynamicCacheSpec) -> None:
        super().__init__()
        self.access, self._spec = access, spec
        self._updated: set[int] = set()
        self._ended = False
        self._states: list[_LayerStates] = []
        if spec.layers:
            self.layers = [self._layer(index) for index in range(len(spec.layers))]
            self.layer_class_to_replicate = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DynamicCacheView, (self.access, self._spec)

    def as_argument(self) -> Any:
        return self

    def run_block(self, layer: int, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._write_states()
        result = forward(*args, **kwargs)
        self._write_states()
        return result

    def end_step(self) -> None:
        self._write_states()
        self._ended = True

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Around a block that runs between graphs, again at each replay."""
        with self.access.afresh(), patched(self, _updated=set(), _ended=False):
            yield

    def rollback(self) -> Rollback | None:
        """Writing keys again does no harm, and states are written only after their block."""
        updated = self._updated.copy()

        def roll_back() -> None:
            self._updated = updated
            for states in self._states:
                states.clear()

        return roll_back if self.access.past or not self._states else None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if key_states is None:  # a layer that keeps nothing
            return key_states, value_states
        if layer_idx in self._updated:
            raise Unbatchable("it writes to a layer's cache twice in a step")
        self._updated.add(layer_idx)
        access, keys, values = self.access, (layer_idx, "keys"), (layer_idx, "values")
        access.write(keys, self._window(layer_idx), key_states.transpose(1, 2))
        access.write(values, self._window(layer_idx), value_states.transpose(1, 2))
        if not access.past:
            return key_states, value_states
        return access.read_heads(keys), access.read_heads(values)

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
        self.access.write((layer_idx, name), None, states, group_size)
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
        return self._spec.layers[layer].window if self._spec.layers else None

    def _layer(self, index: int) -> Any:
        spec, stored = self._spec.layers[index], self.access.kv_cache.states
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

    def _write_states(self) -> None:
        for states in filter(None, self._states):
            states.write_back()


class _LayerStates(dict[int | str, Tensor | None]):
    """A layer's states of one kind. Its block may replace one, or change it in place."""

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

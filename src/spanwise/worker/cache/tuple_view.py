"""One step's rows of the KV cache, as the tuple of keys and values that older code passes from step to step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.spec import TupleCacheSpec, is_key_value_pair
from spanwise.utils.nested import map_leaves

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

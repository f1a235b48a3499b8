"""Runs a step in one forward pass, with all its tokens in one row.

Linear layers, norms and experts don't care whose a token is. Only the mixers do, so they are called for each rectangle:
attention through transformers' attention interface, and a recurrent layer through a hook. No mask passes through the
model's code. Its place is taken by a `CausalMask`, which is made only for a kernel that needs one.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import DynamicCache

from spanwise.hardware.transfers import move
from spanwise.kernels.attention_parts import AttentionSize, attend_by_parts, is_small
from spanwise.kernels.paged.entries import KNOWN_TENSORS, DeferredMask, PagedEntries, mask_maker
from spanwise.runtime.cache_rollback import Reversible, Rollback
from spanwise.runtime.hooks import MethodHook
from spanwise.utils.lazy_tensor import LazyTensor
from spanwise.utils.nested import map_leaves
from spanwise.utils.scoped import scoped_value
from spanwise.worker.backends.padded import PassLimits, Rectangle
from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.cache.views import DynamicCacheView, current_view

HAS_ATTENTION_INTERFACE = hasattr(getattr(transformers, "AttentionInterface", None), "get_interface")

Attention = Callable[..., tuple[Tensor, Any]]


def packed(rectangles: Sequence[Rectangle], limits: PassLimits) -> Iterator[list[Rectangle]]:
    """Join rectangles into as few passes as there is memory for."""
    joined: list[Rectangle] = []
    for rectangle in rectangles:
        rows = sum(len(each.rows) for each in (*joined, rectangle) if each.decodes == rectangle.decodes)
        if joined and not (limits.mixes and rows <= (limits.decode_rows if rectangle.decodes else limits.prefill_rows)):
            yield joined
            joined = []
        joined.append(rectangle)
    if joined:
        yield joined


class RaggedView(DynamicCache, Reversible):
    """The KV cache as the model sees it, for several rectangles whose tokens follow each other in one row."""

    def __init__(self, parts: Sequence[DynamicCacheView]) -> None:
        super().__init__()
        self.parts, self.access = parts, parts[0].access
        self.layers, self.layer_class_to_replicate = [spec.new_layer() for spec in parts[0].spec.layers], None
        self._shapes = [(len(part.access.metadata.rows), part.access.count) for part in parts]
        self.length = sum(rows * count for rows, count in self._shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return RaggedView, (self.parts,)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """(1, tokens, ...) as (rows, count, ...) for each rectangle."""
        pieces = tensor[0].split([rows * count for rows, count in self._shapes])
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def split_heads(self, tensor: Tensor) -> list[Tensor]:
        """The same, for attention's (1, heads, tokens, size)."""
        return [piece.transpose(1, 2) for piece in self.split(tensor.transpose(1, 2))]

    def split_arguments(self, arguments: Any) -> list[Any]:
        """A call's arguments for each rectangle: its own view, and its part of each tensor that has every token."""

        def part(number: int, value: Any) -> Any:
            if isinstance(value, Tensor):
                return self.split(value)[number] if value.shape[:2] == (1, self.length) else value
            return self.parts[number]

        kinds: Any = Tensor, RaggedView
        return [map_leaves(arguments, partial(part, number), kinds) for number in range(len(self.parts))]

    def logit_positions(self) -> list[range]:
        """For each rectangle, the tokens whose logits are wanted."""
        starts = itertools.accumulate((rows * count for rows, count in self._shapes), initial=0)
        steps = (1 if part.access.metadata.keeps_all_logits else part.access.count for part in self.parts)
        return [range(a + step - 1, b, step) for (a, b), step in zip(itertools.pairwise(starts), steps, strict=True)]

    def for_logits(self, hidden: Tensor) -> Tensor:
        return torch.cat([hidden[:, each.start : each.stop : each.step] for each in self.logit_positions()], dim=1)

    def as_argument(self) -> Any:
        return self

    def run_block(self, layer: int, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = forward(*args, **kwargs)
        for part in self.parts:
            part.write_states()
        return result

    def end_step(self) -> None:
        for part in self.parts:
            part.end_step()

    def rollback(self) -> Rollback | None:
        rollbacks = [part.rollback() for part in self.parts]

        def roll_back() -> None:
            for each in filter(None, rollbacks):
                each()

        return roll_back if all(rollbacks) else None

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if keys is None:  # a layer that keeps nothing
            return keys, values
        pieces = zip(self.parts, self.split_heads(keys), self.split_heads(values), strict=True)
        key_readers, value_readers = zip(*(part.store(k, v, layer_idx) for part, k, v in pieces), strict=True)
        return _RaggedEntries.of(keys, key_readers), _RaggedEntries.of(values, value_readers)

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Tensor:
        raise Unbatchable("its attention is sparse")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """No one number is right. With this one, the row seems no longer than the longest sequence."""
        return max(max(part.access.past + part.access.count for part in self.parts) - self.length, 1)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0


class _RaggedEntries(LazyTensor):
    """A layer's keys or values. Each rectangle's are read only when its attention runs."""

    readers: Sequence[Callable[[], Tensor]]

    @classmethod
    def of(cls, like: Tensor, readers: Sequence[Callable[[], Tensor]]) -> "_RaggedEntries":
        entries = like.as_strided(like.shape, (0,) * like.dim()).as_subclass(cls)
        entries.readers = readers
        return entries

    def resolved(self) -> Tensor:
        raise Unbatchable("its own code reads the cached keys")

    def to(self, device: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Layers that share keys move them to their own device."""
        if device in (self.device, self.dtype):
            return self
        moved = [move(read(), torch.device(device)) for read in self.readers]
        return self.of(
            moved[0].new_empty(()).expand(self.shape), [partial(moved.__getitem__, n) for n in range(len(moved))]
        )

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.to(torch.device("cpu"))


@dataclass(frozen=True)
class CausalMask(DeferredMask, Reversible):
    """Each token sees its own sequence's tokens up to itself, or the last `window` of them."""

    window: int  # or 0
    is_additive: bool  # for SDPA too, which would convert a boolean one again in each layer
    is_sdpa: bool
    may_be_left_out: bool  # the attention function is causal by itself

    @classmethod
    def in_place_of(cls, implementation: str, *, mask_function: Any, **given: Any) -> "CausalMask":
        """Stands in for one of transformers' makers of masks. Raises if the model asks for any other pattern."""
        from transformers.masking_utils import causal_mask_function

        window = 0 if mask_function is causal_mask_function else _window_of(mask_function)
        if window is None or implementation.startswith(("flash", "flex")):
            raise Unbatchable("its attention mask is neither causal nor a sliding window")
        is_sdpa = implementation == "sdpa"
        return cls(window, is_sdpa or implementation == "eager", is_sdpa, is_sdpa and given["allow_is_causal_skip"])

    def __getitem__(self, index: tuple[slice, ...]) -> "CausalMask":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise Unbatchable("its code takes a part of its attention mask")
        return self

    def rollback(self) -> Rollback:
        return lambda: None

    def attend(self, own: Attention, layer: nn.Module, query: Tensor, key: Any, value: Any, **options: Any) -> Any:
        """`own` is the model's attention function, and `options` are its keyword arguments."""
        view = current_view.get()
        assert view is not None
        if not isinstance(view, RaggedView):
            return self._attend(own, view.access, layer, query, key, value, options)
        if any(isinstance(each, Tensor) and name not in KNOWN_TENSORS for name, each in options.items()):
            raise Unbatchable("its attention takes further tensors")
        pieces = view.parts, view.split_heads(query), key.readers, value.readers, view.split_arguments(options)
        outputs = [
            self._attend(own, part.access, layer, queries, read_keys(), read_values(), own_options)[0]
            for part, queries, read_keys, read_values, own_options in zip(*pieces, strict=True)
        ]
        return _joined(outputs), None

    def _attend(
        self,
        own: Attention,
        access: CacheAccess,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: Any,
    ) -> tuple[Tensor, Any]:
        def with_mask(*_: Any, **__: Any) -> tuple[Tensor, Any]:
            width = key.shape[2]
            is_plain = access.count in (1, width) and not access.metadata.is_padded and width <= (self.window or width)
            needs_mask = not (is_plain and self.may_be_left_out)

            def mask(tokens: slice | None = None) -> Tensor | None:
                if tokens:
                    return access.part_of_mask(self.window, width, query, self.is_additive, tokens)
                return access.causal_mask(self.window, width, query, self.is_additive) if needs_mask else None

            if not is_small(query, width):
                size = AttentionSize.of(query, key, value, self.is_sdpa, needs_mask, access.kv_cache.is_8bit)
                if not size.fits:
                    return attend_by_parts(own, size, layer, query, key, value, mask, options), None
            return own(layer, query, key, value, mask(), **options)

        if query.shape[2] != access.count:
            raise Unbatchable("some of its layers leave tokens out")
        if isinstance(key, PagedEntries):
            return key.attend(with_mask, layer, query, key, value, None, **options | {"sliding_window": self.window})
        return with_mask()


def mask_unless_plain(past: int | None, implementation: str, **given: Any) -> Any:
    """Stands in for a maker of masks outside this backend: a `CausalMask` if that fits, and otherwise the real one.

    With `past`, only a mask for the tokens after so many is deferred. Any other may be a vision tower's.
    """
    if past is None or given.get("q_offset") == past:
        with suppress(Unbatchable):
            return CausalMask.in_place_of(implementation, **given)
    with scoped_value(mask_maker, None):
        return transformers.AttentionMaskInterface()[implementation](**given)


def _window_of(mask_function: Any) -> int | None:
    """Its size, if this is transformers' function for a sliding window with nothing laid over it."""
    from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

    def inner(function: Any) -> Any:
        return function.__closure__[0].cell_contents

    usual = sliding_window_causal_mask_function(1)
    parts: Any = inner(mask_function) if mask_function.__code__ is usual.__code__ else ()
    is_usual = parts[1:] == (causal_mask_function,) and parts[0].__code__ is inner(usual)[0].__code__
    return inner(parts[0]) if is_usual else None


def hook_recurrent_layers(model: nn.Module) -> None:
    """Those that have a state are the modules with a layer of the cache and a convolution."""
    for module in model.modules():
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children()):
            _RecurrentHook(module, "forward", torch.device("meta"))


class _RecurrentHook(MethodHook):
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(view := current_view.get(), RaggedView):
            return self.__wrapped__(*args, **kwargs)
        results = [self.__wrapped__(*own, **named) for own, named in view.split_arguments((args, kwargs))]
        if isinstance(results[0], tuple):
            return _joined([each[0] for each in results]), *results[0][1:]
        return _joined(results)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([piece.flatten(0, 1) for piece in pieces])[None]

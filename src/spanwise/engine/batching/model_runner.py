"""Runs a model's own forward pass on a packed row, after checking at start-up that packing keeps its logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from spanwise.engine.batching.attention import (
    AttentionMetadata,
    KVCache,
    QuerySpan,
    Unbatchable,
    current_metadata,
    packed_attention,
)
from spanwise.engine.batching.executor import Executor
from spanwise.findings import summary
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.scoped import patched, scoped_value

_NAME = "spanwise_packed"
_TRIAL_LENGTH = 36
TRIAL_TOKENS = [10 + 7 * index % 40 for index in range(_TRIAL_LENGTH)]


@dataclass(frozen=True)
class Chunk:
    """The tokens that one sequence puts into a step."""

    span: QuerySpan
    tokens: list[int]
    positions: Tensor  # (1, tokens), or (3, tokens) where a picture's have a time, a row and a column
    embeddings: Tensor | None = None  # in place of the tokens' own


class ModelRunner:
    def __init__(self, model: Any, served_context: int, executor: Executor) -> None:
        """Raises `Unbatchable`."""
        if hasattr(model, "active_peft_config"):
            raise Unbatchable("its adapter works on each prompt as a whole")
        self.model, self._executor = language_model_of(model), executor
        self._served_context = served_context
        try:
            self.windows = _windows(self.model.config.get_text_config(), served_context)
            self.trial_cache = self._check_packing()
        except (Unbatchable, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:  # a model that isn't an ordinary decoder fails in any way
            raise Unbatchable(f"its code doesn't take packed sequences ({summary(error)})") from error

    def start(self, kv_cache: KVCache, chunks: Sequence[Chunk], nans: NanReport | None = None) -> Callable[[], Tensor]:
        """Start a forward pass. Returns the function that finishes it and gives each chunk's last logits.

        With `nans`, logits that aren't finite are returned like any others.
        """
        device = self.model.device
        inputs = {"input_ids": torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=device)}
        if any(chunk.embeddings is not None for chunk in chunks):
            parts = [self.embed(chunk.tokens) if chunk.embeddings is None else chunk.embeddings for chunk in chunks]
            inputs = {"inputs_embeds": torch.cat(parts)[None]}
        axes = max(len(chunk.positions) for chunk in chunks)
        positions = torch.cat([chunk.positions.expand(axes, -1) for chunk in chunks], dim=1).to(device)
        last = torch.tensor([chunk.span.query_len for chunk in chunks], device=device).cumsum(0) - 1
        positions = positions if axes == 1 else positions[:, None]

        def forward() -> Tensor:
            metadata = AttentionMetadata(kv_cache, [chunk.span for chunk in chunks], self._served_context)
            with scoped_value(current_metadata, metadata), nans.in_place_of_errors() if nans else nullcontext():
                return self.model(**inputs, position_ids=positions, use_cache=False).logits[0]

        return self._executor.start(forward, lambda: self._packing(last))

    def embed(self, tokens: list[int]) -> Tensor:
        table = self.model.get_input_embeddings()
        return table(torch.tensor(tokens, device=table.weight.device)).to(self.model.device)

    @contextmanager
    def _packing(self, last: Tensor) -> Iterator[None]:
        """Switch the model to packed attention, and have its head compute only the positions in `last`."""
        head = self.model.get_output_embeddings()
        with (
            using_packed_attention(self.model),
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, last]),
        ):
            yield

    def _check_packing(self) -> KVCache:
        """Compare three interleaved sequences, in prefill and decode, with a plain call. Returns their KV cache."""
        if self.model.config.is_encoder_decoder or self._served_context <= _TRIAL_LENGTH:
            raise Unbatchable("it has an encoder" if self.model.config.is_encoder_decoder else "its context is tiny")
        tokens = TRIAL_TOKENS
        plain = self.model(input_ids=torch.tensor([tokens], device=self.model.device), use_cache=True)
        kinds = {type(layer).__name__ for layer in getattr(plain.past_key_values, "layers", ())}
        if kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}:
            raise Unbatchable("some of its layers keep a state other than keys and values")

        def chunk(sequence: int, start: int, stop: int) -> Chunk:
            slots = np.arange(stop) + sequence * _TRIAL_LENGTH
            return Chunk(QuerySpan(slots, stop - start), tokens[start:stop], torch.arange(start, stop)[None])

        kv_cache = KVCache(3 * _TRIAL_LENGTH, self.windows)
        self.start(kv_cache, [chunk(0, 0, 20), chunk(1, 0, 10), chunk(2, 0, 4)])()
        elsewhere = [layer for layers in self._executor.collective_rpc(_layers_in, kv_cache) for layer in layers]
        if sorted([*kv_cache.layers, *elsewhere]) != list(range(len(self.windows))):
            raise Unbatchable("its layers have attention code of their own")
        packed = self.start(kv_cache, [chunk(0, 20, 21), chunk(1, 10, 11), chunk(2, 4, _TRIAL_LENGTH)])()
        if not logits_agree(self.model, packed, plain.logits[0, [20, 10, -1]]):
            raise Unbatchable("packing sequences together changes its logits")
        return kv_cache


def using_packed_attention(model: Any) -> AbstractContextManager[None]:
    ALL_ATTENTION_FUNCTIONS[_NAME] = packed_attention
    return patched(language_model_of(model).config.get_text_config(), _attn_implementation_internal=_NAME)


def language_model_of(model: Any) -> Any:
    """The module that has the language head: the model itself, or the language model inside it."""
    inner = getattr(model, "language_model", None)
    return inner if hasattr(inner, "generate") else model


def logits_agree(model: Any, actual: Tensor, expected: Tensor) -> bool:
    """Whether two ways of computing logits agree as closely as the model's precision allows."""
    actual, expected = (each.float().clamp(min=-1e4).log_softmax(-1).clamp(min=-100) for each in (actual, expected))
    exact = model.dtype == torch.float32 and not any(weight.dtype.itemsize == 1 for weight in model.parameters())
    return bool((actual - expected).std() <= (1e-3 if exact else 0.15) * expected.std())


def _layers_in(plan: object, kv_cache: KVCache) -> list[int]:
    return list(kv_cache.layers)


def _windows(config: Any, served_context: int) -> list[int | None]:
    """Each layer's sliding window, or None. A model would express it in its mask, which a packed row doesn't have."""
    rope = vars(config).get("rope_parameters") or vars(config).get("rope_scaling") or {}
    trained = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", served_context)
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope") and served_context > trained:
        raise Unbatchable(f"beyond {trained:,} tokens its positions depend on the longest sequence (see --context)")
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    kinds = getattr(config, "layer_types", None)
    if not kinds and window and getattr(config, "cache_implementation", None) == "hybrid":
        raise Unbatchable("this release of transformers doesn't say which of its layers have a window")
    kinds = kinds or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    if strange := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unbatchable(f"it has {min(strange)} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]

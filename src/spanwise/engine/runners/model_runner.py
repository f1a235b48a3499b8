"""Runs a model's own forward pass on a batch, with a view of the KV cache in place of the cache that it would make."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from spanwise.engine.cache.kv_cache import KVCache
from spanwise.engine.cache.views import current_view, hook_blocks, view_of
from spanwise.engine.runners.convention import CallConvention, Shift
from spanwise.engine.runners.cpu_linear import multiply_weight_first
from spanwise.engine.runners.executor import Executor
from spanwise.engine.runners.recording import language_model_of
from spanwise.engine.scheduling.metadata import AttentionMetadata, CacheSize
from spanwise.engine.scheduling.scheduler import Batch
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.scoped import scoped_value


class ModelRunner:
    def __init__(self, model: Any, convention: CallConvention, kv_cache: KVCache, executor: Executor) -> None:
        self.model, self.convention, self.kv_cache, self.executor = model, convention, kv_cache, executor
        self.language_model = language_model_of(model)
        self._device = self.language_model.device
        hook_blocks(model)
        multiply_weight_first(model)
        if (head := self.language_model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(_only_last_token)

    def start(self, batch: Batch, nans: NanReport) -> Callable[[], Tensor]:
        """Start a step. Returns the function that finishes it and gives each row's last logits, finite or not."""
        tokens = [row.sequence.tokens[row.stop - batch.metadata.count : row.stop] for row in batch.rows]
        shifts = [row.sequence.position_shift for row in batch.rows]
        return self.executor.start(lambda: self.forward(tokens, batch.metadata, shifts, nans))

    def forward(
        self,
        tokens: list[list[int]],
        metadata: AttentionMetadata,
        shifts: list[Shift] | None = None,
        nans: NanReport | None = None,
    ) -> Tensor:
        view, shifts = view_of(self.kv_cache, metadata), shifts or [()] * len(tokens)
        arguments = self.convention.arguments(tokens, shifts, metadata, view.as_argument(), self._device)
        with scoped_value(current_view, view), (nans or NanReport()).in_place_of_errors():
            logits = self.language_model(**arguments).logits[:, -1]
        view.end_step()
        return logits

    def resize_cache(self, size: CacheSize) -> None:
        self.executor.collective_rpc(_resize, self.kv_cache, size)


def _only_last_token(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In a step, the logits of the other tokens would only take memory."""
    return args if current_view.get() is None or args[0].dim() != 3 else (args[0][:, -1:], *args[1:])


def _resize(plan: object, kv_cache: KVCache, size: CacheSize) -> None:
    kv_cache.resize(size)

"""Drafts with a checkpoint's own multi-token-prediction head."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spanwise.engine.batch import CacheLocation
from spanwise.engine.sequence import Sequence
from spanwise.findings import summary
from spanwise.runtime.recording import ORDINARY_TOKEN
from spanwise.verify import is_fatal
from spanwise.worker.batching import Batching
from spanwise.worker.cache.access import AttentionMetadata, CacheAccess
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.mtp_layer import HeadLayer
from spanwise.worker.speculation.mtp_graphs import DraftPasses

_DEPTHS = 1, 2, 3, 4, 7
_DEPTHS_IN_STAGES = 1, 3  # a pipeline captures every depth's graphs as it starts
_NOT_FINITE = -1  # in the place of a draft token


class MtpDrafter:
    """It keeps nothing of a sequence: all that a draft starts from is in the KV cache."""

    name = "the MTP head"
    is_free = False

    def __init__(self, batching: Batching) -> None:
        """It drafts once, so that the head's kernels are proved before the first request. Raises `Unbatchable`."""
        assert batching.head
        self._layer, self._passes, self._kv_cache = batching.head, self._passes_for(batching), batching.runner.kv_cache
        self.depths: tuple[int, ...] = _DEPTHS if batching.runner.ranks.depth == 1 else _DEPTHS_IN_STAGES
        self._device, self._embedding = batching.runner.device, batching.runner.language_model.get_input_embeddings()
        self._vocabulary = min(len(self._embedding.weight), batching.trial.vocabulary)
        self._table_device = self._embedding.weight.device
        try:
            self._draft([batching.trial.prefill_example()], [ORDINARY_TOKEN], 1)
        except Exception as error:
            if is_fatal(error):
                raise
            raise Unbatchable(f"{self.name} failed ({self._layer.failure or summary(error)})") from error

    def confidence_groups(self, sequence: Sequence) -> list[int]:
        """A draft token's group is its place in the draft."""
        return [*range(max(self.depths))]

    def propose(self, sequences: list[Sequence], locations: list[CacheLocation], depth: int) -> list[list[int]]:
        return self._draft(locations, [sequence.tokens[-1] for sequence in sequences], depth)

    def _passes_for(self, batching: Batching) -> DraftPasses:
        assert isinstance(batching.head, HeadLayer)
        return DraftPasses(batching, batching.head.head, batching.head.draft)

    @torch.inference_mode()
    def _draft(self, locations: list[CacheLocation], tokens: list[int], depth: int) -> list[list[int]]:
        """The host waits once, unless the embedding is in host memory."""
        if self._layer.failure:
            raise RuntimeError(self._layer.failure)
        scores, ids = (torch.cat(each, dim=1) for each in zip(*self._choices(locations, tokens, depth), strict=True))
        drafts = ids.masked_fill(~scores.isfinite(), _NOT_FINITE).tolist()
        if any(_NOT_FINITE in draft for draft in drafts):
            raise FloatingPointError("its logits are infinite or NaN")
        return drafts

    def _choices(
        self, locations: list[CacheLocation], tokens: list[int], depth: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pass's highest logits and their tokens, which go into the next pass without leaving the device."""
        ids = torch.tensor([[min(token, self._vocabulary - 1)] for token in tokens])
        rows = tuple(CacheLocation(row.start, row.tables, row.copies, row.state_from) for row in locations)
        hidden = self._layer.last(CacheAccess(self._kv_cache, AttentionMetadata(rows, 1)))
        for ahead in range(depth):
            result = self._passes(AttentionMetadata(self._rows_of_pass(rows, ahead), 1), self._embed(ids), hidden)
            scores, ids = result[:, : self._vocabulary].max(1, keepdim=True)
            hidden = result[:, None, -hidden.shape[-1] :].to(hidden.dtype)
            yield scores, ids

    def _rows_of_pass(self, rows: tuple[CacheLocation, ...], ahead: int) -> tuple[CacheLocation, ...]:
        """For the pass that comes after `ahead` others. Only the first makes the copies of shared pages."""
        return tuple(CacheLocation(row.start + ahead, row.tables) for row in rows) if ahead else rows

    def _embed(self, ids: Tensor) -> Tensor:
        """The ids are within the table, so this does without the model's guard, which would wait to check them."""
        ids = ids.to(self._table_device, non_blocking=ids.is_cpu)
        with torch.cuda.device_of(ids):
            return self._embedding(ids).to(self._device, non_blocking=True)

"""Drafts with an assistant, such as Gemma 4's, whose layers attend to the keys and values in the target's own pages.

Each pass of a draft has the position of the sequence's last token, and sees the tokens before that. It takes a token's
embedding and a hidden state: at first the target's, and then its own from the pass before. It writes nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.checkpoint.assistant import shared_layers
from spanwise.engine.batch import CacheLocation, Window
from spanwise.hardware.transfers import move
from spanwise.kernels.paged.entries import DeferredMask
from spanwise.runtime.cache_rollback import Reversible, Rollback
from spanwise.worker.backends.ragged import Attention, CausalMask
from spanwise.worker.batching import Batching
from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.cache.views import StepView
from spanwise.worker.cpu_linear import replace_float32_linears
from spanwise.worker.fusion import fuse_small_ops
from spanwise.worker.speculation.mtp import MtpDrafter
from spanwise.worker.speculation.mtp_graphs import DraftPasses


class AssistantDrafter(MtpDrafter):
    name = "the assistant"

    def __init__(self, batching: Batching, assistant: Any) -> None:
        """The target's steps must store their hidden states. Raises `Unbatchable`."""
        runner = batching.runner
        self._assistant = assistant
        self._shared = shared_layers(runner.language_model.config.get_text_config())
        if any((layer, "keys") not in runner.kv_cache.pages for layer in self._shared.values()):
            raise Unbatchable("the layers whose keys the assistant reads are in a later stage of the pipeline")
        fuse_small_ops(assistant, runner.replacements)
        replace_float32_linears(assistant, runner.replacements)
        super().__init__(batching)

    def _passes_for(self, batching: Batching) -> DraftPasses:
        return DraftPasses(batching, self._assistant, self._forward)

    def _rows_of_pass(self, rows: tuple[CacheLocation, ...], ahead: int) -> tuple[CacheLocation, ...]:
        """Every pass sees the keys that the last cached token saw."""
        return tuple(CacheLocation(row.start - 1, _tables_before_copies(row)) for row in rows)

    def _forward(self, view: StepView, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """One pass. Each row of the result has the logits, and then the hidden state for the next pass.

        The assistant's own `forward` would copy all the keys out of their pages, to its device.
        """
        assistant, access = self._assistant, view.access
        output = assistant.model(
            inputs_embeds=assistant.pre_projection(torch.cat([embeddings, hidden], dim=-1)),
            attention_mask={kind: _SharedAttention(access, layer) for kind, layer in self._shared.items()},
            position_ids=access.starts(hidden)[:, None] + 1,
            shared_kv_states=dict.fromkeys(self._shared, (None, None)),
            use_cache=False,
        ).last_hidden_state[:, 0]
        logits = _clustered_logits(assistant, output) if assistant.masked_embedding else assistant.lm_head(output)
        return torch.cat([logits, assistant.post_projection(output)], dim=-1)


@dataclass(frozen=True)
class _SharedAttention(DeferredMask, Reversible):
    """Stands in for a mask, and attends to one of the target's layers. The query goes to the device with the pages."""

    access: CacheAccess
    layer: int

    def rollback(self) -> Rollback:
        return lambda: None

    def attend(self, own: Attention, layer: nn.Module, query: Tensor, key: Any, value: Any, **options: Any) -> Any:
        names, kv_cache = ((self.layer, "keys"), (self.layer, "values")), self.access.kv_cache
        pages, window = kv_cache.pages[names[0]], kv_cache.windows[names[0]]
        is_sdpa = getattr(layer.config, "_attn_implementation", None) == "sdpa"
        mask = CausalMask(window or 0, is_additive=True, is_sdpa=is_sdpa, may_be_left_out=is_sdpa)
        with torch.cuda.device_of(pages):
            keys, values = map(self.access.read_for_attention, names)
            output, _ = mask.attend(own, layer, move(query, pages.device), keys, values, **options)
        return move(output, query.device), None


def _tables_before_copies(row: CacheLocation) -> dict[Window, list[int]]:
    """The step has yet to copy a page that the row shares, so these have the original in its place."""
    tables = dict(row.tables)
    for window, (shared, own) in row.copies.items():
        tables[window] = [shared if page == own else page for page in tables[window]]
    return tables


def _clustered_logits(assistant: Any, output: Tensor) -> Tensor:
    """A small assistant scores only the likeliest clusters of its vocabulary. transformers' code for that waits."""
    clusters = assistant.masked_embedding
    likeliest = clusters.centroids(output).topk(clusters.centroid_intermediate_top_k).indices
    tokens = clusters.token_ordering.long().view(clusters.num_centroids, -1)[likeliest].flatten(1)
    scores = (output[:, None] @ assistant.lm_head.weight[tokens].mT)[:, 0]
    return (scores.amin(1, keepdim=True) - 1).expand(-1, clusters.vocab_size).scatter(1, tokens, scores)

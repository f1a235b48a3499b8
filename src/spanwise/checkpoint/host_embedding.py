"""Which embedding a plan may leave in host memory. `runtime/host_embedding.py` looks it up there."""

from typing import Any

from torch import nn

from spanwise.checkpoint.model import Checkpoint


def movable_embedding(checkpoint: Checkpoint, model: Any) -> str | None:
    """The name of the token embedding's weight, or of a packed embedding, if nothing but a lookup reads it.

    A tied one is the head too. So is that of a model which writes text without a head of its own.
    """
    try:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
        return None
    has_own_head = head is not None and head is not embedding
    table = getattr(embedding, "codes", embedding.weight)
    weights = model.named_parameters(remove_duplicate=False)
    names = [name.removesuffix(".codes") for name, weight in weights if weight is table]
    if len(names) != 1 or not (has_own_head or checkpoint.pooling):
        return None
    return None if checkpoint.adapter_weights(names[0].removesuffix(".weight")) else names[0]

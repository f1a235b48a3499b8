"""`flash_attn.bert_padding`, as in release 2.6: between padded batches and their tokens laid end to end."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    output = values.new_zeros(first_axis_dim, *values.shape[1:])
    output[indices] = values
    return output


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The real tokens, their places in the flattened batch, each sequence's bounds, and the longest length."""
    lengths = attention_mask.sum(-1)
    indices = attention_mask.flatten().nonzero().flatten()
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    return hidden_states.flatten(0, 1)[indices], indices, bounds, int(lengths.max())

"""Refuses an id beyond its embedding table. On a GPU that would be a device-side assert, which kills the process."""

import re
from itertools import chain
from typing import Any

import torch
from torch import nn

from spanwise.findings import refusal


def table_and_ids(args: Any, kwargs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """From the arguments of `F.embedding` or of `torch.embedding`, which has them the other way round."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    table, ids = sorted(tensors[:2], key=lambda tensor: not tensor.is_floating_point())
    return table, ids


def check_lookup(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    table, ids = table_and_ids(args, kwargs)
    if not table.is_floating_point() or ids.is_floating_point() or ids.is_meta:
        return
    rows = len(table)
    outside = (ids < 0) | (ids >= rows)
    if not outside.any():
        return
    culprit = int(ids[outside][0])
    names = (name for name, weight in model.named_parameters() if weight is table and name != "weight")
    packed = (name for name, module in model.named_modules() if name and module is getattr(table, "layer", None))
    name = next(chain(names, packed), "an embedding table").removesuffix(".weight")
    if re.search(r"pos|wpe", name.rpartition(".")[2]):
        raise refusal(
            "context-overflow",
            f"the sequence is too long: it needs row {culprit} of the position table {name}, which has {rows} rows.",
            "shorten the prompt, or ask for fewer new tokens",
        )
    raise refusal(
        "token-range",
        f"the input has the id {culprit}, but {name} has {rows} rows (0 to {rows - 1}).",
        "use the tokenizer that was released with these weights; after adding tokens, call resize_token_embeddings",
    )

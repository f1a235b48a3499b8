"""The start-up trial: an input must give the same result in a padded batch as it does alone."""

from collections.abc import Sequence
from typing import Any

import torch

from spanwise.engine.failures import is_fatal
from spanwise.findings import summary
from spanwise.worker.pooling.inputs import Input
from spanwise.worker.pooling.runner import PoolingRunner

_TEXTS = ("A bridge of several spans carries the road across the river, and each of them rests on two piers.", "A ford")


def trial_inputs(tokenizer: Any, context: int) -> list[Input]:
    """A long one and a short one, each with the special tokens that the model expects."""
    rows = tokenizer(list(_TEXTS), truncation=True, max_length=context)["input_ids"]
    return [Input(index, tokens) for index, tokens in enumerate(rows)]


def why_unbatchable(runner: PoolingRunner, inputs: Sequence[Input], tolerance: float) -> str | None:
    """The error is taken as a share of the largest value, or of 1, since a lone logit may be near zero."""
    alone = torch.cat([runner.pooled([each]) for each in inputs])
    try:
        together = runner.pooled(inputs)
    except Exception as error:
        if is_fatal(error):
            raise
        return f"a batch fails ({summary(error)})"
    difference = float((together - alone).abs().max() / alone.abs().max().clamp(min=1))
    return None if difference <= tolerance else f"padding changes its results by {difference:.2%}"

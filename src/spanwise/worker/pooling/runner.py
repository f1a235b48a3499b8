"""Puts a batch of inputs through the model, and turns each one's output into an embedding or a score."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from spanwise.checkpoint.pooling.config import PoolingConfig
from spanwise.checkpoint.pooling.head import Normalize, activation_named
from spanwise.runtime.nan_tracker import NanReport
from spanwise.worker.pooling.inputs import Input


def load_head(config: PoolingConfig) -> nn.Sequential:
    activation = [activation_named(config.activation)] if config.activation else []
    return nn.Sequential(*(module.load() for module in config.head), *activation)


class PoolingRunner:
    """Pooling and the head run on the CPU in float32, so a GPU holds only what the plan has traced."""

    def __init__(self, model: Any, config: PoolingConfig, head: nn.Sequential) -> None:
        self._model, self._config, self._head = model, config, head
        self._pad_token = max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's wrapper
        self._takes_token_types = "token_type_ids" in inspect.signature(base.forward).parameters

    def run(self, inputs: Sequence[Input]) -> Tensor:
        """A row for each input."""
        return self._head(self.pooled(inputs))[:, : self._config.dimensions]

    def pooled(self, inputs: Sequence[Input]) -> Tensor:
        """What the head is given. Padding is on the right, where it moves no token's position."""
        arguments = {
            "input_ids": _padded([each.tokens for each in inputs], self._pad_token),
            "attention_mask": _padded([[1] * len(each.tokens) for each in inputs]),
        }
        if self._takes_token_types and any(each.token_types for each in inputs):
            arguments["token_type_ids"] = _padded([each.token_types or [0] * len(each.tokens) for each in inputs])
        with NanReport().in_place_of_errors():
            output = self._model(**arguments, return_dict=True)
        if (pool := self._config.pooling) is None:
            return output.logits.float()
        pairs = zip(output.last_hidden_state, inputs, strict=True)
        return torch.stack([pool(states[: len(each.tokens)], each.start) for states, each in pairs])

    def shortened(self, embedding: Tensor, dimensions: int) -> Tensor:
        """Its first dimensions, at unit length again if the model normalizes."""
        last = self._head[-1] if self._head else None
        return last(embedding[:dimensions]) if isinstance(last, Normalize) else embedding[:dimensions]


def _padded(rows: list[list[int]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

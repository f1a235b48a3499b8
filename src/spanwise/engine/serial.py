"""Generates one answer at a time with the model's own `generate()`, for a model that can't be batched."""

import math
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from spanwise.engine.sequence import Sequence
from spanwise.utils.nested import map_leaves

# The `Sequence` does all the sampling and stopping, as it does in a batch.
PLAIN_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "min_new_tokens": 0}


def model_inputs(model: Any, sequence: Sequence) -> dict[str, Any]:
    return map_leaves(
        sequence.prompt.inputs, lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor
    )


def forcing(token: int, scores: torch.Tensor) -> torch.Tensor:
    """Scores like these, from which `generate()` can choose only `token`."""
    forced = torch.full_like(scores, -math.inf)
    forced[0, token] = 0
    return forced


def generate_alone(model: Any, sequence: Sequence) -> None:
    def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores if sequence.done else forcing(sequence.sample_next(scores[0]), scores)

    def is_done(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return input_ids.new_full((1,), sequence.done, dtype=torch.bool)

    hooks = {"logits_processor": LogitsProcessorList([choose]), "stopping_criteria": StoppingCriteriaList([is_done])}
    model.generate(**model_inputs(model, sequence), **PLAIN_DECODING, **hooks, max_new_tokens=sequence.max_new_tokens)
    assert sequence.done, "generate() stopped before the answer had ended"

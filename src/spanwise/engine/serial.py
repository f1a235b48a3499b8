"""Generates one answer at a time with the model's own `generate()`, for a model that can't be batched."""

import math
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from spanwise.engine.sampler import sample
from spanwise.engine.sequence import Sequence
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.nested import map_leaves

# The engine does all the sampling and stopping, as it does in a batch.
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
    report = NanReport()

    def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if sequence.done:
            return scores
        [chosen] = sample(scores, [sequence.sampling])
        if chosen is None:
            raise report.explain()
        sequence.append(chosen)
        return forcing(chosen.token, scores)

    def is_done(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return input_ids.new_full((1,), sequence.done, dtype=torch.bool)

    hooks = {"logits_processor": LogitsProcessorList([choose]), "stopping_criteria": StoppingCriteriaList([is_done])}
    with report.in_place_of_errors():
        model.generate(
            **model_inputs(model, sequence), **PLAIN_DECODING, **hooks, max_new_tokens=sequence.max_new_tokens
        )
    assert sequence.done, "generate() stopped before the answer had ended"

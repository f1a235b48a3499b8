"""Compares the engine's logits with a reference model's, which is made to give the same answers (teacher forcing)."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from spanwise.diagnostics.bench.generation import generate
from spanwise.diagnostics.bench.job import Answer
from spanwise.diagnostics.bench.report import Comparison, Placement, Reference

# Shares of the logits' standard deviation. Unrelated logits differ by more than 1.
_TOLERANCES = {"float32": 0.005, "float16": 0.08, "bfloat16": 0.2}
_ROWS = 4  # in one batch: the reference may have little memory to spare
_LOWEST_LOGPROB = -100  # a model may rule tokens out with -inf


def compare(
    model: Any, reference: Reference, answers: list[Answer], engine: Placement, kv_cache: str | None = None
) -> Comparison:
    """The error is the worst answer's. It is the median of its decode steps, since rounding alone sends a token to
    another expert now and then, whereas a fault shows at every step.
    """
    errors = [
        errors for start in range(0, len(answers), _ROWS) for errors in _errors(model, answers[start : start + _ROWS])
    ]
    # Packed products round to 16 bits, and an 8-bit KV cache about as coarsely. The reference's cache is a full one.
    tolerance = _TOLERANCES["bfloat16" if engine.quantization or kv_cache else engine.dtype]
    if not all(math.isfinite(error) for row in errors for error in row):
        return Comparison(reference, None, tolerance)
    return Comparison(reference, max(statistics.median(decoded) for _prefill, *decoded in errors), tolerance)


def _errors(model: Any, answers: list[Answer]) -> Iterator[list[float]]:
    """For each answer, the error at each of its tokens."""
    steps = iter(zip(*(answer.tokens for answer in answers), strict=True))

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = torch.tensor(next(steps), device=scores.device)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0)

    prompts, length = [answer.prompt for answer in answers], len(answers[0].tokens)
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = generate(model, prompts, length, logits_processor=LogitsProcessorList([force]), **wanted)
    logprobs = torch.stack([step.cpu() for step in output.logits], dim=1).float().log_softmax(-1)
    for answer, expected in zip(answers, logprobs, strict=True):
        yield list(map(_error, answer.logprobs, expected))


def _error(actual: dict[int, float], expected: Tensor) -> float:
    """The root mean square of the differences, as a share of the standard deviation over the vocabulary."""
    expected = expected.clamp(min=_LOWEST_LOGPROB)
    differences = torch.tensor(list(actual.values())).clamp(min=_LOWEST_LOGPROB) - expected[list(actual)]
    return float(differences.square().mean().sqrt() / expected.double().std())

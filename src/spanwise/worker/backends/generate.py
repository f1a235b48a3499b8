"""Generates one answer at a time with the model's own `generate()`, for a model or a request that can't be batched."""

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from spanwise.engine.events import TokenDelta
from spanwise.worker.backends.beams import search_beams
from spanwise.worker.long_context import length_limit, prompt_logits, restoring_rope
from spanwise.worker.sampler import Sample, sample, score
from spanwise.frontend.output_processor import Sequence
from spanwise.runtime.generation_config import has_beams, plain_decoding
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import forcing, language_model_of
from spanwise.utils.nested import map_leaves

_SIGN_OF_LIFE = 64  # tokens


def model_inputs(model: Any, sequence: Sequence) -> dict[str, Any]:
    inputs = sequence.prompt.with_pictures()
    return map_leaves(inputs, lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor)


def generate_alone(model: Any, sequence: Sequence) -> None:
    config, inner = sequence.generation_config, language_model_of(model)
    if inner.config.is_encoder_decoder:
        sequence.start_new_text()
    # In these cases a prompt that is read token by token gets other logits.
    if sequence.next_to_score and (length_limit(inner.config) or getattr(config, "guidance_scale", None)):
        with restoring_rope(model):
            _score_prompt(model, sequence)
    if not sequence.max_new_tokens and not sequence.next_to_score:
        sequence.append(Sample(0))  # which ends it, and isn't kept
        return
    best_beam = None
    if has_beams(config) and sequence.max_new_tokens:
        with restoring_rope(model):
            best_beam = search_beams(model, sequence, model_inputs(model, sequence) | _stopping(sequence))
    if best_beam is None or sequence.sampling.params.logprobs is not None:
        with restoring_rope(model):
            _decode(model, sequence, best_beam)
    else:
        for token in itertools.takewhile(lambda _: not sequence.done, best_beam):
            sequence.append(Sample(token))
    if not sequence.done:
        assert best_beam is not None, "generate() stopped before the answer had ended"
        sequence.finish("stop")


def _score_prompt(model: Any, sequence: Sequence) -> None:
    report, start = NanReport(), 1
    with report.in_place_of_errors():
        for logits in prompt_logits(model, sequence.tokens):
            first, stop = sequence.next_to_score, start + len(logits)
            if first is None or sequence.done:
                return
            if tokens := sequence.tokens[first:stop]:
                for scored in score(logits[first - start :][: len(tokens)], tokens, sequence.sampling):
                    sequence.add_score(_finite(scored, report))
            sequence.emit(TokenDelta(""))
            start = stop


def _decode(model: Any, sequence: Sequence, given: list[int] | None) -> None:
    """Sample the answer, or get the log probabilities of its `given` tokens.

    A sequence that began in a batch first goes through the tokens that it has. So does a prompt that is to be scored.
    """
    inputs, start = model_inputs(model, sequence), sequence.next_to_score or sequence.prompt.length
    if sequence.next_to_score:
        inputs = {name: value[:, :start] for name, value in inputs.items()}
    if sequence.next_to_score or sequence.sampling.params.ignore_eos:  # an end token in the prompt must not end it
        inputs = inputs | {"eos_token_id": None}
    report, positions = NanReport(), itertools.count(start)

    def choose(input_ids: Tensor, scores: Tensor) -> Tensor:
        position = next(positions)
        if sequence.done:
            return scores
        if position == start and language_model_of(model).config.is_encoder_decoder:
            sequence.sampling.start_decoder(input_ids[0].tolist())
        if position == sequence.next_to_score:
            sequence.add_score(_finite(score(scores, [sequence.tokens[position]], sequence.sampling)[0], report))
        if position == len(sequence.tokens):
            state = sequence.sampling
            [chosen] = score(scores, [given[sequence.num_generated]], state) if given else sample(scores, [state])
            sequence.append(_finite(chosen, report))
        return scores if sequence.done else forcing(sequence.tokens[position], scores)

    hooks = {"logits_processor": LogitsProcessorList([choose]), **_stopping(sequence)}
    with report.in_place_of_errors():
        steps = sequence.prompt.length - start + max(len(given) if given else sequence.max_new_tokens, 1)
        model.generate(**inputs, **plain_decoding(model), **hooks, max_new_tokens=steps)


def _stopping(sequence: Sequence) -> dict[str, Any]:
    """The argument with which `generate()` stops when the sequence is done, and gives signs of life until then."""
    steps = itertools.count(1)

    def is_done(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if next(steps) % _SIGN_OF_LIFE == 0 and not sequence.done:
            sequence.emit(TokenDelta(""))
        return input_ids.new_full((len(input_ids),), sequence.done, dtype=torch.bool)

    return {"stopping_criteria": StoppingCriteriaList([is_done])}


def _finite(chosen: Sample | None, report: NanReport) -> Sample:
    if chosen is None:
        raise report.explain()
    return chosen

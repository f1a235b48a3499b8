"""Beam search by the model's own `generate()`, for a model whose generation config asks for it."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from spanwise.worker.sampler import SamplingState, penalize_repeats, shift_and_mask
from spanwise.frontend.output_processor import Sequence
from spanwise.runtime.generation_config import BEAM_SEARCH, in_force, plain_decoding
from spanwise.runtime.recording import language_model_of


class _Beams:
    """A logits processor that applies a request's bias, penalties and grammar to each beam."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self.start: list[int] = []  # the tokens that `generate()` began with
        self._states: dict[tuple[int, ...], SamplingState] = {}  # by a beam's tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._states:
            self.start = input_ids[0].tolist()
        beams = [tuple(row) for row in input_ids[:, len(self.start) :].tolist()]
        self._states = {
            beam: self._states[beam[:-1]].after(beam[-1]) if beam else self._sequence.sampling for beam in beams
        }
        states = [self._states[beam] for beam in beams]
        if self._sequence.sampling.window is not None:  # otherwise `generate()` has applied it
            penalize_repeats(scores, states)
        shift_and_mask(scores, states)
        return scores


def search_beams(model: Any, sequence: Sequence, inputs: dict[str, Any]) -> list[int]:
    """The best beam's tokens. `inputs` are the prompt's, with any further arguments of `generate()`."""
    config, sampling, beams = sequence.generation_config, sequence.sampling, _Beams(sequence)
    arguments = plain_decoding(model) | sequence.generate_arguments() | in_force(config, BEAM_SEARCH)
    arguments |= in_force(config, {"max_time": None})
    params = sampling.params
    if params.ignore_eos or params.stop_token_ids:
        arguments["eos_token_id"] = sorted(sequence.stops.tokens) or None
    if sampling.grammar:
        arguments["forced_eos_token_id"] = None
    elif config.stop_strings and not (params.ignore_eos or params.min_tokens):
        arguments |= {"stop_strings": config.stop_strings, "tokenizer": sequence.tokenizer}
    device, seed = language_model_of(model).device, params.seed
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        tokens = model.generate(**inputs, **arguments, logits_processor=LogitsProcessorList([beams]))[0].tolist()
    start = len(beams.start)
    return tokens[start:] if tokens[:start] == beams.start else tokens

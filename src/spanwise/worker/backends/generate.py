"""Generates one answer at a time with the model's own `generate()`, for a model or a request that can't be batched."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from spanwise.engine.batch import Output, Sample
from spanwise.findings import refusal
from spanwise.frontend.failures import failure_of
from spanwise.frontend.prompt import Prompt
from spanwise.planning.whole_prompts import WholePrompts
from spanwise.runtime.generation_config import BEAM_SEARCH, has_beams, in_force, plain_decoding
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import forcing, language_model_of
from spanwise.utils.nested import map_leaves
from spanwise.utils.resumable import Resumable
from spanwise.verify import is_fatal
from spanwise.worker.long_context import length_limit, prompt_logits, restoring_rope
from spanwise.worker.request_state import RequestState
from spanwise.worker.sampler import SamplingState, penalize_repeats, sample, score, shift_and_mask

Pause = Callable[[], None]


class GenerateBackend:
    """`generate()` is paused after each token, so that to the engine it takes steps like any other backend."""

    def __init__(self, model: Any, debug: bool, whole_prompts: WholePrompts | None = None) -> None:
        """With `whole_prompts`, the plan has no room for this, so each prompt is measured before it is read."""
        self._model, self._debug, self._whole_prompts = model, debug, whole_prompts
        self._runs: dict[RequestState, Resumable] = {}
        weakref.finalize(self, _end_all, self._runs)

    def step(self, state: RequestState) -> list[Output]:
        try:
            if state not in self._runs:
                self._require_room(state.prompt)
                self._runs[state] = Resumable(partial(_generate, self._model, state))
            self._runs[state].resume()
        except Exception as error:
            if is_fatal(error):
                raise
            state.end(failure_of(error, self._debug))
        if state.is_done:
            self.forget(state)
        return [state.take_output()]

    def forget(self, state: RequestState) -> None:
        """End its `generate()`, which frees the cache that that has made."""
        state.is_done = True
        if state in self._runs:
            self._runs[state].close()
            del self._runs[state]

    def _require_room(self, prompt: Prompt) -> None:
        whole, has_pictures = self._whole_prompts, bool(prompt.image_digest)
        if not whole or (prompt.length <= (whole.plan.prefill_chunk or 0) and not has_pictures):
            return
        if shortage := whole.shortage(model_inputs(self._model, prompt)):
            why = "its pictures can't be read in the engine's steps" if has_pictures else "it can't run in a batch"
            message = (
                f"this request needs the model's own generate(), because {why}. That reads its "
                f"{prompt.length:,} tokens in one piece, and would take {shortage}."
            )
            fix = "send a shorter prompt" + " or smaller pictures, or start it with --max-pixels" * has_pictures
            raise refusal("context-overflow", message, fix)


def _end_all(runs: dict[RequestState, Resumable]) -> None:
    for run in runs.values():
        run.close()


def model_inputs(model: Any, prompt: Prompt) -> dict[str, Any]:
    return in_model_dtype(model, prompt.with_pictures())


def in_model_dtype(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(inputs, lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor)


@torch.inference_mode()
def _generate(model: Any, state: RequestState, pause: Pause) -> None:
    """It pauses only while the answer isn't done."""
    config, most, inner = state.config, state.generation.max_new_tokens, language_model_of(model)
    # In these cases a prompt that is read token by token gets other logits.
    if state.next_to_score and (length_limit(inner.config) or getattr(config, "guidance_scale", None)):
        with restoring_rope(model):
            _score_prompt(model, state, pause)
    if not most and not state.next_to_score:
        state.end("length")
    best_beam = None
    if has_beams(config) and most and not state.is_done:
        with restoring_rope(model):
            best_beam = search_beams(model, state, model_inputs(model, state.prompt) | _stopping(state, pause))
    if state.is_done:
        return
    if best_beam is None or state.sampling.params.logprobs is not None:
        with restoring_rope(model):
            _decode(model, state, best_beam, pause)
    else:
        for token in best_beam:
            state.append(Sample(token))
            if state.is_done:
                return
            pause()
    if not state.is_done:
        assert best_beam is not None, "generate() stopped before the answer had ended"
        state.end("stop")


def _score_prompt(model: Any, state: RequestState, pause: Pause) -> None:
    report, start = NanReport(), 1
    with report.in_place_of_errors():
        for logits in prompt_logits(model, state.tokens):
            first, stop = state.next_to_score, start + len(logits)
            if first is None or state.is_done:
                return
            if tokens := state.tokens[first:stop]:
                for scored in score(logits[first - start :][: len(tokens)], tokens, state.sampling):
                    state.add_score(_finite(scored, report))
            pause()
            start = stop


def _decode(model: Any, state: RequestState, given: list[int] | None, pause: Pause) -> None:
    """Sample the answer, or get the log probabilities of its `given` tokens.

    A sequence that began in a batch first goes through the tokens that it has. So does a prompt that is to be scored.
    """
    inputs, start = model_inputs(model, state.prompt), state.next_to_score or state.prompt.length
    if state.next_to_score:
        inputs = {name: value[:, :start] for name, value in inputs.items()}
    if state.next_to_score or state.sampling.params.ignore_eos:  # an end token in the prompt must not end it
        inputs = inputs | {"eos_token_id": None}
    report, positions = NanReport(), itertools.count(start)

    def choose(input_ids: Tensor, scores: Tensor) -> Tensor:
        position = next(positions)
        if state.is_done:
            return scores
        if position == start and language_model_of(model).config.is_encoder_decoder:
            state.sampling.start_decoder(input_ids[0].tolist())
        if position == state.next_to_score:
            state.add_score(_finite(score(scores, [state.tokens[position]], state.sampling)[0], report))
        if position == len(state.tokens):
            [chosen] = (
                score(scores, [given[state.num_generated]], state.sampling)
                if given
                else sample(scores, [state.sampling])
            )
            state.append(_finite(chosen, report))
        return scores if state.is_done else forcing(state.tokens[position], scores)

    hooks = {"logits_processor": LogitsProcessorList([choose]), **_stopping(state, pause)}
    with report.in_place_of_errors():
        steps = state.prompt.length - start + max(len(given) if given else state.generation.max_new_tokens, 1)
        model.generate(**inputs, **plain_decoding(model), **hooks, max_new_tokens=steps)


def _stopping(state: RequestState, pause: Pause) -> dict[str, Any]:
    """The argument with which `generate()` pauses after each token, and stops when the answer is done."""

    def is_done(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if not state.is_done:
            pause()
        return input_ids.new_full((len(input_ids),), state.is_done, dtype=torch.bool)

    return {"stopping_criteria": StoppingCriteriaList([is_done])}


def _finite(chosen: Sample | None, report: NanReport) -> Sample:
    if chosen is None:
        raise report.explain()
    return chosen


class _Beams:
    """A logits processor that applies a request's bias, penalties and grammar to each beam."""

    def __init__(self, request: RequestState) -> None:
        self._request = request
        self.start: list[int] = []  # the tokens that `generate()` began with
        self._states: dict[tuple[int, ...], SamplingState] = {}  # by a beam's tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._states:
            self.start = input_ids[0].tolist()
        beams = [tuple(row) for row in input_ids[:, len(self.start) :].tolist()]
        self._states = {
            beam: self._states[beam[:-1]].after(beam[-1]) if beam else self._request.sampling for beam in beams
        }
        states = [self._states[beam] for beam in beams]
        if self._request.sampling.window is not None:  # otherwise `generate()` has applied it
            penalize_repeats(scores, states)
        shift_and_mask(scores, states)
        return scores


def search_beams(model: Any, request: RequestState, inputs: dict[str, Any]) -> list[int]:
    """The best beam's tokens. `inputs` are the prompt's, with any further arguments of `generate()`."""
    config, sampling, beams = request.config, request.sampling, _Beams(request)
    arguments = plain_decoding(model) | request.generate_arguments() | in_force(config, BEAM_SEARCH)
    arguments |= in_force(config, {"max_time": None})
    params = sampling.params
    if params.ignore_eos or params.stop_token_ids:
        arguments["eos_token_id"] = sorted(request.generation.end_tokens) or None
    if sampling.grammar:
        arguments["forced_eos_token_id"] = None
    elif config.stop_strings and not (params.ignore_eos or params.min_tokens):
        arguments |= {"stop_strings": config.stop_strings, "tokenizer": request.generation.tokenizer}
    device, seed = language_model_of(model).device, params.seed
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        tokens = model.generate(**inputs, **arguments, logits_processor=LogitsProcessorList([beams]))[0].tolist()
    start = len(beams.start)
    return tokens[start:] if tokens[:start] == beams.start else tokens

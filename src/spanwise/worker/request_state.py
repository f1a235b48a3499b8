"""The worker's record of one request: its inputs, its sampling, and when its tokens end it."""

import time
from typing import Any

from spanwise.engine.batch import Output, Row, Sample
from spanwise.engine.events import Failed, FinishReason
from spanwise.findings import refusal
from spanwise.frontend.generation import Generation
from spanwise.runtime.generation_config import LATE_PROCESSED, PROCESSED, has_beams, in_force
from spanwise.worker.positions import Positions
from spanwise.worker.processors import Processors
from spanwise.worker.sampler import SamplingState


class RequestState:
    def __init__(self, id: int, generation: Generation, model: Any, config: Any) -> None:
        """`config` is the model's generation config."""
        self.generation, self.prompt, self.tokens = generation, generation.prompt, generation.prompt.tokens
        self.config = config
        self.next_to_score = 1 if generation.scores_prompt else None
        self.is_done = False
        self.graph_gave_nan = False
        self.has_pictures_apart = False  # each is prefilled in a step of its own
        self.positions: Positions | None = None  # of such a prompt, from its first step on
        self.output = Output(id)  # since the last that was taken
        self._void_attempt: int | None = None
        self._deadline: float | None = None  # from the generation config's `max_time`
        self.sampling = SamplingState(generation.params, config, self.tokens, generation.end_tokens)
        self.sampling.budget, self.sampling.grammar = generation.thinking_budget, generation.grammar
        if has_beams(config):  # beam search makes its own processors
            if self.sampling.noise_power != 1:
                raise refusal("usage", "temperature_last can't be applied to this model's beam search.")
        elif in_force(config, PROCESSED):
            filters, arguments = bool(in_force(config, LATE_PROCESSED)), self.generate_arguments()
            arguments["do_sample"] &= filters
            self.sampling.hand_over(Processors(model, config, arguments, self.tokens), filters)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt.length

    def generate_arguments(self) -> dict[str, Any]:
        """The request's sampling settings, and the model's that need a logits processor, for `generate()`."""
        arguments, generation = in_force(self.config, PROCESSED), self.generation
        if generation.end_tokens and arguments.keys() & {"min_length", "min_new_tokens"}:
            arguments["eos_token_id"] = sorted(generation.end_tokens)
        return arguments | self.sampling.generate_arguments() | {"max_new_tokens": generation.max_new_tokens}

    def needs(self, row: Row) -> bool:
        """False for a row that was scheduled behind one that has ended the answer, or has to be repeated."""
        return not self.is_done and row.attempt != self._void_attempt

    def add_score(self, sample: Sample) -> None:
        assert self.next_to_score
        self.output.scores.append(sample)
        self.next_to_score = self.next_to_score + 1 if self.next_to_score + 1 < self.prompt.length else None

    def append(self, sample: Sample) -> None:
        """Take the next token, and end the answer if that does."""
        generation, token, grammar = self.generation, sample.token, self.sampling.grammar
        if not generation.max_new_tokens:
            self.end("length")
            return
        self.tokens.append(token)
        self.sampling.add(token)
        is_complete = grammar is not None and grammar.advance(token)
        self.output.samples.append(sample)
        is_last = self.num_generated == generation.max_new_tokens
        is_forced = is_last and getattr(self.config, "forced_eos_token_id", None) is not None
        if is_complete or (token in generation.end_tokens and not is_forced):
            self.end("stop")
        elif is_last:
            self.end("length" if generation.max_new_tokens == generation.params.max_new_tokens else "context")
        elif self._is_out_of_time():
            self.end("length")

    def end(self, ending: FinishReason | Failed) -> None:
        self.output.ending, self.is_done = ending, True

    def retry(self, row: Row, with_generate: bool = False) -> None:
        self.output.retry, self._void_attempt = "generate" if with_generate else "isolated", row.attempt

    def take_output(self) -> Output:
        output, self.output = self.output, Output(self.output.id)
        return output

    def _is_out_of_time(self) -> bool:
        """The time counts from the first token, so that waiting for other requests doesn't."""
        if (seconds := getattr(self.config, "max_time", None)) is None:
            return False
        self._deadline = self._deadline or time.perf_counter() + seconds
        return time.perf_counter() >= self._deadline

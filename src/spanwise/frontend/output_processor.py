"""The state of one answer while it is generated."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from spanwise.config import SamplingParams
from spanwise.frontend.detokenizer import Detokenizer
from spanwise.frontend.echo import Echo, logprob_of
from spanwise.engine.events import Event, Failed, Finished, Logprob, Started, TokenDelta
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output.parser import OutputParser
from spanwise.worker.processors import Processors
from spanwise.frontend.prompt import Prompt
from spanwise.engine.request import Request
from spanwise.worker.sampler import Sample, SamplingState
from spanwise.engine.batch import PAGE_SIZE
from spanwise.frontend.stopping import Stops
from spanwise.frontend.thinking_budget import ThinkingBudget
from spanwise.findings import refusal
from spanwise.runtime.generation_config import LATE_PROCESSED, PROCESSED, has_beams, in_force


class Sequence:
    """A prompt's tokens and those generated so far. It emits the request's events."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        input_processor: InputProcessor,
        generation_config: Any,
        served_context: int,
        emit: Callable[[Event], None],
    ) -> None:
        """`emit` sends an event to the client."""
        self.prompt, self.emit, self.generation_config = prompt, emit, generation_config
        self.tokens: list[int] = prompt.inputs["input_ids"][0].tolist()
        self.max_new_tokens = min(request.sampling.max_new_tokens or served_context, served_context - prompt.length)
        if request.reads_only:
            self.max_new_tokens = 0
        self.cached_tokens = 0
        self.head = 0  # how many of the first tokens must be read in one step, as those up to a picture's end must
        self.position_shift: tuple[int, ...] = ()  # of later tokens, if a picture has fewer positions than tokens
        self.runs_alone = False
        self.failed = False
        self.done = False
        self._reasoning_tokens = 0
        self._deadline: float | None = None  # from the generation config's `max_time`
        self._started_at = self._first_token_at = 0.0
        self._reports_progress = request.reports_progress
        self.tokenizer = tokenizer = input_processor.tokenizer
        _check_token_ids(params := request.sampling, len(tokenizer))
        if params.allowed_token_ids and request.output.is_constrained:
            raise refusal("usage", "allowed_token_ids can't be combined with a schema, a grammar or an enforced call.")
        self.stops = Stops(request, input_processor, generation_config)
        self.sampling = SamplingState(params, generation_config, self.tokens, self.stops.tokens)
        if self.sampling.noise_power != 1 and has_beams(generation_config):
            raise refusal("usage", "temperature_last can't be applied to this model's beam search.")
        self.sampling.budget = _thinking_budget(request, prompt, input_processor)

        self._parser = OutputParser(request, prompt, input_processor.output_format, input_processor.special_tokens)
        preceding = self.tokens if request.ending == "continue" or not request.is_chat else ()
        text = request.prompt if isinstance(request.prompt, str) else None
        echoes_ids = request.echo and text is None
        self._new_detokenizer = partial(
            Detokenizer,
            tokenizer,
            self.stops.strings,
            markers=self._parser.markers,
            skip_special_tokens=params.skip_special_tokens,
            kept_stop=self.stops.kept_strings,
        )
        self._detokenizer = self._new_detokenizer(preceding, shows_broken_end=echoes_ids)
        self._echoes, self._echo = request.echo, None
        if request.echo:
            is_scored = request.sampling.logprobs is not None
            self._echo = Echo(self.tokens, text, tokenizer, input_processor.special_tokens, is_scored)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt.length

    @property
    def next_to_score(self) -> int | None:
        """The position of the first token of the prompt whose log probability is wanted, and not yet known."""
        return self._echo.next_to_score if self._echo else None

    def generate_arguments(self) -> dict[str, Any]:
        """The request's sampling settings, and the model's that need a logits processor, for `generate()`."""
        arguments = in_force(self.generation_config, PROCESSED)
        if self.stops.tokens and arguments.keys() & {"min_length", "min_new_tokens"}:
            arguments["eos_token_id"] = sorted(self.stops.tokens)
        return arguments | self.sampling.generate_arguments() | {"max_new_tokens": self.max_new_tokens}

    def add_processors(self, model: Any) -> None:
        """Only if the generation config needs any. Beam search makes its own."""
        config = self.generation_config
        if in_force(config, PROCESSED) and not has_beams(config):
            filters, arguments = bool(in_force(config, LATE_PROCESSED)), self.generate_arguments()
            arguments["do_sample"] &= filters
            self.sampling.hand_over(Processors(model, config, arguments, self.tokens), filters)

    def start(self) -> None:
        """Its first step is about to run. Its times count from here, so they leave out the wait in the queue."""
        self._started_at = self._started_at or time.perf_counter()
        self.emit(Started())

    def start_new_text(self) -> None:
        """An encoder reads the prompt, so the answer doesn't continue its text."""
        self._detokenizer = self._new_detokenizer()

    def add_score(self, sample: Sample) -> None:
        logprob = self._logprob_of(sample)
        assert self._echo and logprob
        self._echo.logprobs.append(logprob)

    def append(self, sample: Sample) -> None:
        """Take the next token, emit its text, and finish if the answer has ended."""
        self._first_token_at = self._first_token_at or time.perf_counter()
        if echo := self._echo:
            self._echo = None
            self._emit(echo.deltas())
        if not self.max_new_tokens:
            self.finish("length")
            return
        token, grammar = sample.token, self.sampling.grammar
        self.tokens.append(token)
        self.sampling.add(token)
        is_complete = grammar is not None and grammar.advance(token)
        self._detokenizer.may_stop = self.num_generated > self.sampling.params.min_tokens
        if token not in self.stops.tokens or token in self.stops.kept_tokens:
            self._emit(self._parser.feed(self._detokenizer.add(token)), self._logprob_of(sample))
        elif self._echoes:  # whoever scores a prompt cuts the last entry off as the answer's
            self._emit([], self._logprob_of(sample))
        is_last = self.num_generated == self.max_new_tokens
        is_forced = is_last and getattr(self.generation_config, "forced_eos_token_id", None) is not None
        has_ended = token in self.stops.tokens and not is_forced
        if has_ended or self._detokenizer.stopped or is_complete or self._parser.is_complete:
            self.finish("stop")
        elif is_last:
            self.finish("length" if self.max_new_tokens == self.sampling.params.max_new_tokens else "context")
        elif self._is_out_of_time():
            self.finish("length")

    def cancel(self) -> None:
        """Any thread may call this."""
        self.done = True

    def fail(self, failure: Failed) -> None:
        if not self.done:
            self.emit(failure)
        self.done = self.failed = True

    def _emit(self, deltas: list[TokenDelta], logprob: Logprob | None = None) -> None:
        if logprob:
            deltas[:1] = [replace(deltas[0] if deltas else TokenDelta(), logprob=logprob)]
        for delta in deltas:
            self.emit(replace(delta, progress=self._summary("length")) if self._reports_progress else delta)
            if delta.reasoning:
                self._reasoning_tokens = self.num_generated

    def finish(self, reason: Literal["stop", "length", "context"]) -> None:
        self._emit(self._parser.feed(self._detokenizer.finish(), is_last=True))
        self.done = True
        self.emit(self._summary(reason))

    def _summary(self, reason: Literal["stop", "length", "context"]) -> Finished:
        stop = self._detokenizer.stopped if self._detokenizer.stopped in self.sampling.params.stop else None
        cached = self.cached_tokens // PAGE_SIZE * PAGE_SIZE  # an exact count would let a client guess another's prompt
        now = time.perf_counter()
        first_token = self._first_token_at or now
        seconds = first_token - (self._started_at or first_token), now - first_token
        return Finished(reason, self.prompt.length, self.num_generated, cached, stop, self._reasoning_tokens, *seconds)

    def _is_out_of_time(self) -> bool:
        """The time counts from the first token, so that waiting for other requests doesn't."""
        if (seconds := getattr(self.generation_config, "max_time", None)) is None:
            return False
        self._deadline = self._deadline or time.perf_counter() + seconds
        return time.perf_counter() >= self._deadline

    def _logprob_of(self, sample: Sample) -> Logprob | None:
        if sample.logprob is None:
            return None
        others = tuple(logprob_of(self.tokenizer, token, value) for token, value in sample.alternatives)
        return logprob_of(self.tokenizer, sample.token, sample.logprob, others)


def _check_token_ids(params: SamplingParams, vocabulary: int) -> None:
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        tokens = getattr(params, name)
        if tokens and (unknown := [token for token in (min(tokens), max(tokens)) if not 0 <= token < vocabulary]):
            raise refusal("usage", f"{name} has the token {unknown[0]}, which the tokenizer doesn't.")


def _thinking_budget(request: Request, prompt: Prompt, input_processor: InputProcessor) -> ThinkingBudget | None:
    if (tokens := request.sampling.thinking_token_budget) is None:
        return None
    tokenizer, markers = input_processor.tokenizer, input_processor.output_format.reasoning
    is_open = prompt.reasoning == "open"
    if not request.is_chat:
        text = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(request.prompt)
        is_open = text.rfind(markers.opening) > text.rfind(markers.closing)
    return ThinkingBudget.of(tokens, tokenizer, markers, is_open)

"""The state of one answer while it is generated."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.echo import Echo, logprob_of
from spanwise.engine.events import Event, Failed, Finished, Logprob, TokenDelta
from spanwise.engine.input_processor import InputProcessor
from spanwise.engine.output.parser import OutputParser
from spanwise.engine.processors import Processors
from spanwise.engine.prompt import Prompt
from spanwise.engine.request import Request
from spanwise.engine.sampler import Sample, SamplingState
from spanwise.engine.scheduling.metadata import PAGE_SIZE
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
        self.tokenizer = tokenizer = input_processor.tokenizer
        bias = request.sampling.logit_bias
        if bias and (unknown := [token for token in (min(bias), max(bias)) if not 0 <= token < len(tokenizer)]):
            raise refusal("usage", f"logit_bias has the token {unknown[0]}, which the tokenizer doesn't.")
        self.sampling = SamplingState(request.sampling, generation_config, self.tokens)

        self._parser = OutputParser(request, prompt, input_processor.output_format, input_processor.special_tokens)
        self._stop = (*request.sampling.stop, *_own_stop_strings(request, input_processor, generation_config))
        preceding = self.tokens if request.ending == "continue" or not request.is_chat else ()
        text = request.prompt if isinstance(request.prompt, str) else None
        echoes_ids = request.echo and text is None
        self._detokenizer = Detokenizer(tokenizer, self._stop, preceding, self._parser.markers, echoes_ids)
        self._end_tokens = end_tokens(tokenizer, generation_config, self._stop)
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
        if self._end_tokens and arguments.keys() & {"min_length", "min_new_tokens"}:
            arguments["eos_token_id"] = sorted(self._end_tokens)
        return arguments | self.sampling.generate_arguments() | {"max_new_tokens": self.max_new_tokens}

    def add_processors(self, model: Any) -> None:
        """Only if the generation config needs any. Beam search makes its own."""
        config = self.generation_config
        if in_force(config, PROCESSED) and not has_beams(config):
            filters, arguments = bool(in_force(config, LATE_PROCESSED)), self.generate_arguments()
            arguments["do_sample"] &= filters
            self.sampling.hand_over(Processors(model, config, arguments, self.tokens), filters)

    def start_new_text(self) -> None:
        """An encoder reads the prompt, so the answer doesn't continue its text."""
        self._detokenizer = Detokenizer(self.tokenizer, self._stop, (), self._parser.markers)

    def add_score(self, sample: Sample) -> None:
        logprob = self._logprob_of(sample)
        assert self._echo and logprob
        self._echo.logprobs.append(logprob)

    def append(self, sample: Sample) -> None:
        """Take the next token, emit its text, and finish if the answer has ended."""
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
        if token not in self._end_tokens:
            self._emit(self._parser.feed(self._detokenizer.add(token)), self._logprob_of(sample))
        elif self._echoes:  # whoever scores a prompt cuts the last entry off as the answer's
            self._emit([], self._logprob_of(sample))
        is_last = self.num_generated == self.max_new_tokens
        is_forced = is_last and getattr(self.generation_config, "forced_eos_token_id", None) is not None
        has_ended = token in self._end_tokens and not is_forced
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
            self.emit(delta)
            if delta.reasoning:
                self._reasoning_tokens = self.num_generated

    def finish(self, reason: Literal["stop", "length", "context"]) -> None:
        self._emit(self._parser.feed(self._detokenizer.finish(), is_last=True))
        self.done = True
        stop = self._detokenizer.stopped if self._detokenizer.stopped in self.sampling.params.stop else None
        cached = self.cached_tokens // PAGE_SIZE * PAGE_SIZE  # an exact count would let a client guess another's prompt
        self.emit(Finished(reason, self.prompt.length, self.num_generated, cached, stop, self._reasoning_tokens))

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


def end_tokens(tokenizer: Any, generation_config: Any, stop: Iterable[str]) -> set[int]:
    """A stop string that is a special token is never decoded, so it has to be caught as a token."""
    added, model_eos = tokenizer.added_tokens_encoder if stop else {}, getattr(generation_config, "eos_token_id", None)
    tokens = {
        *(model_eos if isinstance(model_eos, list) else [model_eos]),
        tokenizer.eos_token_id,
        *map(added.get, stop),
    }
    return {token for token in tokens if token is not None}


def _own_stop_strings(request: Request, input_processor: InputProcessor, generation_config: Any) -> tuple[str, ...]:
    """The model's and the template's. A constrained answer may have them in a string, so only their tokens end it."""
    stated = getattr(generation_config, "stop_strings", None) or ()
    stop = (stated,) if isinstance(stated, str) else tuple(stated)
    if request.is_chat:
        stop += (*input_processor.stop, *(input_processor.output_format.calls.stop if request.output.tools else ()))
    if request.output.is_constrained:
        stop = tuple(text for text in stop if text in input_processor.special_tokens.values())
    return stop

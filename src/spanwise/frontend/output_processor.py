"""Turns one answer's tokens into its events: text, reasoning, tool calls and log probabilities."""

import time
from collections.abc import Callable
from dataclasses import replace

from spanwise.engine.batch import PAGE_SIZE, Output, Sample
from spanwise.engine.events import Acceptance, Event, Failed, Finished, FinishReason, Logprob, Started, TokenDelta
from spanwise.engine.request import Request
from spanwise.frontend.detokenizer import Detokenizer, Echo, logprob_of
from spanwise.frontend.generation import Stops
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output.parser import OutputParser
from spanwise.frontend.prompt import Prompt


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        inputs: InputProcessor,
        stops: Stops,
        emit: Callable[[Event], None],
        has_encoder: bool = False,
    ) -> None:
        """`emit` sends an event to the client. If an encoder reads the prompt, the answer doesn't continue its text."""
        self._request, self._stops, self._emit, self._tokenizer = request, stops, emit, inputs.tokenizer
        self._prompt_tokens, self._cached_tokens, self._new_tokens, self._reasoning_tokens = prompt.length, 0, 0, 0
        self._started_at = self._first_token_at = 0.0
        self._acceptance = Acceptance()
        self.is_done = False
        self._parser = OutputParser(request, prompt, inputs.output_format, inputs.special_tokens)
        text = request.prompt if isinstance(request.prompt, str) else None
        continues = (request.ending == "continue" or not request.is_chat) and not has_encoder
        self._detokenizer = Detokenizer(
            inputs.tokenizer,
            stops.strings,
            prompt.tokens if continues else (),
            markers=self._parser.markers,
            shows_broken_end=request.echo and text is None and not has_encoder,
            skip_special_tokens=request.sampling.skip_special_tokens,
            kept_stop=stops.kept_strings,
        )
        self._echo = None
        if request.echo:
            is_scored = request.sampling.logprobs is not None
            self._echo = Echo(prompt.tokens, text, inputs.tokenizer, inputs.special_tokens, is_scored)

    def start(self, cached_tokens: int) -> None:
        """Its first step is about to run. Its times count from here, so they leave out the wait in the queue."""
        self._cached_tokens = cached_tokens // PAGE_SIZE * PAGE_SIZE  # an exact count would give another's prompt away
        self._started_at = time.perf_counter()
        self._emit(Started())

    def take(self, output: Output) -> None:
        """Afterwards `is_done` says whether the answer has ended, as it may for a reason that only its text shows."""
        if self._echo:
            self._echo.logprobs += filter(None, map(self._logprob_of, output.scores))
        if output.samples or isinstance(output.ending, str):
            self._begin_answer()
        if output.drafted:
            self._acceptance = self._acceptance.plus(output.drafted, output.accepted)
        for sample in output.samples:
            if not self.is_done:
                self._add(sample)
        if isinstance(output.ending, Failed):
            self.fail(output.ending)
        elif output.ending and not self.is_done:
            self._finish(output.ending)

    def fail(self, failure: Failed) -> None:
        if not self.is_done:
            self._emit(failure)
        self.is_done = True

    def _begin_answer(self) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()
        if echo := self._echo:
            self._echo = None
            self._send(echo.deltas())

    def _add(self, sample: Sample) -> None:
        self._new_tokens += 1
        self._detokenizer.may_stop = self._new_tokens > self._request.sampling.min_tokens
        if sample.token not in self._stops.tokens or sample.token in self._stops.kept_tokens:
            self._send(self._parser.feed(self._detokenizer.add(sample.token)), self._logprob_of(sample))
        elif self._request.echo:  # whoever scores a prompt cuts the last entry off as the answer's
            self._send([], self._logprob_of(sample))
        if self._detokenizer.stopped or self._parser.is_complete:
            self._finish("stop")

    def _finish(self, reason: FinishReason) -> None:
        self._send(self._parser.feed(self._detokenizer.finish(), is_last=True))
        self.is_done = True
        self._emit(self._summary(reason))

    def _send(self, deltas: list[TokenDelta], logprob: Logprob | None = None) -> None:
        if logprob:
            deltas[:1] = [replace(deltas[0] if deltas else TokenDelta(), logprob=logprob)]
        for delta in deltas:
            self._emit(replace(delta, progress=self._summary("length")) if self._request.reports_progress else delta)
            if delta.reasoning:
                self._reasoning_tokens = self._new_tokens

    def _summary(self, reason: FinishReason) -> Finished:
        stop = self._detokenizer.stopped if self._detokenizer.stopped in self._request.sampling.stop else None
        now = time.perf_counter()
        first_token = self._first_token_at or now
        seconds = first_token - (self._started_at or first_token), now - first_token
        counts = self._prompt_tokens, self._new_tokens, self._cached_tokens
        return Finished(reason, *counts, stop, self._reasoning_tokens, *seconds, self._acceptance)

    def _logprob_of(self, sample: Sample) -> Logprob | None:
        if sample.logprob is None:
            return None
        others = tuple(logprob_of(self._tokenizer, token, value) for token, value in sample.alternatives)
        return logprob_of(self._tokenizer, sample.token, sample.logprob, others)

"""The engine's two ends: it turns requests into sequences, and their outputs into events."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

from spanwise.config import SamplingParams
from spanwise.engine.batch import Output
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Event, Failed, Tokenized
from spanwise.engine.request import AnyRequest, PoolingRequest, Request, TokenizerRequest
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.frontend.failures import failure_of
from spanwise.frontend.generation import Generation, Stops, end_tokens
from spanwise.frontend.grammar.compiler import GrammarCompiler, Matcher, unhonoured
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output.formats import OutputFormat
from spanwise.frontend.output_processor import OutputProcessor
from spanwise.frontend.prompt import Prompt
from spanwise.utils.units import MiB, counted

WAITING_PIXELS = 512 * MiB  # the pictures of further waiting requests are processed again when their turn comes


class Generator(Protocol):
    """What the front end needs of the worker."""

    served_context: int
    generation_config: Any
    has_encoder: bool

    def add(self, generation: Generation) -> Sequence: ...


@dataclass(eq=False)
class _OpenRequest:
    output: OutputProcessor
    sequence: Sequence | None = None  # once its grammar has been compiled


class Frontend:
    def __init__(
        self,
        input_processor: InputProcessor,
        worker: Generator,
        queue: Callable[[Sequence], None],
        config: EngineConfig,
    ) -> None:
        """`queue` hands a sequence to the scheduler."""
        self._input_processor, self._worker, self._queue, self._debug = input_processor, worker, queue, config.debug
        self._answers: dict[int, _OpenRequest] = {}  # by the id of their sequence
        stop = (*input_processor.stop, *input_processor.output_format.calls.stop)
        tokenizer = input_processor.tokenizer
        self._grammars = GrammarCompiler(tokenizer, end_tokens(tokenizer, worker.generation_config, stop))
        self._is_serving = config.is_serving
        self._for_large = cache(input_processor.for_another_thread)
        self._with_pixels: weakref.WeakSet[Prompt] = weakref.WeakSet()
        self._counting_pixels = threading.Lock()
        self._last_inputs: dict[bool, tuple[Request, Prompt | Failed]] = {}  # by whether the request is large

    def use_idle_time(self) -> None:
        """Do now what would pause all answers at the first large request, or the first constrained one."""
        if self._is_serving:
            self._for_large()
            self._grammars.prepare()

    def add(self, request: AnyRequest, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Tokenize a request and queue it, or emit why not. Returns the function that cancels it.

        While one thread runs steps, a second may add large requests, and a third the others.
        """
        try:
            if isinstance(request, PoolingRequest):
                raise refusal("usage", "this model only writes text.")
            if isinstance(request, TokenizerRequest):
                emit(self._tokenized(request.prompt))
            elif isinstance(prompt := self._prompt_of(request), Failed):
                emit(prompt)
            else:
                return partial(self._end, self._add(request, prompt, emit))
        except Exception as error:
            emit(failure_of(error, self._debug))
        return lambda: None

    def take(self, output: Output) -> None:
        if answer := self._answers.get(output.id):
            try:
                answer.output.take(output)
            except Exception as error:
                answer.output.fail(failure_of(error, self._debug))
            if answer.output.is_done:
                self._end(answer)

    def _add(self, request: Request, prompt: Prompt, emit: Callable[[Event], None]) -> _OpenRequest:
        inputs, worker, context = self._input_processor, self._worker, self._context_of(request)
        stops = Stops(request, inputs, worker.generation_config)
        generation = Generation.of(request, prompt, inputs, stops.tokens, context)
        if generation.scores_prompt and worker.has_encoder:
            raise refusal("usage", "this model's encoder reads the prompt, so that has no log probabilities to echo.")
        answer = _OpenRequest(OutputProcessor(request, prompt, inputs, stops, emit, worker.has_encoder))

        def submit(compiled: Future[Matcher] | None = None) -> None:
            try:
                answer.sequence = sequence = worker.add(replace(generation, grammar=_grammar_of(compiled)))
            except Exception as error:
                answer.output.fail(failure_of(error, self._debug))
                return
            emit(Accepted(prompt.length))
            for note in (*request.notes, *_notes_on(prompt, context)):
                emit(note)
            self._answers[sequence.id], sequence.on_start = answer, answer.output.start
            if answer.output.is_done:  # it was cancelled meanwhile
                self._end(answer)
            self._queue(sequence)

        if request.output.is_constrained:
            spelling = inputs.output_format if request.is_chat else OutputFormat()
            self._grammars.submit(request.output, spelling, prompt.reasoning).add_done_callback(submit)
        else:
            submit()
        return answer

    def _end(self, answer: _OpenRequest) -> None:
        """Any thread may call this."""
        answer.output.is_done = True
        if answer.sequence:
            answer.sequence.stop()
            self._answers.pop(answer.sequence.id, None)

    def _tokenized(self, request: Request) -> Tokenized:
        served_context = self._context_of(request) if request.drops_old_turns else None
        inputs = self._processor_for(request)
        tokens = inputs.process(request, served_context).tokens
        decode = partial(inputs.tokenizer.decode, clean_up_tokenization_spaces=False)
        return Tokenized(tokens, decode(tokens) if isinstance(request.prompt, list) else "")

    def forget_last_prompt(self) -> None:
        self._last_inputs.clear()

    def _context_of(self, request: Request) -> int:
        return min(self._worker.served_context, request.context or self._worker.served_context)

    def _processor_for(self, request: Request) -> InputProcessor:
        return self._for_large() if self._is_serving and request.is_large else self._input_processor

    def _prompt_of(self, request: Request) -> Prompt | Failed:
        """The choices of one request come in a row, and share their prompt: its pictures can take hundreds of MiB."""
        key = replace(request, sampling=SamplingParams(request.sampling.max_new_tokens))
        last = self._last_inputs.get(request.is_large)
        if last and last[0] == key and last[0].extras_as_written == key.extras_as_written:
            return last[1]
        try:
            prompt: Prompt | Failed = self._processor_for(request).process(request, self._context_of(request))
        except SpanwiseError as error:  # any other may not come again, so it isn't remembered
            prompt = failure_of(error, self._debug)
        if isinstance(prompt, Prompt) and prompt.image_digest:
            with self._counting_pixels:
                self._with_pixels.add(prompt)
                if sum(each.nbytes for each in self._with_pixels) > WAITING_PIXELS:
                    prompt.unload_pictures()
        self._last_inputs[request.is_large] = key, prompt
        return prompt


def _grammar_of(compiled: Future[Matcher] | None) -> Matcher | None:
    if compiled is None:
        return None
    if (error := compiled.exception()) and not isinstance(error, Exception):  # a panic in llguidance
        raise unhonoured(str(error))
    return compiled.result()


def _notes_on(prompt: Prompt, served_context: int) -> list[Finding]:
    notes = []
    if prompt.dropped_turns:
        dropped = counted(prompt.dropped_turns, "turn")
        message = f"the context of {served_context:,} tokens is full, so the model no longer sees the oldest {dropped}."
        notes.append(Finding("context-overflow", message, severity="note"))
    if prompt.dropped_images:
        message = "this model takes one picture at a time, so it sees only the newest."
        notes.append(Finding("image", message, severity="note"))
    return notes

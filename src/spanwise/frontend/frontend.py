"""Turns requests into sequences for the engine's loop, or says why not."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from spanwise.config import SamplingParams
from spanwise.engine.events import Accepted, Event, Failed, Tokenized
from spanwise.engine.failures import failure_of
from spanwise.frontend.grammar.compiler import GrammarCompiler
from spanwise.frontend.grammar.matcher import Matcher, unhonoured
from spanwise.frontend.input_processor import InputProcessor
from spanwise.worker.worker import EngineLoop
from spanwise.frontend.output.detection import OutputFormat
from spanwise.frontend.prompt import Prompt
from spanwise.engine.request import AnyRequest, PoolingRequest, Request, TokenizerRequest
from spanwise.frontend.output_processor import Sequence
from spanwise.frontend.stopping import end_tokens
from spanwise.findings import Finding, refusal
from spanwise.utils.units import MiB, counted

WAITING_PIXELS = 512 * MiB  # the pictures of further waiting requests are processed again when their turn comes


class Intake:
    def __init__(
        self, model: Any, input_processor: InputProcessor, loop: EngineLoop, queued: threading.Event, debug: bool
    ) -> None:
        """`queued` is set whenever the loop gets a sequence."""
        self._input_processor, self._loop, self._queued, self._debug = input_processor, loop, queued, debug
        self._generation_config = getattr(model, "generation_config", None)
        self._has_encoder = model.config.is_encoder_decoder
        stop = (*input_processor.stop, *input_processor.output_format.calls.stop)
        tokenizer = input_processor.tokenizer
        self._grammars = GrammarCompiler(tokenizer, end_tokens(tokenizer, self._generation_config, stop))
        self._for_large = input_processor
        self._with_pixels: weakref.WeakSet[Prompt] = weakref.WeakSet()
        self._counting_pixels = threading.Lock()
        self._last_inputs: dict[bool, tuple[Request, Prompt | Failed]] = {}  # by whether the request is large

    def prepare_to_serve(self) -> None:
        """Do now what would pause all answers at the first large request."""
        self._for_large = self._input_processor.for_another_thread()

    def prepare_grammars(self) -> None:
        """Do now what would pause all answers at the first constrained request."""
        self._grammars.prepare()

    def add(self, request: AnyRequest, emit: Callable[[Event], None]) -> Sequence | None:
        """Tokenize a request and queue it, or emit why not.

        While one thread runs steps, a second may add large requests, and a third the others.
        """
        try:
            if isinstance(request, PoolingRequest):
                raise refusal("usage", "this model only writes text.")
            if isinstance(request, TokenizerRequest):
                emit(self._tokenized(request.prompt))
                return None
            return self._add(request, emit)
        except Exception as error:
            emit(failure_of(error, self._debug))
            return None

    def _add(self, request: Request, emit: Callable[[Event], None]) -> Sequence | None:
        if isinstance(prompt := self._prompt_of(request), Failed):
            emit(prompt)
            return None
        inputs, served_context = self._input_processor, self._loop.served_context
        sequence = Sequence(request, prompt, inputs, self._generation_config, served_context, emit)
        if sequence.next_to_score and self._has_encoder:
            raise refusal("usage", "this model's encoder reads the prompt, so that has no log probabilities to echo.")
        if request.output.is_constrained:
            spelling = inputs.output_format if request.is_chat else OutputFormat()
            compiled = self._grammars.submit(request.output, spelling, prompt.reasoning)
            compiled.add_done_callback(partial(self._queue_with_grammar, sequence, request))
        else:
            self._queue(sequence, request)
        return sequence

    def _queue_with_grammar(self, sequence: Sequence, request: Request, compiled: Future[Matcher]) -> None:
        if error := compiled.exception():  # a panic in llguidance is no `Exception`
            sequence.fail(failure_of(error if isinstance(error, Exception) else unhonoured(str(error)), self._debug))
        else:
            sequence.sampling.grammar = compiled.result()
            self._queue(sequence, request)

    def _queue(self, sequence: Sequence, request: Request) -> None:
        sequence.emit(Accepted(sequence.prompt.length))
        for note in (*request.notes, *_notes_on(sequence.prompt, self._loop.served_context)):
            sequence.emit(note)
        self._loop.add(sequence)
        self._queued.set()

    def _tokenized(self, request: Request) -> Tokenized:
        served_context = self._loop.served_context if request.drops_old_turns else None
        inputs = self._processor_for(request)
        tokens = inputs.process(request, served_context).inputs["input_ids"][0].tolist()
        decode = partial(inputs.tokenizer.decode, clean_up_tokenization_spaces=False)
        return Tokenized(tokens, decode(tokens) if isinstance(request.prompt, list) else "")

    def forget_last_prompt(self) -> None:
        self._last_inputs.clear()

    def _processor_for(self, request: Request) -> InputProcessor:
        return self._for_large if request.is_large else self._input_processor

    def _prompt_of(self, request: Request) -> Prompt | Failed:
        """The choices of one request come in a row, and share their prompt: its pictures can take hundreds of MiB."""
        key = replace(request, sampling=SamplingParams(request.sampling.max_new_tokens))
        last = self._last_inputs.get(request.is_large)
        if last and last[0] == key and last[0].extras_as_written == key.extras_as_written:
            return last[1]
        try:
            prompt: Prompt | Failed = self._processor_for(request).process(request, self._loop.served_context)
        except Exception as error:
            prompt = failure_of(error, self._debug)
        if isinstance(prompt, Prompt) and prompt.image_digest:
            with self._counting_pixels:
                self._with_pixels.add(prompt)
                if sum(each.nbytes for each in self._with_pixels) > WAITING_PIXELS:
                    prompt.unload_pictures()
        self._last_inputs[request.is_large] = key, prompt
        return prompt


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

"""The worker: the child process that holds the model. One thread tokenizes requests while the other runs steps.

It receives `(request_id, Request)`, or `(request_id, None)` to cancel. It sends lists of `(request_id, event)`. An
event about the engine as a whole has the id None, and `(None, None)` is a heartbeat.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers

from spanwise.checkpoint.fingerprint import digest_of
from spanwise.engine.batching.executor import Executor
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Event, Failed, Fingerprint, Finished, ModelInfo, Progress, TokenDelta
from spanwise.engine.failures import failure_of, is_fatal
from spanwise.engine.input_processor import InputProcessor, Prompt
from spanwise.engine.request import Request
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, refusal
from spanwise.patches import loading_progress, quiet_libraries
from spanwise.runtime.loader import Loader
from spanwise.utils.subprocesses import Channel
from spanwise.utils.units import counted


def main(channel: Channel, config: EngineConfig) -> None:
    with worker_process(channel, config):
        Worker(channel, config).run()


@contextmanager
def worker_process(channel: Channel, config: EngineConfig) -> Iterator[None]:
    """Set a process up for inference, and send its client any exception that ends it."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with nullcontext() if config.debug else quiet_libraries.held(), torch.no_grad():
        try:
            yield
        except Exception as error:
            channel.send([(None, failure_of(error, config.debug, lost=True))])


class Worker:
    """Runs a model in this one process. A pipeline's `Leader` replaces its executor, and how it plans and starts."""

    def __init__(self, channel: Channel, config: EngineConfig) -> None:
        self._channel, self._config = channel, config
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._executor = Executor()
        self._request_arrived = threading.Event()
        self._outbox: list[tuple[int | None, Any]] = []
        self._sending = threading.Lock()

    def run(self) -> None:
        self._load()
        gc.freeze()  # the libraries' million objects would make each full collection a pause between tokens
        threading.Thread(target=self._receive_requests, daemon=True).start()
        while True:
            self._request_arrived.clear()
            if self._scheduler.busy:
                with torch.inference_mode():
                    self._scheduler.step()
            else:
                self._request_arrived.wait(1)
            self._notify(None)

    def _load(self) -> None:
        loader = self._plan()
        loader.check()
        checkpoint, plan = loader.checkpoint, loader.plan
        self._input_processor = inputs = InputProcessor.of(checkpoint, self._config.template)
        if self._config.needs_template:
            inputs.require_template()
        if self._config.needs_images and not inputs.takes_images:
            raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")
        for finding in plan.findings:
            self._notify(finding)
        if self._config.reports_fingerprint:
            self._notify(Fingerprint(digest_of(checkpoint)))

        self._notify(Progress("loading"))
        with loading_progress.applied(lambda loaded: self._notify(Progress("loading", loaded))):
            model = loader.load(self._notify)
        self._notify(Progress("checking", 1))
        if checkpoint.family:
            checkpoint.family.prepare(model)
        self._generation_config = getattr(model, "generation_config", None)
        self._scheduler = self._start_scheduler(loader, model)

        places, rank = ", ".join(map(str, dict.fromkeys(plan.device_map.values()))), self._config.rank
        where = f"in {rank.count} stages" if rank else "on the CPU" if places == "cpu" else f"on GPU {places}"
        info = ModelInfo(
            placement=f"{plan.dtype} {where}",
            served_context=self._scheduler.served_context,
            max_images=plan.images * inputs.takes_images,
            has_template=inputs.has_template,
            takes_tools=inputs.takes_tools,
        )
        self._notify(info)

    def _plan(self) -> Loader:
        self._notify(Progress("planning"))
        return Loader.prepare(self._config.model, self._config.options)

    def _start_scheduler(self, loader: Loader, model: Any) -> Scheduler:
        contexts = self._config.kv_cache_contexts
        notify = self._notify if contexts > 1 else lambda finding: None  # a single chat needs no news of batching
        return Scheduler(model, loader.plan, contexts, notify, self._failure_of, self._executor)

    def _receive_requests(self) -> None:
        while True:
            request_id, request = self._channel.receive()
            if request is not None:
                self._add_request(request_id, request)
            elif sequence := self._sequences.pop(request_id, None):
                sequence.done = True

    def _add_request(self, request_id: int, request: Request) -> None:
        emit, served_context = partial(self._emit, request_id), self._scheduler.served_context
        try:
            prompt = self._input_processor.process(request, served_context)
            sequence = Sequence(request, prompt, self._input_processor, self._generation_config, served_context, emit)
        except Exception as error:
            emit(failure_of(error, self._config.debug))
            return
        self._sequences[request_id] = sequence
        emit(Accepted())
        for note in _notes_on(prompt, served_context):
            emit(note)
        self._scheduler.waiting.append(sequence)
        self._request_arrived.set()

    def _emit(self, request_id: int, event: Event) -> None:
        if isinstance(event, Finished | Failed):
            self._sequences.pop(request_id, None)
        self._send(request_id, event)

    def _notify(self, event: Any) -> None:
        self._send(None, event)

    def _send(self, request_id: int | None, event: Any) -> None:
        """A batch's token deltas wait for the heartbeat that ends their step, so that the client wakes only once."""
        with self._sending:
            self._outbox.append((request_id, event))
            if not (isinstance(event, TokenDelta) and self._scheduler.batches):
                self._channel.send(self._outbox)
                self._outbox = []

    def _failure_of(self, error: Exception) -> Failed:
        if is_fatal(error):
            raise error
        return failure_of(error, self._config.debug)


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

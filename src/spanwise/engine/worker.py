"""The child process that holds the model. One thread turns requests into prompts while the other computes.

It receives `(number, Request)`, or `(number, None)` to cancel. It sends lists of `(number, event)`, with None for the
number of what concerns no one request; an event of None is a sign of life.
"""

import gc
import sys
import threading
from functools import partial
from typing import Any

import torch
import transformers

from spanwise.children import Channel
from spanwise.engine.draft import Draft
from spanwise.engine.failures import failure_of, is_fatal
from spanwise.engine.messages import Accepted, Event, Failed, Finished, Piece, Progress, Ready, Request
from spanwise.engine.pipeline.follower import Follower
from spanwise.engine.pipeline.leader import Leader
from spanwise.engine.pipeline.meeting import Abandoned
from spanwise.engine.pipeline.proof import prove_cache
from spanwise.engine.progress import reporting_progress
from spanwise.engine.prompts import Prompt, Prompter
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.supervisor import Job
from spanwise.findings import Finding, refusal
from spanwise.quiet import quiet_libraries
from spanwise.runtime.loading import Loader
from spanwise.units import counted


def serve(channel: Channel, job: Job) -> None:
    if not sys.stderr.isatty() or (job.rank and job.rank.number):
        transformers.logging.disable_progress_bar()
    with quiet_libraries(not job.debug), torch.no_grad():
        try:
            if job.rank and job.rank.number:
                Follower(job, lambda event: channel.send([(None, event)])).run()
            else:
                Worker(channel, job).run()
        except Exception as error:
            channel.send([(None, failure_of(error, job.debug, lost=not isinstance(error, Abandoned)))])


class Worker:
    def __init__(self, channel: Channel, job: Job) -> None:
        self._channel, self._job = channel, job
        self._drafts: dict[int, Draft] = {}
        self._arrived = threading.Event()
        self._outbox: list[tuple[int | None, Any]] = []
        self._sending = threading.Lock()

        notify = partial(self._send, None)
        leader = Leader(job, notify) if job.rank else None
        notify(Progress("planning"))
        loader = leader.plan() if leader else Loader.prepare(job.model, job.options)
        loader.check()
        checkpoint, plan = loader.checkpoint, loader.plan
        self._prompter = prompter = Prompter.of(checkpoint, job.template)
        if job.needs_template:
            prompter.require_template()
        if job.needs_images and not prompter.takes_images:
            raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")
        for finding in plan.findings:
            notify(finding)
        notify(Progress("loading"))
        with reporting_progress(notify):
            model = loader.load(notify)
        notify(Progress("checking", 1))
        if checkpoint.family:
            checkpoint.family.prepare(model)
        self._settings = getattr(model, "generation_config", None)
        lanes = leader.connect(loader, model) if leader else None
        news = notify if job.contexts > 1 else _ignore
        self._scheduler = Scheduler(model, plan, job.contexts, news, self._failure, lanes)
        if lanes and (prompter.takes_images or not self._scheduler.batches):  # a picture may end the batching
            prove_cache(model, checkpoint.name, self._scheduler.context)
        places = ", ".join(map(str, dict.fromkeys(plan.device_map.values())))
        where = f"in {lanes.depth} stages" if lanes else "on the CPU" if places == "cpu" else f"on GPU {places}"
        images = plan.images * prompter.takes_images
        notify(Ready(f"{plan.dtype} {where}", self._scheduler.context, images, prompter.chats, prompter.takes_tools))

    def run(self) -> None:
        gc.freeze()  # the libraries' million objects would make each full collection a pause between tokens
        threading.Thread(target=self._take_requests, daemon=True).start()
        while True:
            self._arrived.clear()
            if self._scheduler.busy:
                with torch.inference_mode():
                    self._scheduler.step()
            else:
                self._arrived.wait(1)
            self._send(None, None)

    def _take_requests(self) -> None:
        while True:
            number, request = self._channel.receive()
            if request is not None:
                self._accept(number, request)
            elif draft := self._drafts.pop(number, None):
                draft.done = True

    def _accept(self, number: int, request: Request) -> None:
        emit, context = partial(self._emit, number), self._scheduler.context
        try:
            prompt = self._prompter.prompt_for(request, context)
            draft = self._drafts[number] = Draft(request, prompt, self._prompter, self._settings, context, emit)
        except Exception as error:
            emit(failure_of(error, self._job.debug))
            return
        emit(Accepted())
        for note in _notes_on(prompt, context):
            emit(note)
        self._scheduler.waiting.append(draft)
        self._arrived.set()

    def _emit(self, number: int, event: Event) -> None:
        if isinstance(event, Finished | Failed):
            self._drafts.pop(number, None)
        self._send(number, event)

    def _send(self, number: int | None, event: Any) -> None:
        """A batch's pieces go out together at the end of its step, so that the parent wakes once."""
        with self._sending:
            self._outbox.append((number, event))
            if not (isinstance(event, Piece) and self._scheduler.batches):
                self._channel.send(self._outbox)
                self._outbox = []

    def _failure(self, error: Exception) -> Failed:
        if is_fatal(error):
            raise error
        return failure_of(error, self._job.debug)


def _ignore(finding: Finding) -> None:
    """One person in a chat has no use for news about batching."""


def _notes_on(prompt: Prompt, context: int) -> list[Finding]:
    notes = []
    if prompt.dropped_turns:
        dropped = counted(prompt.dropped_turns, "turn")
        message = f"the context of {context:,} tokens is full, so the model no longer sees the oldest {dropped}."
        notes.append(Finding("context-overflow", message, severity="note"))
    if prompt.dropped_images:
        message = "this model takes one picture at a time, so it sees only the newest."
        notes.append(Finding("image", message, severity="note"))
    return notes

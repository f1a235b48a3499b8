"""Decides which sequences run: first come, first served, and as many at once as the model and the KV cache allow."""

from collections import deque
from collections.abc import Callable
from typing import Any

from spanwise.engine import serial
from spanwise.engine.batching.attention import Unbatchable
from spanwise.engine.batching.batcher import Batcher
from spanwise.engine.batching.executor import Executor
from spanwise.engine.events import Failed, Started
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding
from spanwise.planning.plan import Plan


class Scheduler:
    """Batches sequences through a `Batcher`. A model that can't be batched runs them one at a time instead."""

    def __init__(
        self,
        model: Any,
        plan: Plan,
        kv_cache_contexts: int,
        notify: Callable[[Finding], None],
        as_failure: Callable[[Exception], Failed],
        executor: Executor | None = None,
    ) -> None:
        """`as_failure` turns an exception into the event for the affected requests, or re-raises a fatal one."""
        self._model, self._notify, self._as_failure = model, notify, as_failure
        self.waiting: deque[Sequence] = deque()  # another thread adds to it
        self.served_context = plan.longest_context or plan.context
        self._batcher: Batcher | None = None
        self._leaving_batching = False
        try:
            self._batcher = Batcher(model, plan, self.served_context, kv_cache_contexts, executor or Executor())
            self.served_context = self._batcher.served_context
        except Unbatchable as reason:
            self._report_unbatchable(reason)

    @property
    def batches(self) -> bool:
        return self._batcher is not None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or (self._batcher and self._batcher.busy))

    def step(self) -> None:
        """Run one forward pass of the batch or, without batching, one whole answer."""
        while self.waiting and self.waiting[0].done:  # cancelled
            self.waiting.popleft()
        if self._batcher:
            self._step_batch(self._batcher)
        elif self.waiting:
            sequence = self.waiting.popleft()
            sequence.emit(Started())
            try:
                serial.generate_alone(self._model, sequence)
            except Exception as error:
                sequence.fail(self._as_failure(error))

    def _step_batch(self, batcher: Batcher) -> None:
        """Remove finished sequences, preempt if the KV cache is full, admit waiting ones, and run the batch."""
        for entry in [each for each in batcher.running if each.sequence.done]:
            batcher.remove(entry, cache_prefix=not entry.sequence.failed)
        self.waiting.extendleft(batcher.reserve_decode_slots())
        self._admit(batcher)
        if not batcher.busy:
            self._batcher = None if self._leaving_batching else batcher
            return
        for sequence, error in batcher.step():
            sequence.fail(self._as_failure(error))

    def _admit(self, batcher: Batcher) -> None:
        """Start waiting sequences while there is room. Once batching is being left, only preempted ones come back."""
        while (
            self.waiting
            and (not self._leaving_batching or self.waiting[0].num_generated)
            and (entry := batcher.reserve(self.waiting[0]))
        ):
            sequence = self.waiting.popleft()
            sequence.emit(Started())
            try:
                batcher.admit(entry)
            except Unbatchable as reason:  # which shows only now, at the first picture
                batcher.remove(entry, cache_prefix=False)
                sequence.cached_tokens, self._leaving_batching = 0, True
                self.waiting.appendleft(sequence)
                self._report_unbatchable(reason)
            except Exception as error:
                batcher.remove(entry, cache_prefix=False)
                sequence.fail(self._as_failure(error))
            if entry.embeddings is not None:  # the running sequences wait for at most one vision tower in a step
                return

    def _report_unbatchable(self, reason: Unbatchable) -> None:
        self._notify(
            Finding("batching", f"this model answers one request at a time, because {reason}.", severity="note")
        )

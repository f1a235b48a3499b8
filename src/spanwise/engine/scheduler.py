"""Takes drafts in the order in which they came, and writes as many at once as the model and the memory allow."""

from collections import deque
from collections.abc import Callable
from typing import Any

from spanwise.engine import serial
from spanwise.engine.batching.attention import Unbatchable
from spanwise.engine.batching.batcher import Batcher
from spanwise.engine.batching.lanes import Lanes
from spanwise.engine.draft import Draft
from spanwise.engine.messages import Failed, Started
from spanwise.findings import Finding
from spanwise.planning.plan import Plan


class Scheduler:
    def __init__(
        self,
        model: Any,
        plan: Plan,
        contexts: int,
        notify: Callable[[Finding], None],
        as_failure: Callable[[Exception], Failed],
        lanes: Lanes | None = None,
    ) -> None:
        """`as_failure` may raise instead, for an error that the process can't outlive."""
        self._model, self._notify, self._as_failure = model, notify, as_failure
        self.waiting: deque[Draft] = deque()  # another thread adds to it
        self.context = plan.longest_context or plan.context
        self._batcher: Batcher | None = None
        self._retiring = False
        try:
            self._batcher = Batcher(model, plan, self.context, contexts, lanes or Lanes())
            self.context = self._batcher.context
        except Unbatchable as reason:
            self._say_why_not(reason)

    @property
    def batches(self) -> bool:
        return self._batcher is not None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or (self._batcher and self._batcher.busy))

    def step(self) -> None:
        while self.waiting and self.waiting[0].done:  # cancelled
            self.waiting.popleft()
        if self._batcher:
            self._step_batch(self._batcher)
        elif self.waiting:
            draft = self.waiting.popleft()
            draft.emit(Started())
            try:
                serial.write(self._model, draft)
            except Exception as error:
                draft.fail(self._as_failure(error))

    def _step_batch(self, batcher: Batcher) -> None:
        for sequence in [each for each in batcher.running if each.draft.done]:
            batcher.remove(sequence, remember=True)
        self.waiting.extendleft(batcher.make_room())
        self._admit(batcher)
        if not batcher.busy:
            self._batcher = None if self._retiring else batcher
            return
        try:
            batcher.step()
        except Exception as error:
            failure = self._as_failure(error)
            for sequence in list(batcher.running):
                batcher.remove(sequence, remember=False)
                if not sequence.draft.done:
                    sequence.draft.fail(failure)

    def _admit(self, batcher: Batcher) -> None:
        """While batching is being given up, only answers that were set aside come back."""
        while (
            self.waiting
            and (not self._retiring or self.waiting[0].written)
            and (sequence := batcher.reserve(self.waiting[0]))
        ):
            draft = self.waiting.popleft()
            draft.emit(Started())
            try:
                batcher.admit(sequence)
            except Unbatchable as reason:  # which shows only now, at the first picture
                batcher.remove(sequence, remember=False)
                draft.reused, self._retiring = 0, True
                self.waiting.appendleft(draft)
                self._say_why_not(reason)
            except Exception as error:
                batcher.remove(sequence, remember=False)
                draft.fail(self._as_failure(error))
            if sequence.embeddings is not None:  # one vision tower's wait is enough for the others
                return

    def _say_why_not(self, reason: Unbatchable) -> None:
        self._notify(
            Finding("batching", f"this model answers one request at a time, because {reason}.", severity="note")
        )

"""An engine in its caller's own process and thread. It runs steps only while the caller waits for an event."""

import queue
from collections.abc import Callable
from dataclasses import replace

from spanwise.compat.failures import blaming_own_code
from spanwise.engine.client import Item
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Event, Failed, Fingerprint, ModelInfo
from spanwise.engine.request import AnyRequest
from spanwise.findings import Finding, SpanwiseError
from spanwise.frontend.failures import failure_of
from spanwise.llm_engine import LLMEngine


class InProcessClient:
    def __init__(self, config: EngineConfig, notify: Callable[[Finding], None]) -> None:
        self.failure: Failed | None = None  # set when the CUDA context is lost, which only a new process mends
        self._was_interrupted = False  # in the middle of a step
        digests: list[str] = []

        def on_event(event: object) -> None:
            if isinstance(event, Finding):
                notify(event)
            elif isinstance(event, Fingerprint):
                digests.append(event.digest)

        self._core = LLMEngine(replace(config, reports_fingerprint=True), on_event)
        with blaming_own_code():
            self._model_info = self._core.load()
        [self.fingerprint] = digests

    def wait_until_ready(self) -> ModelInfo:
        if self.failure:
            raise SpanwiseError(*self.failure.findings)
        return self._model_info

    def wait_while_restarting(self) -> None:
        """It never restarts."""

    def submit(self, request: AnyRequest, deliver: Callable[[Event], None]) -> Callable[[], None]:
        if self._was_interrupted:
            self._core.reset()
            self._was_interrupted = False
        return self._core.add_request(request, deliver)

    def next_from(self, delivered: queue.SimpleQueue[Item]) -> Item:
        try:
            while delivered.empty():
                self._core.step()
        except Exception as error:
            self.failure = failure_of(error, debug=False)
            raise SpanwiseError(*self.failure.findings) from error
        except BaseException:
            self._was_interrupted = True
            raise
        return delivered.get()

    def close(self) -> None:
        """End a `generate()` that is still paused, whose thread would keep the model."""
        self._core.reset()

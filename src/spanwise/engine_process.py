"""The child process that holds the model. One thread tokenizes requests while another runs steps.
In a server, a third tokenizes the large ones, so that the others needn't wait for them.

It receives `(request_id, Request)`, or `(request_id, None)` to cancel. It sends lists of `(request_id, event)`. An
event about the engine as a whole has the id None, and `(None, None)` is a heartbeat.
"""

import gc
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers

from spanwise import verify
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import LastEvent, Pooled, Proving, TokenDelta
from spanwise.engine.request import AnyRequest, PoolingRequest
from spanwise.frontend.failures import failure_of
from spanwise.hardware import host
from spanwise.llm_engine import LLMEngine
from spanwise.patches import quiet_libraries
from spanwise.utils.memo import remembering
from spanwise.utils.subprocesses import Channel


def main(channel: Channel, config: EngineConfig) -> None:
    with worker_process(channel, config):
        EngineProcess(channel, config).run()


@contextmanager
def worker_process(channel: Channel, config: EngineConfig) -> Iterator[None]:
    """Set a process up for inference, and send its client any exception that ends it."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    host.sharers = config.host_sharers
    if config.host_sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // config.host_sharers, 1))
    verify.supervisor = verify.Supervisor(config.barred, lambda paths: channel.send([(None, Proving(paths))]))
    with nullcontext() if config.debug else quiet_libraries.held(), torch.no_grad(), remembering():
        try:
            yield
        except Exception as error:
            channel.send([(None, failure_of(error, config.debug, lost=True))])


class EngineProcess:
    """Connects an `LLMEngine` to its client's channel."""

    def __init__(self, channel: Channel, config: EngineConfig, engine_class: type[LLMEngine] = LLMEngine) -> None:
        self._channel, self._is_serving = channel, config.is_serving
        self._large: queue.SimpleQueue[tuple[int, AnyRequest | None]] = queue.SimpleQueue()
        self._cancels: dict[int, Callable[[], None] | None] = {}  # of the open requests, by id
        self._outbox: list[tuple[int | None, Any]] = []
        self._sending = threading.Lock()
        self._engine = engine_class(config, partial(self._send, None))

    def run(self) -> None:
        """Load the model, and run steps for ever. A heartbeat follows each step, and each idle second."""
        self._send(None, self._engine.load())
        gc.freeze()  # the libraries' million objects would make each full collection a pause between tokens
        self._start_receiving()
        has_been_idle = False
        while True:
            self._engine.request_queued.clear()
            if self._engine.busy:
                self._engine.step()
            elif not (self._engine.request_queued.wait(1) or has_been_idle):
                has_been_idle = True
                self._engine.use_idle_time()
            self._send(None, None)

    def _start_receiving(self) -> None:
        for target in (self._receive_requests, self._handle_large_requests):
            threading.Thread(target=target, daemon=True).start()

    def _receive_requests(self) -> None:
        while True:
            request_id, request = self._channel.receive()
            is_large = self._is_serving and not isinstance(request, PoolingRequest | None) and request.is_large
            if is_large or request is None:  # the request to cancel may not have left that queue yet
                self._large.put((request_id, request))
            if not is_large:
                self._handle(request_id, request)

    def _handle_large_requests(self) -> None:
        while True:
            self._handle(*self._large.get())

    def _handle(self, request_id: int, request: AnyRequest | None) -> None:
        """Add a request to the engine, or cancel it."""
        if request is None:
            if cancel := self._cancels.pop(request_id, None):
                cancel()
            return
        self._cancels[request_id] = None
        cancel = self._engine.add_request(request, partial(self._send, request_id))
        with self._sending:
            if request_id in self._cancels:
                self._cancels[request_id] = cancel
                return
        cancel()  # it has ended, or was cancelled, meanwhile

    def _send(self, request_id: int | None, event: Any) -> None:
        """Buffer token deltas until another event, or the step's heartbeat, so that the client wakes only once."""
        with self._sending:
            self._outbox.append((request_id, event))
            if isinstance(event, LastEvent) and request_id is not None:
                self._cancels.pop(request_id, None)
            if not isinstance(event, TokenDelta | Pooled):
                self._channel.send(self._outbox)
                self._outbox = []

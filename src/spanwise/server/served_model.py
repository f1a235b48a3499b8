"""One model as the routes see it: its engine, names, queue limit and metrics."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from spanwise.config import SamplingParams
from spanwise.engine.client import ServingClient, Status, status_of
from spanwise.engine.events import Failed, ModelInfo
from spanwise.engine.request import AnyRequest
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.protocol.requests import API_DEFAULTS
from spanwise.server.exchange import Exchange
from spanwise.server.metrics import Metrics
from spanwise.server.request_stream import RequestStream

MODEL_TYPES = {"generate": "LLM", "embed": "embedding", "rerank": "rerank"}  # by task
_ROUTES = {"LLM": "/v1/chat/completions", "embedding": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(eq=False)
class ServedModel:
    engine: ServingClient
    names: Sequence[str]  # /v1/models lists the first; the others are aliases
    max_waiting: int
    sampling: SamplingParams = API_DEFAULTS  # for what a request leaves out
    stages: ExitStack = field(default_factory=ExitStack)  # ends its other processes
    metrics: Metrics = field(init=False)
    created: int = field(default_factory=lambda: int(time.time()))
    _submitting: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.engine)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def status(self) -> Status:
        return status_of(self.engine)

    def require_loaded(self) -> ModelInfo:
        """What the model can do. Raises if it is still loading, or has failed."""
        if failure := self.engine.failure:
            if (cause := failure.findings[0]).cause == "model-stopped":
                raise SpanwiseError(cause)
            what = "has failed, and stays down" if self.engine.model_info else "failed to load"
            raise SpanwiseError(
                Finding("overloaded", f"the model {what}: {cause.message}", cause.fix), *failure.findings
            )
        if self.engine.model_info is None:
            raise refusal("overloaded", "the model is still loading.")
        return self.engine.model_info

    def require_type(self, model_type: str) -> ModelInfo:
        """Like `require_loaded`, for a route that takes only one type of model."""
        if (model := self.require_loaded()).model_type != model_type:
            raise wrong_type(self.name, model.model_type, model_type)
        return model

    def require_queue_space(self, answers: int) -> None:
        if answers > self.max_waiting:
            message = f"the request asks for {answers:,} answers, and the queue holds {self.max_waiting:,}."
            raise refusal("usage", message, f"split it into several, or serve with --max-queue {answers}")
        if self.engine.request_counts()[1] + answers > self.max_waiting:
            raise refusal("overloaded", f"the queue is full: it holds {self.max_waiting} answers.", "try again soon")

    async def submit(self, requests: Sequence[AnyRequest], streams: bool, exchange: Exchange) -> RequestStream:
        """Send the engine one request for each choice of an HTTP request, in a row, so that they share their prompt."""
        async with self._submitting:
            self.require_queue_space(len(requests))
            stream = exchange.held.enter_context(closing(RequestStream(self.metrics, streams, exchange)))
            for request in requests:
                stream.submit(self.engine, request)
                await asyncio.sleep(0)  # each is copied to the worker, and may be large
        return stream

    def close(self, error: Failed | None = None) -> None:
        """Open requests fail with `error`, if it is given."""
        self.engine.close(error)
        self.stages.close()


def wrong_type(name: str, has: str, wanted: str) -> SpanwiseError:
    fix = f"use {_ROUTES[has]}"
    if (has, wanted) == ("LLM", "embedding"):
        fix += "; or, if its folder has a modules.json, serve it with --task embed"
    return refusal("usage", f"{name} is of the type {has}, not {wanted}.", fix)

"""POST /v1/embeddings and /v1/rerank."""

import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.events import Finished, Pooled
from spanwise.protocol.pooling import EmbeddingRequest, PoolingBody, RerankRequest
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson
from spanwise.server.request_stream import RequestStream

router = APIRouter()
_POLL = 0.5  # seconds between checks for a client that has disconnected


@router.post("/v1/embeddings")
async def embeddings(
    body: Annotated[EmbeddingRequest, body_from(EmbeddingRequest.model_validate)], request: Request, state: State
) -> Response:
    return await _pool(body, request, state)


@router.post("/v1/rerank")
async def rerank(
    body: Annotated[RerankRequest, body_from(RerankRequest.model_validate)], request: Request, state: State
) -> Response:
    return await _pool(body, request, state)


async def _pool(body: PoolingBody, request: Request, state: AppState) -> Response:
    served_model = state.registry.find(body.model)
    served_model.require_type(body.MODEL_TYPE)
    stream = await served_model.submit([body.engine_request()], streams=False)
    try:
        collected = await _collect(stream, request)
    finally:
        stream.close()
    if collected is None:
        return Response(status_code=499)
    results, tokens = collected
    common = {"model": body.model or served_model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return await run_in_threadpool(lambda: AsciiJson(body.answer(results) | common))


async def _collect(stream: RequestStream, request: Request) -> tuple[list[bytes], int] | None:
    """The results in their inputs' order, and the number of tokens read. None if the client has gone."""
    results: dict[int, bytes] = {}
    next_check = time.monotonic() + _POLL
    while True:
        match await stream.next(_POLL):
            case _, Pooled(index, values):
                results[index] = values
            case _, Finished(prompt_tokens=tokens):
                return [results[index] for index in sorted(results)], tokens
        if time.monotonic() >= next_check:
            if await request.is_disconnected():
                return None
            next_check = time.monotonic() + _POLL

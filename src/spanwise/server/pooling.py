"""POST /v1/embeddings and /v1/rerank."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.events import Finished, Pooled
from spanwise.protocol.pooling import EmbeddingRequest, PoolingBody, RerankRequest
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson
from spanwise.server.exchange import Exchange, unless_abandoned
from spanwise.server.request_stream import RequestStream

router = APIRouter()


@router.post("/v1/embeddings")
async def embeddings(
    body: Annotated[EmbeddingRequest, body_from(EmbeddingRequest.model_validate)], request: Request, state: State
) -> Response:
    return await unless_abandoned(request, _pool(body, Exchange.of(request.scope), state))


@router.post("/v1/rerank")
async def rerank(
    body: Annotated[RerankRequest, body_from(RerankRequest.model_validate)], request: Request, state: State
) -> Response:
    return await unless_abandoned(request, _pool(body, Exchange.of(request.scope), state))


async def _pool(body: PoolingBody, exchange: Exchange, state: AppState) -> Response:
    served_model = await state.lease(body.model, body.MODEL_TYPE, exchange)
    results, tokens = await _collect(await served_model.submit([body.engine_request()], False, exchange))
    common = {"model": body.model or served_model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return await run_in_threadpool(lambda: AsciiJson(body.answer(results) | common))


async def _collect(stream: RequestStream) -> tuple[list[bytes], int]:
    """The results in their inputs' order, and the number of tokens read."""
    results: dict[int, bytes] = {}
    while True:
        match await stream.next():
            case _, Pooled(index, values):
                results[index] = values
            case _, Finished(prompt_tokens=tokens):
                return [results[index] for index in sorted(results)], tokens

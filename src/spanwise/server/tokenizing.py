"""POST /tokenize and /detokenize, in vLLM's shapes, and /v1/messages/count_tokens."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.events import Event, Failed, ModelInfo, Tokenized
from spanwise.engine.request import TokenizerRequest
from spanwise.findings import SpanwiseError, refusal
from spanwise.protocol.body import Body
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.requests import ChatCompletionRequest, CompletionRequest, TextCompletionRequest, TokenIds
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.completions import Messages, engine_requests
from spanwise.server.errors import AsciiJson
from spanwise.server.exchange import Exchange, unless_abandoned

router = APIRouter()


class DetokenizeRequest(Body):
    tokens: TokenIds


def _completion(fields: Json) -> CompletionRequest:
    return (ChatCompletionRequest if "messages" in fields else TextCompletionRequest).model_validate(fields)


def _completion_of_tokens(fields: Json) -> CompletionRequest:
    body = DetokenizeRequest.model_validate(fields)
    return TextCompletionRequest(model=body.model, prompt=[body.tokens])


@router.post("/tokenize")
async def tokenize(
    body: Annotated[CompletionRequest, body_from(_completion)], request: Request, state: State
) -> Response:
    """The tokens that the model would read, were this the body of a completion."""

    def answer(found: Tokenized, model: ModelInfo) -> Json:
        return {"tokens": found.tokens, "count": len(found.tokens), "max_model_len": model.served_context}

    return await unless_abandoned(request, _respond(body, request, state, answer))


@router.post("/detokenize")
async def detokenize(
    body: Annotated[CompletionRequest, body_from(_completion_of_tokens)], request: Request, state: State
) -> Response:
    return await unless_abandoned(request, _respond(body, request, state, lambda found, _: {"prompt": found.text}))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: Messages, request: Request, state: State) -> Response:
    response = _respond(body[0], request, state, lambda found, _: {"input_tokens": len(found.tokens)})
    return await unless_abandoned(request, response)


async def _respond(
    body: CompletionRequest, request: Request, state: AppState, answer: Callable[[Tokenized, ModelInfo], Json]
) -> Response:
    if body.choices > 1:
        raise refusal("usage", "one prompt is tokenized at a time.")
    served_model, [prompt] = await engine_requests(body, state, Exchange.of(request.scope))
    result: Future[Event] = Future()
    result.set_running_or_notify_cancel()  # so that a client that leaves can't cancel it under the engine
    served_model.engine.submit(TokenizerRequest(prompt), result.set_result)
    event = await asyncio.wrap_future(result)
    if isinstance(event, Failed):
        raise SpanwiseError(*event.findings)
    assert isinstance(event, Tokenized)
    return await run_in_threadpool(AsciiJson, answer(event, served_model.require_loaded()))

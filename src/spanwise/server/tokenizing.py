"""POST /tokenize and /detokenize, in vLLM's shapes, and /v1/messages/count_tokens."""

import asyncio
from concurrent.futures import Future
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.events import Event, Failed, Tokenized
from spanwise.engine.request import TokenizerRequest
from spanwise.findings import SpanwiseError, refusal
from spanwise.protocol.body import Body
from spanwise.protocol.formatters.base import Json
from spanwise.protocol.requests import ChatCompletionRequest, CompletionRequest, TextCompletionRequest, TokenIds
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.completions import Messages, engine_requests
from spanwise.server.errors import AsciiJson

router = APIRouter()


class DetokenizeRequest(Body):
    tokens: TokenIds


def _completion(fields: Json) -> CompletionRequest:
    return (ChatCompletionRequest if "messages" in fields else TextCompletionRequest).model_validate(fields)


def _completion_of_tokens(fields: Json) -> CompletionRequest:
    body = DetokenizeRequest.model_validate(fields)
    return TextCompletionRequest(model=body.model, prompt=[body.tokens])


@router.post("/tokenize")
async def tokenize(body: Annotated[CompletionRequest, body_from(_completion)], state: State) -> Response:
    """The tokens that the model would read, were this the body of a completion."""
    tokens = (await _tokenized(body, state)).tokens
    context = state.registry.find(body.model).require_loaded().served_context
    return await run_in_threadpool(AsciiJson, {"tokens": tokens, "count": len(tokens), "max_model_len": context})


@router.post("/detokenize")
async def detokenize(body: Annotated[CompletionRequest, body_from(_completion_of_tokens)], state: State) -> Json:
    return {"prompt": (await _tokenized(body, state)).text}


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: Messages, state: State) -> Json:
    chat, _ = body
    return {"input_tokens": len((await _tokenized(chat, state)).tokens)}


async def _tokenized(body: CompletionRequest, state: AppState) -> Tokenized:
    if body.choices > 1:
        raise refusal("usage", "one prompt is tokenized at a time.")
    served_model, [request] = await engine_requests(body, state)
    result: Future[Event] = Future()
    result.set_running_or_notify_cancel()  # so that a client that leaves can't cancel it under the engine
    served_model.engine.submit(TokenizerRequest(request), result.set_result)
    event = await asyncio.wrap_future(result)
    if isinstance(event, Failed):
        raise SpanwiseError(*event.findings)
    assert isinstance(event, Tokenized)
    return event

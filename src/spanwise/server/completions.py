"""The routes that generate: OpenAI's completions and responses, and Anthropic's messages."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.request import Request as EngineRequest
from spanwise.protocol.anthropic import MessagesRequest
from spanwise.protocol.formatters.base import Formatter, Json
from spanwise.protocol.requests import ChatCompletionRequest, CompletionRequest, TextCompletionRequest
from spanwise.protocol.responses import ResponsesRequest
from spanwise.protocol.translation import TranslatedRequest
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.exchange import Exchange, unless_abandoned
from spanwise.server.pictures import picture_at
from spanwise.server.request_stream import RequestStream
from spanwise.server.responses import ResponseWriter
from spanwise.server.served_model import ServedModel

router = APIRouter()

Translated = tuple[ChatCompletionRequest, Callable[[str], Formatter]]


def _translated(kind: type[TranslatedRequest], fields: Json) -> Translated:
    body = kind.model_validate(fields)
    return body.as_chat(), body.formatter


Messages = Annotated[Translated, body_from(partial(_translated, MessagesRequest))]


@router.post("/v1/chat/completions")
async def chat_completions(
    body: Annotated[ChatCompletionRequest, body_from(ChatCompletionRequest.model_validate)],
    request: Request,
    state: State,
) -> Response:
    if body.separate_reasoning is None and not body.output_spec().is_constrained:  # tags would spoil JSON
        body.separate_reasoning = state.separates_reasoning
    return await _complete(body, body.formatter, request, state)


@router.post("/v1/completions")
async def completions(
    body: Annotated[TextCompletionRequest, body_from(TextCompletionRequest.model_validate)],
    request: Request,
    state: State,
) -> Response:
    return await _complete(body, body.formatter, request, state)


@router.post("/v1/responses")
async def responses(
    body: Annotated[Translated, body_from(partial(_translated, ResponsesRequest))], request: Request, state: State
) -> Response:
    return await _complete(*body, request, state)


@router.post("/v1/messages")
async def messages(body: Messages, request: Request, state: State) -> Response:
    return await _complete(*body, request, state)


async def engine_requests(
    body: CompletionRequest, state: AppState, exchange: Exchange
) -> tuple[ServedModel, list[EngineRequest]]:
    served_model = await state.lease(body.model, "LLM", exchange)
    served_model.require_queue_space(body.choices)
    model, load_image = served_model.require_loaded(), partial(picture_at, may_fetch=state.fetches_images)
    return served_model, await run_in_threadpool(body.engine_requests, model, served_model.sampling, load_image)


async def _complete(
    body: CompletionRequest, formatter_for: Callable[[str], Formatter], request: Request, state: AppState
) -> Response:
    exchange, name = Exchange.of(request.scope), await state.name_of(body.model)
    exchange.choices_per_prompt = body.n or 1

    async def submit() -> RequestStream:
        served_model, requests = await engine_requests(body, state, exchange)
        return await served_model.submit(requests, bool(body.stream), exchange)

    writer = ResponseWriter(submit, formatter_for(body.model or name), request)
    return await unless_abandoned(request, writer.stream() if body.stream else writer.whole())

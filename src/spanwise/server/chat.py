"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

import fastapi
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.events import Logprob, TokenDelta
from spanwise.engine.request import Request
from spanwise.protocol.limits import check_image_count, check_length
from spanwise.protocol.requests import ChatCompletionRequest, UnsupportedParameter
from spanwise.protocol.tool_calls import split_tool_calls
from spanwise.server.app_state import State
from spanwise.server.pictures import picture_at
from spanwise.server.responses import Json, ResponseFormatter, ResponseWriter

router = fastapi.APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatCompletionRequest, request: fastapi.Request, state: State) -> fastapi.Response:
    served_model = state.registry.find(body.model)
    model = served_model.require_loaded()
    tools = body.tools if body.tools and body.tool_choice != "none" else []
    if tools and not model.takes_tools:
        raise UnsupportedParameter("tools", "can't be honoured: this model's chat template has no tools")
    if body.top_logprobs and not body.logprobs:
        raise UnsupportedParameter("top_logprobs", "needs logprobs to be true")
    check_length(sum(len(message.text) for message in body.messages), model)
    check_image_count(sum(len(message.image_urls) for message in body.messages), model)

    messages = []
    for message in body.messages:
        images = [await run_in_threadpool(picture_at, url, state.fetches_images) for url in message.image_urls]
        messages.append(message.to_message(images))
    template_arguments = body.template_arguments | ({"tools": tools} if tools else {})
    max_tokens = body.max_completion_tokens or body.max_tokens
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    requests = [
        Request(tuple(messages), body.sampling_params(choice, max_tokens, logprobs), template_arguments)
        for choice in range(body.n or 1)
    ]
    stream = served_model.submit(requests, bool(body.stream))
    return await ResponseWriter(stream, _ChatFormatter(tools), body, body.model or served_model.name).send(request)


class _ChatFormatter(ResponseFormatter):
    id_prefix, object_name, chunk_object_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._tools, self.needs_whole_text = tools, bool(tools)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def whole(self, deltas: Sequence[TokenDelta], reason: str) -> Json:
        choice = self.chunk(0, deltas, reason)
        return {"message": {"role": "assistant", **choice.pop("delta")}, **choice}

    def chunk(self, index: int, deltas: Sequence[TokenDelta], reason: str | None) -> Json:
        text = "".join(delta.text for delta in deltas)
        text, calls = split_tool_calls(text, self._tools) if self._tools else (text, [])
        delta: Json = {"content": text}
        if calls:
            delta = {"content": text or None, "tool_calls": [{"index": i, **call} for i, call in enumerate(calls)]}
        entries = [
            _entry(delta.logprob) | {"top_logprobs": [*map(_entry, delta.logprob.alternatives)]}
            for delta in deltas
            if delta.logprob
        ]
        logprobs = {"content": entries} if entries else None
        return {"delta": delta, "logprobs": logprobs, "finish_reason": "tool_calls" if calls else reason}


def _entry(logprob: Logprob) -> Json:
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.token.encode())}

"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

import fastapi
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.messages import Logprob, Piece, Ready, Request
from spanwise.findings import refusal
from spanwise.server.pictures import picture_at
from spanwise.server.replies import Form, Json, Reply
from spanwise.server.schema import ChatCompletion, UnsupportedParameter
from spanwise.server.site import ThisSite
from spanwise.server.tools import split_tool_calls

router = fastapi.APIRouter()
_MOST_CHARACTERS_A_TOKEN = 64  # a prompt that is longer than this allows is refused without being tokenized


@router.post("/v1/chat/completions")
async def chat_completions(asked: ChatCompletion, request: fastapi.Request, site: ThisSite) -> fastapi.Response:
    service = site.roster.find(asked.model)
    model = service.model()
    tools = asked.tools if asked.tools and asked.tool_choice != "none" else []
    if tools and not model.takes_tools:
        raise UnsupportedParameter("tools", "can't be honoured: this model's chat template has no tools")
    if asked.top_logprobs and not asked.logprobs:
        raise UnsupportedParameter("top_logprobs", "needs logprobs to be true")
    check_length(sum(len(message.text) for message in asked.messages), model)
    check_image_count(sum(len(message.image_urls) for message in asked.messages), model)

    messages = []
    for message in asked.messages:
        images = [await run_in_threadpool(picture_at, url, site.fetches_images) for url in message.image_urls]
        messages.append(message.with_images(images))
    arguments = asked.template_arguments | ({"tools": tools} if tools else {})
    longest, logprobs = (
        asked.max_completion_tokens or asked.max_tokens,
        (asked.top_logprobs or 0) if asked.logprobs else None,
    )
    requests = [Request(tuple(messages), asked.sampling(n, longest, logprobs), arguments) for n in range(asked.n or 1)]
    return await Reply(
        service.submit(requests, bool(asked.stream)), _ChatForm(tools), asked, asked.model or service.name
    ).send(request)


def check_length(characters: int, model: Ready) -> None:
    if characters > _MOST_CHARACTERS_A_TOKEN * model.context:
        message = f"the prompt has {characters:,} characters, and the context holds {model.context:,} tokens."
        raise refusal("context-overflow", message)


def check_image_count(count: int, model: Ready) -> None:
    if count and not model.most_images:
        raise refusal("image", "this model takes no images.")
    if count > model.most_images:
        raise refusal(
            "image", f"the prompt has {count} images, and the limit is {model.most_images}.", "raise --images"
        )


class _ChatForm(Form):
    id_prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._tools, self.holds_back = tools, bool(tools)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def whole(self, pieces: Sequence[Piece], reason: str) -> Json:
        choice = self.chunk(0, pieces, reason)
        return {"message": {"role": "assistant", **choice.pop("delta")}, **choice}

    def chunk(self, index: int, pieces: Sequence[Piece], reason: str | None) -> Json:
        text = "".join(piece.text for piece in pieces)
        text, calls = split_tool_calls(text, self._tools) if self._tools else (text, [])
        delta: Json = {"content": text}
        if calls:
            delta = {"content": text or None, "tool_calls": [{"index": i, **call} for i, call in enumerate(calls)]}
        entries = [
            _entry(piece.logprob) | {"top_logprobs": [*map(_entry, piece.logprob.alternatives)]}
            for piece in pieces
            if piece.logprob
        ]
        logprobs = {"content": entries} if entries else None
        return {"delta": delta, "logprobs": logprobs, "finish_reason": "tool_calls" if calls else reason}


def _entry(logprob: Logprob) -> Json:
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.token.encode())}

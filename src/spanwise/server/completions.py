"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence

import fastapi

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import Request
from spanwise.protocol.limits import check_length
from spanwise.protocol.requests import TextCompletionRequest
from spanwise.server.app_state import State
from spanwise.server.responses import Json, ResponseFormatter, ResponseWriter

router = fastapi.APIRouter()


@router.post("/v1/completions")
async def completions(body: TextCompletionRequest, request: fastapi.Request, state: State) -> fastapi.Response:
    served_model = state.registry.find(body.model)
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    check_length(max(map(len, prompts)), served_model.require_loaded())
    samplings = [body.sampling_params(n, body.max_tokens, body.logprobs) for n in range(body.n or 1)]
    served_model.require_queue_space(len(prompts) * len(samplings))
    stream = served_model.submit(
        [Request(prompt, sampling) for prompt in prompts for sampling in samplings], bool(body.stream)
    )
    return await ResponseWriter(stream, _TextFormatter(), body, body.model or served_model.name).send(request)


class _TextFormatter(ResponseFormatter):
    id_prefix, object_name, chunk_object_name = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._sent: Counter[int] = Counter()  # characters, by choice

    def whole(self, deltas: Sequence[TokenDelta], reason: str) -> Json:
        return _TextFormatter().chunk(0, deltas, reason)

    def chunk(self, index: int, deltas: Sequence[TokenDelta], reason: str | None) -> Json:
        offsets = []
        for delta in deltas:
            offsets += [self._sent[index]] if delta.logprob else []
            self._sent[index] += len(delta.text)
        chosen = [delta.logprob for delta in deltas if delta.logprob]
        logprobs = {
            "tokens": [entry.token for entry in chosen],
            "token_logprobs": [entry.logprob for entry in chosen],
            "top_logprobs": [{other.token: other.logprob for other in entry.alternatives} for entry in chosen],
            "text_offset": offsets,
        }
        text = "".join(delta.text for delta in deltas)
        return {"text": text, "logprobs": logprobs if chosen else None, "finish_reason": reason}

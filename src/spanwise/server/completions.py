"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence

import fastapi

from spanwise.engine.messages import Piece, Request
from spanwise.server.chat import check_length
from spanwise.server.replies import Form, Json, Reply
from spanwise.server.schema import TextCompletion
from spanwise.server.site import ThisSite

router = fastapi.APIRouter()


@router.post("/v1/completions")
async def completions(asked: TextCompletion, request: fastapi.Request, site: ThisSite) -> fastapi.Response:
    service = site.roster.find(asked.model)
    prompts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
    check_length(max(map(len, prompts)), service.model())
    samplings = [asked.sampling(n, asked.max_tokens, asked.logprobs) for n in range(asked.n or 1)]
    service.require_room(len(prompts) * len(samplings))
    flight = service.submit(
        [Request(prompt, sampling) for prompt in prompts for sampling in samplings], bool(asked.stream)
    )
    return await Reply(flight, _TextForm(), asked, asked.model or service.name).send(request)


class _TextForm(Form):
    id_prefix, whole_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._sent: Counter[int] = Counter()  # characters, by choice

    def whole(self, pieces: Sequence[Piece], reason: str) -> Json:
        return _TextForm().chunk(0, pieces, reason)

    def chunk(self, index: int, pieces: Sequence[Piece], reason: str | None) -> Json:
        offsets = []
        for piece in pieces:
            offsets += [self._sent[index]] if piece.logprob else []
            self._sent[index] += len(piece.text)
        chosen = [piece.logprob for piece in pieces if piece.logprob]
        logprobs = {
            "tokens": [entry.token for entry in chosen],
            "token_logprobs": [entry.logprob for entry in chosen],
            "top_logprobs": [{other.token: other.logprob for other in entry.alternatives} for entry in chosen],
            "text_offset": offsets,
        }
        text = "".join(piece.text for piece in pieces)
        return {"text": text, "logprobs": logprobs if chosen else None, "finish_reason": reason}

"""The log's line for each request to a model. It never has any of the request's text, nor of the answer's."""

import json
import re
import time

from starlette.types import Scope

from spanwise.server.exchange import CLIENT_LEFT, Exchange
from spanwise.utils.terminal import tell

_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/embeddings", "/v1/rerank", "/tokenize", "/detokenize"),
)


def log(scope: Scope, exchange: Exchange) -> None:
    if scope["method"] == "POST" and scope["path"] in _ROUTES:
        tell(line_for(scope["path"], exchange, time.monotonic()))


def line_for(path: str, exchange: Exchange, now: float) -> str:
    """In logfmt. A field that the request never came to have is left out."""
    fields: dict[str, object] = {
        "status": CLIENT_LEFT if exchange.is_abandoned else exchange.status,
        "model": exchange.model and _quoted(exchange.model),
        "error": exchange.failure,
    }
    if replicas := {each.replica for each in exchange.answers.values() if each.replica is not None}:
        fields["replica"] = ",".join(map(str, sorted(replicas)))
    if answers := exchange.answers:
        prompts = [each for index, each in answers.items() if index % exchange.choices_per_prompt == 0]
        fields["prompt"] = sum(each.prompt_tokens for each in prompts)
        fields["cached"] = sum(each.cached_tokens for each in prompts)
        fields["new"] = sum(each.new_tokens for each in answers.values())
    if drafted := sum(each.acceptance.draft_tokens for each in answers.values()):
        fields["drafted"] = drafted
        fields["accepted"] = sum(each.acceptance.accepted_tokens for each in answers.values())
    if exchange.first_token:
        fields["ttft"] = f"{exchange.first_token - exchange.arrived:.2f}s"
    if seconds := sum(each.decode_seconds for each in answers.values() if each.new_tokens > 1):
        fields["tok/s"] = f"{sum(max(each.new_tokens - 1, 0) for each in answers.values()) / seconds:.1f}"
    fields["total"] = f"{now - exchange.arrived:.2f}s"
    return " ".join([f"POST {path}", *(f"{name}={value}" for name, value in fields.items() if value is not None)])


def _quoted(value: str) -> str:
    if not value.isprintable():
        return json.dumps(value)
    return json.dumps(value, ensure_ascii=False) if re.search(r'[ "=\\]', value) else value

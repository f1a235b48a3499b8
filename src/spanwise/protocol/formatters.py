"""Formats an answer as a choice of OpenAI's responses, whole or in chunks."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from spanwise.engine.events import Finished, Logprob, TokenDelta
from spanwise.protocol.tool_calls import split_tool_calls

Json = dict[str, Any]


class ResponseFormatter(ABC):
    """Formats the choices of one kind of completion: chat or text."""

    id_prefix: str
    object_name: str
    chunk_object_name: str
    needs_whole_text = False  # it has to see a choice's whole text before it can send any

    @abstractmethod
    def whole(self, deltas: Sequence[TokenDelta], reason: str) -> Json: ...

    @abstractmethod
    def chunk(self, index: int, deltas: Sequence[TokenDelta], reason: str | None) -> Json: ...

    def opening(self) -> Json | None:
        """The first chunk of each streamed choice, if there is one before any text."""
        return None

    def choices(self, deltas: Sequence[Sequence[TokenDelta]], finished: Mapping[int, Finished]) -> list[Json]:
        """The choices of a response that isn't streamed."""
        return [
            {"index": index, **self.whole(each, finished[index].finish_reason)} for index, each in enumerate(deltas)
        ]


class ChatFormatter(ResponseFormatter):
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


class TextFormatter(ResponseFormatter):
    id_prefix, object_name, chunk_object_name = "cmpl", "text_completion", "text_completion"

    def __init__(self) -> None:
        self._sent: Counter[int] = Counter()  # characters, by choice

    def whole(self, deltas: Sequence[TokenDelta], reason: str) -> Json:
        return TextFormatter().chunk(0, deltas, reason)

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


def usage_of(finished: Mapping[int, Finished], n: int) -> Json:
    """The token counts of these choices, by their index. A prompt counts once for its `n` choices."""
    prompts = [each for index, each in finished.items() if index % n == 0]
    prompt_tokens = sum(each.prompt_tokens for each in prompts)
    completion_tokens = sum(each.new_tokens for each in finished.values())
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }

"""OpenAI's chat and text completions."""

import json
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from spanwise.engine.events import Finished, Logprob, TokenDelta, ToolCall
from spanwise.findings import Finding
from spanwise.protocol.formatters.base import Formatter, Json, new_id
from spanwise.protocol.formatters.timings import timings_of

_ABOUT_THE_PROMPT = ("context-overflow", "image", "passed-over")


class CompletionFormatter(Formatter):
    id_prefix: str
    object_name: str
    chunk_object_name: str

    def __init__(self, model: str, n: int, streams_usage: bool) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._n, self._streams_usage = n, streams_usage
        self._finished: dict[int, Finished] = {}
        self._notes: Json = {}

    def whole(self, deltas: Sequence[Sequence[TokenDelta]], finished: Mapping[int, Finished]) -> Json:
        choices = [self._whole_choice(index, each, finished[index]) for index, each in enumerate(deltas)]
        return {**self._head, "object": self.object_name, "choices": choices, **self._totals(finished), **self._notes}

    def opening(self, choices: int, prompt_tokens: int) -> Iterable[Json]:
        self._choices = choices
        return ()

    def events(self, index: int, event: TokenDelta | Finished) -> Iterator[Json]:
        if isinstance(event, TokenDelta):
            timings = {"timings": timings_of(event.progress)} if event.progress else {}
            yield self._chunk(self._choice(index, [event], None)) | timings
            return
        self._finished[index] = event
        yield self._chunk(self._choice(index, [], event)) | {"timings": timings_of(event)}
        if self._streams_usage and len(self._finished) == self._choices:
            yield self._chunk() | self._totals(self._finished)

    def note(self, finding: Finding) -> Iterable[Json]:
        """What has been left out of the prompt, once for all the choices."""
        if finding.cause not in _ABOUT_THE_PROMPT or asdict(finding) in self._notes.get("findings", ()):
            return ()
        self._notes.setdefault("findings", []).append(asdict(finding))
        return [self._chunk() | {"findings": [asdict(finding)]}]

    def failure(self, error: Json) -> Iterable[Json]:
        return [error]

    def line(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def last_line(self) -> str:
        return "data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, index: int, deltas: Sequence[TokenDelta], finished: Finished | None) -> Json:
        """The next part of a choice, as a chunk has it."""

    def _whole_choice(self, index: int, deltas: Sequence[TokenDelta], finished: Finished) -> Json:
        return self._choice(index, deltas, finished)

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.chunk_object_name, "choices": choices}

    def _totals(self, finished: Mapping[int, Finished]) -> Json:
        """As in llama.cpp, the timings of a whole response are those of its first choice."""
        return {"usage": self._usage(finished), "timings": timings_of(finished[0])}

    def _usage(self, finished: Mapping[int, Finished]) -> Json:
        """A prompt counts once for its `n` choices."""
        prompts = [each for index, each in finished.items() if index % self._n == 0]
        prompt_tokens = sum(each.prompt_tokens for each in prompts)
        completion_tokens = sum(each.new_tokens for each in finished.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }


class ChatFormatter(CompletionFormatter):
    id_prefix, object_name, chunk_object_name = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, n: int, streams_usage: bool, shows_reasoning: bool, has_functions: bool) -> None:
        """`has_functions` is for a request with the older `functions`, whose one call is a `function_call`."""
        super().__init__(model, n, streams_usage)
        self._shows_reasoning, self._call_field = shows_reasoning, "function_call" if has_functions else "tool_calls"
        self._calls: Counter[int] = Counter()  # that have been sent, by choice

    def opening(self, choices: int, prompt_tokens: int) -> Iterable[Json]:
        super().opening(choices, prompt_tokens)
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **choice}) for index in range(choices)]

    def _whole_choice(self, index: int, deltas: Sequence[TokenDelta], finished: Finished) -> Json:
        choice = self._choice(index, deltas, finished)
        return {"index": index, "message": {"role": "assistant", **choice.pop("delta")}, **choice}

    def _choice(self, index: int, deltas: Sequence[TokenDelta], finished: Finished | None) -> Json:
        part: Json = {"content": "".join(delta.text for delta in deltas)}
        if self._shows_reasoning and (reasoning := "".join(delta.reasoning for delta in deltas)):
            part["reasoning_content"] = part["reasoning"] = reasoning  # clients read one or the other
        if calls := [_call(*each) for each in enumerate(filter(None, (d.call for d in deltas)), self._calls[index])]:
            part["content"] = part["content"] or None
            part[self._call_field] = calls if self._call_field == "tool_calls" else calls[0]["function"]
            self._calls[index] += len(calls)
        entries = [
            _entry(delta.logprob) | {"top_logprobs": [*map(_entry, delta.logprob.alternatives)]}
            for delta in deltas
            if delta.logprob and (self._shows_reasoning or not delta.reasoning)
        ]
        reason = finished and finished.finish_reason
        return {
            "index": index,
            "delta": part,
            "logprobs": {"content": entries} if entries else None,
            "finish_reason": self._call_field if reason == "stop" and self._calls[index] else reason,
        }


def _call(index: int, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": index, "id": call.id, "type": "function", "function": function}


def _entry(logprob: Logprob) -> Json:
    return {
        "token": logprob.token,
        "logprob": logprob.logprob,
        "bytes": list(logprob.spelling or logprob.token.encode()),
    }


class TextFormatter(CompletionFormatter):
    id_prefix, object_name, chunk_object_name = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, n: int, streams_usage: bool) -> None:
        super().__init__(model, n, streams_usage)
        self._sent: Counter[int] = Counter()  # characters, by choice

    def _choice(self, index: int, deltas: Sequence[TokenDelta], finished: Finished | None) -> Json:
        offsets = []
        for delta in deltas:
            offsets += [self._sent[index]] if delta.logprob else []
            self._sent[index] += len(delta.text)
        chosen = [delta.logprob for delta in deltas if delta.logprob]
        logprobs = {
            "tokens": [entry.token for entry in chosen],
            "token_logprobs": [entry.logprob for entry in chosen],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry.alternatives) for entry in chosen],
            "text_offset": offsets,
        }
        return {
            "index": index,
            "text": "".join(delta.text for delta in deltas),
            "logprobs": logprobs if chosen else None,
            "finish_reason": finished and finished.finish_reason,
        }


def _by_text(alternatives: Sequence[Logprob]) -> Json:
    """Of tokens with one text, as parts of characters have, the likeliest counts."""
    found: Json = {}
    for each in alternatives:
        found.setdefault(each.token, each.logprob)
    return found

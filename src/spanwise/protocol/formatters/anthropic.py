"""Anthropic's messages."""

import json
import time
from collections.abc import Iterable, Iterator

from spanwise.engine.events import Finished
from spanwise.findings import Finding
from spanwise.protocol.formatters.base import Json, new_id
from spanwise.protocol.formatters.blocks import Block, BlockFormatter, Kind

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "context": "model_context_window_exceeded"}
LONG_SILENCE = 240.0  # seconds. Claude Code gives up after 600 with nothing but pings


class MessageFormatter(BlockFormatter):
    def __init__(self, model: str, thinks: bool, notes: Iterable[Finding]) -> None:
        """`thinks` is whether the request asked for thinking, so that its client expects such blocks."""
        super().__init__(notes)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._first_kind: Kind = "reasoning" if thinks else "text"
        self._has_started, self._last_event = False, time.monotonic()

    def opening(self, choices: int, prompt_tokens: int) -> Iterator[Json]:
        """How much of the prompt is cached isn't known yet, so `message_delta` corrects these counts."""
        if not self._has_started:
            self._has_started, usage = True, _usage(Finished("stop", prompt_tokens, new_tokens=0))
            yield {"type": "message_start", "message": self._response(None) | {"usage": usage}}

    def failure(self, error: Json) -> Iterable[Json]:
        return [error]

    def keep_alive(self) -> str:
        """A ping, or after a long silence an empty delta, which a client can't tell from progress."""
        if time.monotonic() - self._last_event < LONG_SILENCE:
            return super().line({"type": "ping"})
        events = [*self.opening(1, 0), *self._extend(self._open.kind if self._open else self._first_kind, "")]
        return "".join(map(self.line, events))

    def line(self, event: Json) -> str:
        self._last_event = time.monotonic()
        return super().line(event)

    def _response(self, finished: Finished | None) -> Json:
        content, usage = [*map(_content, self.blocks)], finished and _usage(finished)
        return {**self._head, "content": content, **self._stop(finished), "usage": usage, **self._extras(finished)}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _added(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self, finished: Finished) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(finished), "usage": _usage(finished)} | self._extras(
            finished
        )
        yield {"type": "message_stop"}

    def _stop(self, finished: Finished | None) -> Json:
        reason = finished and ("stop_sequence" if finished.stop else _STOP_REASONS[finished.reason])
        if reason == "end_turn" and any(block.call for block in self.blocks):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": finished and finished.stop}


def _content(block: Block) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": json.loads(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _usage(finished: Finished) -> Json:
    """Clients add up the three counts of input. Writing to the cache costs nothing more, so it isn't counted apart."""
    return {
        "input_tokens": finished.prompt_tokens - finished.cached_tokens,
        "cache_read_input_tokens": finished.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finished.new_tokens,
    }

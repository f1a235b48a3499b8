"""OpenAI's responses."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from spanwise.engine.events import Finished, TokenDelta, ToolCall
from spanwise.findings import Finding
from spanwise.protocol.formatters.base import Json, new_id
from spanwise.protocol.formatters.blocks import Block, BlockFormatter

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
# For the kinds of call that are streamed: the events' name, and the field that they fill.
_STREAMED = {"function": ("function_call_arguments", "arguments"), "custom": ("custom_tool_call_input", "input")}


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it, and finds it when it is called."""

    type: Literal["function", "custom", "tool_search"]
    namespace: str | None
    name: str


class ResponseFormatter(BlockFormatter):
    def __init__(self, settings: Json, callees: Mapping[str, Callee], notes: Iterable[Finding]) -> None:
        """`settings` are the request's fields that a response repeats. `callees` are by the model's names for them."""
        super().__init__(notes)
        self._callees, self._is_created = callees, False
        self._id, self._numbers = new_id(""), itertools.count()
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), **settings}

    def opening(self, choices: int, prompt_tokens: int) -> Iterator[Json]:
        return self._progress()

    def keep_alive(self) -> str:
        """An event, since Codex counts a stream of comments as idle."""
        return "".join(map(self.line, self._progress()))

    def events(self, index: int, event: TokenDelta | Finished) -> Iterator[Json]:
        if isinstance(event, TokenDelta) and event.call and self._callee(event.call).type == "custom":
            event = replace(event, call=replace(event.call, arguments=_free_text(event.call.arguments)))
        return super().events(index, event)

    def failure(self, error: Json) -> Iterator[Json]:
        details = {name: error["error"][name] for name in ("code", "message")}
        yield {"type": "error", **details, "param": None, **error}
        yield {"type": "response.failed", "response": self._response(None) | {"status": "failed", "error": details}}

    def line(self, event: Json) -> str:
        return super().line(event | {"sequence_number": next(self._numbers)})

    def _progress(self) -> Iterator[Json]:
        names, self._is_created = ["in_progress"] if self._is_created else ["created", "in_progress"], True
        return ({"type": f"response.{name}", "response": self._response(None)} for name in names)

    def _response(self, finished: Finished | None) -> Json:
        is_cut = finished is not None and finished.reason != "stop"
        return self._head | {
            "status": "incomplete" if is_cut else "completed" if finished else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": [self._item(block) for block in self.blocks],
            "usage": finished and _usage(finished),
            **self._extras(finished),
        }

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block)}
        if not block.call:
            yield self._event("content_part.added", block, part=_part(block))

    def _added(self, block: Block, text: str) -> Iterator[Json]:
        if not block.call:
            yield self._event(f"{_EVENTS[block.kind]}.delta", block, delta=text)
        elif streamed := _STREAMED.get(self._callee(block.call).type):
            yield self._event(f"{streamed[0]}.delta", block, delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if not block.call:
            yield self._event(f"{_EVENTS[block.kind]}.done", block, text=block.text)
            yield self._event("content_part.done", block, part=_part(block))
        elif streamed := _STREAMED.get((callee := self._callee(block.call)).type):
            yield self._event(f"{streamed[0]}.done", block, name=callee.name, **{streamed[1]: block.text})
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _ending(self, finished: Finished) -> Iterator[Json]:
        response = self._response(finished)
        yield {"type": f"response.{response['status']}", "response": response}

    def _event(self, name: str, block: Block, /, **fields: object) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        place |= {} if block.call else {"content_index": 0}
        return {"type": f"response.{name}", **place, **fields} | ({"logprobs": []} if "output_text" in name else {})

    def _item(self, block: Block) -> Json:
        status = "in_progress" if block is self._open else "incomplete" if block.is_cut else "completed"
        item = {"id": self._id_of(block), "status": status}
        if call := block.call:
            return item | {"call_id": call.id} | _call(self._callee(call), block.text)
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._callee(block.call).type if block.call else block.kind]}_{self._id}{block.index}"

    def _callee(self, call: ToolCall) -> Callee:
        return self._callees.get(call.name) or Callee("function", None, call.name)


def _call(callee: Callee, text: str) -> Json:
    if callee.type == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": json.loads(text or "{}")}
    named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.type == "custom":
        return {"type": "custom_tool_call", **named, "input": text}
    return {"type": "function_call", **named, "arguments": text}


def _free_text(arguments: str) -> str:
    """A custom tool's input. If the model didn't give one string, the tool gets all the arguments to complain of."""
    given = json.loads(arguments)
    text = given.get(CUSTOM_INPUT, next(iter(given.values())) if len(given) == 1 else None)
    return text if isinstance(text, str) else arguments


def _part(block: Block) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finished.new_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": finished.prompt_tokens + finished.new_tokens,
    }

"""Random chat requests that the API allows, in which every text is a mark that can be looked for in the prompt."""

import itertools
import json
import random
import re
from types import SimpleNamespace

from spanwise.compat.processor_call import ProcessorCall
from spanwise.frontend.chat_renderer import ChatRenderer
from spanwise.frontend.repairs.probes import EFFORTS
from spanwise.protocol.requests import ChatCompletionRequest

NAMES = ("read", "mcp__files__list-all", "web.search", "a/b:c")
PARAMETERS = (
    {"type": "string", "description": "A path."},
    {"type": "string"},
    {},
    True,
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": {"type": "object", "properties": {"a": {"type": ["integer", "null"]}}}},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "object", "additionalProperties": True},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "string", "enum": ["a"], "default": None, "description": None},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "string"}, {"type": "integer"}], "default": 3},
    {"$ref": "#/$defs/node"},
)
_NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
_KINDS = ("user",) * 3 + ("call",) * 4 + ("assistant",) * 2 + ("system", "developer", "stray")


def renderer_for(tokenizer, in_parts=False):
    """With `in_parts`, the template gets its content as from a processor that takes pictures."""
    processor = SimpleNamespace(tokenizer=tokenizer, image_processor=None, chat_template=tokenizer.chat_template)
    processor.apply_chat_template = tokenizer.apply_chat_template
    return ChatRenderer(ProcessorCall(processor if in_parts else tokenizer, in_parts, "<image>"), None)


def render(renderer, body):
    request = ChatCompletionRequest.model_validate(body)
    messages = [message.to_message(str.encode) for message in request.messages]
    return renderer.render(messages, request.template_arguments | {"add_generation_prompt": True})


def marks_in(value):
    """Of everything but reasoning, which templates drop on purpose once it is old."""
    return {*re.findall(r"text\d+x", value if isinstance(value, str) else json.dumps(value))}


class Histories:
    def __init__(self, seed, has_pictures=False):
        self._chance, self._numbers, self._has_pictures = random.Random(seed), itertools.count(), has_pictures

    def request(self):
        chance = self._chance
        kinds = ["system"] * chance.randrange(2) + ["user"] * (chance.random() < 0.8)
        kinds += chance.choices(_KINDS, k=chance.randrange(1, 7))
        body = {"messages": [message for kind in kinds for message in self._turn(kind)]}
        if chance.random() < 0.8:
            body["tools"] = [*map(self._tool, chance.sample(NAMES, 2))]
        return body | ({"reasoning_effort": chance.choice(EFFORTS)} if chance.random() < 0.5 else {})

    def _mark(self, word="text"):
        return f"{word}{next(self._numbers)}x"

    def _content(self, may_show=False):
        if may_show and self._has_pictures and self._chance.random() < 0.3:
            picture = {"type": "image_url", "image_url": self._mark("picture")}
            return [picture, {"type": "text", "text": self._mark()}][: self._chance.randint(1, 2)]
        return "" if self._chance.random() < 0.1 else self._mark()

    def _turn(self, kind):
        chance = self._chance
        if kind == "stray":
            return [{"role": "tool", "tool_call_id": self._mark("id"), "content": self._content(True)}]
        if kind not in ("assistant", "call"):
            return [{"role": kind, "content": self._content(kind == "user")}]
        turn = {"role": "assistant", "reasoning_content": chance.choice([None, self._mark("thought")])}
        if kind == "assistant":
            return [turn | {"content": self._content()}]
        calls = [self._call() for _ in range(chance.choice([1, 1, 2, 3]))]
        answered = [call for call in chance.sample(calls, len(calls)) if chance.random() < 0.9]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": self._content(True)} for call in answered]
        return [turn | {"content": chance.choice([None, "", self._mark()]), "tool_calls": calls}, *results]

    def _call(self):
        chance, mark = self._chance, self._mark()
        odd = ["", "{}", "null", "3", f'["{mark}"]', f'"{mark}"', f'{{"path": "{mark}']
        arguments = chance.choice(odd) if chance.random() < 0.3 else json.dumps({"path": mark, "n": [1, None]})
        call_id = chance.choice([f"{next(self._numbers):09}", self._mark("toolu_01-AbCdEf"), self._mark("c"), ""])
        return {"id": call_id, "type": "function", "function": {"name": chance.choice(NAMES), "arguments": arguments}}

    def _tool(self, name):
        chance = self._chance
        properties = {f"p{n}": each for n, each in enumerate(chance.sample(PARAMETERS, chance.randrange(3)))}
        definitions = {"$defs": {"node": _NODE}} if "$ref" in json.dumps(properties) else {}
        whole = {"type": "object", "properties": properties, **definitions}
        parameters = chance.choice([{"parameters": each} for each in (whole, whole, whole, {}, None)] + [{}])
        description = chance.choice([{"description": self._mark()}] * 3 + [{"description": None}, {}])
        return {"type": "function", "function": {"name": name, **description, **parameters}}

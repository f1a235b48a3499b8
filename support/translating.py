"""Takes a request as far as the engine, and an answer back to its client, with no server."""

import json
import re

from spanwise.engine.events import Finished, ModelInfo, TokenDelta, ToolCall
from spanwise.protocol.data_urls import from_data_url
from spanwise.protocol.requests import API_DEFAULTS

FINISHED = Finished("stop", prompt_tokens=100, new_tokens=5, cached_tokens=80)


def engine_request(chat, max_images=0):
    model = ModelInfo("CPU", served_context=4096, max_images=max_images, has_template=True, takes_tools=True)
    return chat.engine_requests(model, API_DEFAULTS, from_data_url)[0]


def turns_of(body):
    """Each message as its role, its text, and then its calls' names and arguments."""
    return [
        (each.role, each.text, *(tuple(call["function"].values()) for call in each.extras.get("tool_calls", ())))
        for each in engine_request(body.as_chat()).prompt
    ]


def functions_of(body):
    return {tool["function"]["name"]: tool["function"] for tool in body.as_chat().offered_tools}


def calling(name, **arguments):
    return TokenDelta(call=ToolCall("call_1", name, json.dumps(arguments)))


def whole(body, *deltas):
    return body.formatter("model").whole([deltas], {0: FINISHED})


def streamed(formatter, *deltas):
    """The text of the stream, from its opening on."""
    events = [*formatter.opening(1, FINISHED.prompt_tokens)]
    events += [event for delta in (*deltas, FINISHED) for event in formatter.events(0, delta)]
    return "".join(map(formatter.line, events))


def events_in(text):
    return [json.loads(data) for data in re.findall(r"(?m)^data: (.*)$", text)]

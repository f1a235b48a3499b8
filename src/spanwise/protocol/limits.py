"""Refuses a request that is too large, for the server or for a model, before any work is spent on it."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from spanwise.engine.events import ModelInfo
from spanwise.findings import refusal

# The most that one request may have of each.
MAX_COUNTS = {
    "messages": 10_000,
    "content parts": 30_000,
    "tool calls": 10_000,
    "tools": 2_048,
    "prompts": 10_000,
    "logit_bias entries": 300_000,  # enough for a whole vocabulary
    "logit_bias entries in all its answers": 1_200_000,
    "allowed or stop token ids in all its answers": 1_200_000,
    "fields in one object": 10_000,
    "JSON values": 4_000_000,  # token ids come in millions
    "JSON values beside its prompt or input": 500_000,
    "JSON strings, arrays and objects": 500_000,  # which cost far more than numbers
}
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_NESTING = 64  # templates, pickle and pydantic all recurse
_CONTAINERS = (dict, list)


def check_count(what: str, count: int) -> None:
    if count > MAX_COUNTS[what]:
        message = f"the request has {count:,} {what}, and the limit is {MAX_COUNTS[what]:,}."
        raise refusal("usage", message, "send fewer, or split it into several requests")


def count_at(body: Any, path: str) -> int:
    """How many items a body has at a path through its lists, such as `messages.content`. It needn't be valid."""
    *outer, last = path.split(".")
    level = [body]
    for name in outer:
        lists = (each.get(name) for each in level if isinstance(each, dict))
        level = [item for items in lists if isinstance(items, list) for item in items]
    found = (each.get(last) for each in level if isinstance(each, dict))
    return sum(len(items) for items in found if isinstance(items, _CONTAINERS))


def check_json(texts: Iterable[str]) -> None:
    """Count the values of these JSON texts together, without parsing them. An object's keys count as strings."""
    costly = commas = 0
    for text in texts:
        unescaped = text.replace("\\\\", "").replace('\\"', "")
        costly += unescaped.count('"') // 2
        check_count("JSON strings, arrays and objects", costly)
        structure = "".join(unescaped.split('"')[::2])
        costly += structure.count("[") + structure.count("{")
        check_count("JSON strings, arrays and objects", costly)
        commas += structure.count(",")
        check_count("JSON values", commas + 1)


def check_length(texts: Sequence[str], model: ModelInfo, structured: Sequence[Any] = ()) -> None:
    """Refuse a prompt too long for the context under any tokenizer, without tokenizing it.

    `structured` is what the template gets beside the texts, such as tools.
    """
    context = model.served_context
    characters = sum(map(len, texts)) + sum(len(json.dumps(each, ensure_ascii=False)) for each in structured if each)
    if len(texts) > context or characters > _MAX_CHARACTERS_PER_TOKEN * context:
        size = f"{len(texts):,} messages" if len(texts) > context else f"{characters:,} characters"
        raise refusal("context-overflow", f"the prompt has {size}, and the context holds {context:,} tokens.")


def check_prompt(prompt: str | list[int], model: ModelInfo) -> None:
    """Likewise for a text or its tokens, of which the engine counts exactly what is let through here."""
    if isinstance(prompt, str):
        check_length([prompt], model)
    elif len(prompt) > _MAX_CHARACTERS_PER_TOKEN * (context := model.served_context):
        raise refusal(
            "context-overflow", f"the prompt takes {len(prompt):,} tokens, and the context holds {context:,}."
        )


def check_nesting(value: Any, name: str) -> int:
    """Returns how many values are nested in it."""
    level, count = [value] if isinstance(value, _CONTAINERS) else [], 0
    for _ in range(_MAX_NESTING + 1):
        if not level:
            return count
        count += sum(map(len, level))
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, _CONTAINERS)]
    raise refusal("usage", f"{name} is nested more than {_MAX_NESTING} levels deep.")


def check_images(urls: Sequence[str], model: ModelInfo) -> None:
    if urls and not model.max_images:
        raise refusal("image", f"this model takes no images, and the prompt has one: {urls[0].partition(',')[0][:200]}")
    if (count := len(urls)) > model.max_images:
        raise refusal("image", f"the prompt has {count} images, and the limit is {model.max_images}.", "raise --images")

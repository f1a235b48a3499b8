"""Reads a chat template from any file that a tokenizer or a processor saves one in, and gives it to another."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanwise.checkpoint.source import Source

_FILE, _NAMED = "chat_template.jinja", "additional_chat_templates"
_PROBE = "Question?"
_PICTURE, _TEXT = {"type": "image"}, {"type": "text", "text": _PROBE}
# Put before a template that takes each message's content only as text.
_JOIN_PARTS = (
    "{% set joined = namespace(turns=[], text='') %}{% for turn in messages %}"
    "{% if turn.content is string or not turn.content %}{% set joined.turns = joined.turns + [turn] %}{% else %}"
    "{% set joined.text = '' %}{% for part in turn.content %}"
    "{% set joined.text = joined.text + (PICTURE if 'image' in part.type else part.text) %}{% endfor %}"
    "{% set joined.turns = joined.turns + [dict(turn, content=joined.text)] %}{% endif %}{% endfor %}"
    "{% set messages = joined.turns %}{{ '' }}"
)
# Put before one that takes it only as a list of parts.
_SPLIT_TEXT = (
    "{% set split = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] %}"
    "{% set split.turns = split.turns + [dict(turn, content=parts) if turn.content is string else turn] %}{% endfor %}"
    "{% set messages = split.turns %}{{ '' }}"
)

ChatTemplate = str | dict[str, str]  # one, or several by name


def read_chat_template(source: Source, for_processor: bool) -> ChatTemplate | None:
    """Where several files have one, that which transformers' processors, or else its tokenizers, would take."""
    of_processor = _field(source, "processor_config.json") or _field(source, "chat_template.json")
    of_tokenizer = _in_own_files(source) or _field(source, "tokenizer_config.json")
    return (of_processor or of_tokenizer) if for_processor else (of_tokenizer or of_processor)


def settle_chat_template(source: Source, for_processor: bool, is_expected: bool) -> None:
    """Make sure that the Hub's cache doesn't lack a template that the repository has."""
    if not read_chat_template(source, for_processor):
        source.settle(_FILE, is_expected)


def set_chat_template(processor: Any, template: ChatTemplate) -> None:
    """A tokenizer is given each message as text, and a processor as parts. A template for the other is adapted.

    One that was written for text gets a picture as the model's own template marks it.
    """
    tokenizer = processor.tokenizer if hasattr(processor, "image_processor") else processor
    text, parts, shown = (_rendered(tokenizer, template, each) for each in (_PROBE, [_TEXT], [_PICTURE, _TEXT]))
    tokenizer.chat_template = _after(_SPLIT_TEXT, template) if _PROBE in parts and _PROBE not in text else template
    if tokenizer is processor:
        return
    writes_pictures = shown != parts and repr(_PICTURE) not in shown and json.dumps(_PICTURE) not in shown
    if writes_pictures or _PROBE not in text:
        processor.chat_template = template
    elif own := processor.chat_template:
        shown, parts = (_rendered(tokenizer, own, each) for each in ([_PICTURE, _TEXT], [_TEXT]))
        same = next((at for at, pair in enumerate(zip(shown, parts, strict=False)) if pair[0] != pair[1]), len(parts))
        picture = shown[same:].partition(_PROBE)[0]
        processor.chat_template = _after(_JOIN_PARTS.replace("PICTURE", json.dumps(picture)), template)


def _after(start: str, template: ChatTemplate) -> ChatTemplate:
    return start + template if isinstance(template, str) else {name: start + each for name, each in template.items()}


def _rendered(tokenizer: Any, template: ChatTemplate, content: object) -> str:
    with suppress(Exception):  # a template is a program, and can raise anything
        chosen = template if isinstance(template, str) else template["default"]
        turns = [{"role": "user", "content": content}]
        return str(tokenizer.apply_chat_template(turns, chat_template=chosen, tokenize=False))
    return ""


def _field(source: Source, filename: str) -> Any:
    found = (source.json(filename) or {}).get("chat_template")
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def _in_own_files(source: Source) -> ChatTemplate:
    named = source.within(_NAMED)
    paths = {Path(name).stem: named.file(name) for name in sorted(named.filenames) if name.endswith(".jinja")}
    paths["default"] = source.file(_FILE)
    templates = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
    return templates["default"] if list(templates) == ["default"] else templates

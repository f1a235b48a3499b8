"""Rewrites JSON schemas for their place in a grammar, and for what llguidance can take."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from spanwise.engine.request import Tool
from spanwise.frontend.output.parameters import ANNOTATIONS, choices_of, resolved, target_of

OBJECT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("$defs", "definitions", "$schema", "$id", *ANNOTATIONS),
}
_EXACT = 2**53 - 1  # llguidance has every number as a float
_LARGEST = {"maximum": _EXACT, "exclusiveMaximum": _EXACT, "maxLength": 2**31 - 1, "maxItems": 2**31 - 1}
_SMALLEST = {"minimum": -_EXACT, "exclusiveMinimum": -_EXACT}
_LIMITS = {*_LARGEST, *_SMALLEST, "minLength", "multipleOf", "pattern", "format"}


def arguments_of(tool: Tool) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    schema = {"type": "object", **resolved(tool.parameters)}
    if schema["type"] != "object":
        raise ValueError("a tool's parameters must have the type object")
    lists_some = "properties" in schema or not tool.parameters
    lists_all = schema.keys() <= OBJECT_KEYWORDS and {*schema.get("required", ())} <= {*schema.get("properties", ())}
    return {"additionalProperties": False} | schema if lists_some and lists_all else schema


def argument_of(arguments: Mapping[str, Any], key: str) -> Any:
    """One parameter's schema, with whatever it refers to."""
    schema = arguments.get("properties", {}).get(key, {})
    if '"$ref"' not in json.dumps(schema):
        return {} if schema is True else schema
    pointer = quote(key.replace("~", "~0").replace("/", "~1"))
    return {"$ref": f"#/$defs/tool/properties/{pointer}", "$defs": {"tool": moved(arguments, "/$defs/tool")}}


def moved(schema: Mapping[str, Any], pointer: str) -> Any:
    """A schema that is to lie at this place within another, with its references following it."""
    text = json.dumps({name: value for name, value in schema.items() if name != "$id"})
    return json.loads(re.sub(r'"\$ref": "#(?=[/"])', lambda match: match[0] + pointer, text))


def without_limits(schema: Mapping[str, Any]) -> dict[str, Any]:
    """With its structure and its types, but no limits on numbers and strings."""

    def rewritten(part: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in part.items() if name not in _LIMITS or isinstance(value, dict)}

    return json.loads(json.dumps(schema), object_hook=rewritten)


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Without common idioms that llguidance refuses. Whatever the result allows, the schema does too."""
    return json.loads(json.dumps(schema), object_hook=lambda part: _with_tag_required(_narrowed(part), schema))


def _narrowed(part: dict[str, Any]) -> dict[str, Any]:
    if any(isinstance(each, int) and abs(each) > _EXACT for each in choices_of(part)):
        raise ValueError(f"a listed number beyond {_EXACT} would be rounded")
    if part.get("propertyNames") == {"type": "string"}:
        del part["propertyNames"]
    for bounds, nearer in ((_LARGEST, min), (_SMALLEST, max)):
        part |= {name: nearer(part[name], bounds[name]) for name in bounds if isinstance(part.get(name), int | float)}
    return part


def _with_tag_required(part: dict[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """`anyOf` for a `oneOf` whose objects a tag tells apart. Behind references, llguidance can't see that."""
    if not isinstance(arms := part.get("oneOf"), list) or "anyOf" in part:
        return part
    objects = [target_of(arm["$ref"], root) if isinstance(arm, dict) and "$ref" in arm else arm for arm in arms]
    if (tag := _tag_of(objects)) is None:
        return part
    pairs = zip(part.pop("oneOf"), objects, strict=True)
    tagged = [arm if tag in each.get("required", ()) else {"allOf": [arm, {"required": [tag]}]} for arm, each in pairs]
    return part | {"anyOf": tagged}


def _tag_of(objects: list[Any]) -> str | None:
    """A property that has other strings for its values in each of them."""
    if not objects or not all(isinstance(each, dict) and each.get("type") == "object" for each in objects):
        return None
    for name in objects[0].get("properties", ()):
        choices = [choices_of(each.get("properties", {}).get(name)) for each in objects]
        values = [value for some in choices for value in some]
        if all(choices) and all(isinstance(value, str) for value in values) and len({*values}) == len(values):
            return name
    return None

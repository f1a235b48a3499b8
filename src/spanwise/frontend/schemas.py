"""JSON schemas: the types of a tool's parameters, and the rewrites that a grammar needs."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from spanwise.engine.request import Tool

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "nullable", "$comment"})
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_TYPES = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Parameter:
    def __init__(self, name: str, parameters: Mapping[str, Any]) -> None:
        """`parameters` is the tool's schema. Nobody has checked that it is a valid one."""
        properties = resolved(parameters).get("properties")
        schema = properties.get(name, {}) if isinstance(properties, dict) else {}
        options = _options(schema, parameters)
        self.types = {each for option in options for each in _types_of(option)}
        is_plain = all(option.keys() <= {"type", "enum", "const", *ANNOTATIONS} for option in options)
        # Whether its values are written as they are. All others are written as JSON.
        self.is_text = is_plain and self.types - {"null"} == {"string"} and all(map(_types_of, options))
        choices = [[None] if _types_of(option) == {"null"} else choices_of(option) for option in options]
        self.choices = [each for some in choices for each in some] if all(choices) else None

    def parse(self, written: str, is_enforced: bool) -> Any:
        try:
            value = json.loads(_PYTHON_LITERALS.get(written.strip(), written), parse_constant=int)  # NaN is no JSON
        except (ValueError, RecursionError):
            return written
        if isinstance(value, str):  # its quotes are part of it, unless the grammar has put them there
            return value if is_enforced and not self.is_text else written
        return written if "string" in self.types and not self.types & _TYPES[type(value)] else value


def resolved(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool's schema without a reference at its top, where pydantic puts one for a model that contains itself."""
    if "$ref" in parameters and isinstance(target := target_of(parameters["$ref"], parameters), dict) and target:
        return {name: value for name, value in parameters.items() if name != "$ref"} | target
    return parameters


def _options(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemas that a value may fit, without unions and references."""
    found, pending, seen = [], [schema], set()
    while pending:
        if not isinstance(option := pending.pop(), dict) or id(option) in seen:
            continue
        seen.add(id(option))
        inner = option.get("anyOf") or option.get("oneOf") or option.get("allOf")
        inner = [target_of(option["$ref"], root)] if "$ref" in option else inner
        if isinstance(inner, list):
            pending += inner
        if not isinstance(inner, list) or len(option.keys() - ANNOTATIONS) > 1 or ("allOf" in option and inner[1:]):
            found.append(option)  # it says more than its inner schemas do
    return found


def target_of(reference: Any, root: Any) -> Any:
    with suppress(LookupError, TypeError):
        for key in str(reference).split("/")[1:]:
            root = root[key]
        return root
    return {}


def choices_of(option: Any) -> list[Any]:
    """The values that a schema lists, if any."""
    option = option if isinstance(option, dict) else {}
    choices = [option["const"]] if "const" in option else option.get("enum")
    return choices if isinstance(choices, list) else []


def _types_of(option: dict[str, Any]) -> set[str]:
    if declared := option.get("type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    return {each for choice in choices_of(option) for each in _TYPES[type(choice)]}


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

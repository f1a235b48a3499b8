"""A tool's parameters in the formats that write strings without quotes, where only the schema tells "1" from 1."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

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

"""The parameters that say what form an answer must have."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from spanwise.engine.request import Grammar, OutputSpec, Tool
from spanwise.protocol.body import UnsupportedParameter
from spanwise.protocol.limits import check_nesting
from spanwise.utils.units import KiB, format_size

MAX_SCHEMA = 128 * KiB  # as JSON without spaces. The tools' schemas count together


class JsonSchema(BaseModel):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as its name, which a response repeats

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")  # as llama.cpp's clients and the other APIs have it

    @model_validator(mode="after")
    def _needs_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        given = self.json_schema.value if self.json_schema else self.value
        return None if self.type == "text" else {"type": "object"} if given is None else given


class StructuredOutputs(BaseModel):
    """vLLM's form of a constraint on the answer's text."""

    model_config = ConfigDict(extra="forbid")

    value: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Annotated[str, Field(max_length=MAX_SCHEMA)] | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: Annotated[str, Field(max_length=MAX_SCHEMA)] | None = None
    disable_any_whitespace: bool | None = None  # JSON is always compact
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    @field_validator("value", mode="before")
    @classmethod
    def _parsed(cls, schema: Any) -> Any:
        if not isinstance(schema, str):
            return schema
        if len(schema) > 4 * MAX_SCHEMA:  # with room for indentation
            raise ValueError(f"the limit of a schema is {format_size(MAX_SCHEMA)}")
        try:
            parsed = json.loads(schema) if schema else None
        except (ValueError, RecursionError) as error:
            raise ValueError("it isn't valid JSON") from error
        check_nesting(parsed, "the schema")
        return parsed

    @property
    def specs(self) -> list[OutputSpec]:
        """One for each constraint that it has."""
        schemas = self.value, {"type": "object"} if self.json_object else None
        grammars = (
            self.regex and Grammar("regex", (self.regex,)),
            self.choice and Grammar("choice", tuple(self.choice)),
            self.grammar and Grammar("gbnf", (self.grammar,)),
        )
        specs = [OutputSpec(schema) for schema in schemas if schema is not None]
        return specs + [OutputSpec(grammar=grammar) for grammar in grammars if grammar]


def text_spec(response_format: ResponseFormat | None, structured: StructuredOutputs | None) -> OutputSpec:
    """The one constraint that these put on the answer's text, if any."""
    specs = structured.specs if structured else []
    if response_format and response_format.required_schema is not None:
        specs.append(OutputSpec(response_format.required_schema))
    if any(spec != specs[0] for spec in specs):
        why = "has more than one of a schema, a grammar, a regex and a choice, counting response_format"
        raise UnsupportedParameter("structured_outputs", why)
    return specs[0] if specs else OutputSpec()


class Named(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: Named


ToolChoice = Literal["auto", "none", "required"] | NamedChoice


def chosen_tools(offered: Sequence[Mapping[str, Any]], choice: ToolChoice | None) -> tuple[Tool, ...]:
    """The functions that may be called. A template may know of other kinds of tool, which are left to it."""
    functions = [each["function"] for each in offered if isinstance(each.get("function"), dict)]
    tools = {each["name"]: _tool(each) for each in functions if isinstance(each.get("name"), str)}
    if isinstance(choice, NamedChoice):
        if (name := choice.function.name) not in tools:
            raise UnsupportedParameter("tool_choice", f"names {name[:100]}, which isn't among the tools")
        return (tools[name],)
    if choice == "required" and not tools:
        raise UnsupportedParameter("tool_choice", "requires a call, but there is no function among the tools")
    return tuple(tools.values())


def check_size(spec: OutputSpec) -> None:
    """Tools count only if they become a grammar."""
    schemas: dict[str, Any] = {"response_format": spec.schema, "tools": [tool.parameters for tool in spec.tools]}
    if spec.grammar and spec.grammar.syntax == "choice":
        schemas["structured_outputs"] = list(spec.grammar.alternatives)
    for name, schema in schemas.items() if spec.is_constrained else ():
        if (size := len(json.dumps(schema, separators=(",", ":")))) > MAX_SCHEMA:
            limit = format_size(MAX_SCHEMA)
            raise UnsupportedParameter(name, f"has {size:,} bytes of schema, and the limit is {limit}")


def _tool(function: Mapping[str, Any]) -> Tool:
    parameters = function.get("parameters")
    return Tool(function["name"], parameters if isinstance(parameters, dict) else {}, function.get("strict") is True)

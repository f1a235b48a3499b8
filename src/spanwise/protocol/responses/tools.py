"""The tools of a Responses request. A chat template knows only a flat list of functions, so each becomes one."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Tag

from spanwise.protocol.formatters.base import Json
from spanwise.protocol.formatters.responses import CUSTOM_INPUT, Callee
from spanwise.protocol.limits import check_count
from spanwise.protocol.translation import function_tool, paragraphs

SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_FREEFORM = {"type": "string", "description": "The tool's whole input, as plain text."}

Key = tuple[str | None, str]  # a tool's namespace and its name


class _Repeated(BaseModel):
    model_config = ConfigDict(extra="allow")  # a response repeats all of a tool's fields


class Function(_Repeated):
    """Also a `tool_search` that the client runs."""

    type: Literal["function", "tool_search"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def for_chat(self, name: str, preface: str | None) -> Json:
        return function_tool(name, paragraphs(preface, self.description), self.parameters, self.strict)


class Search(Function):
    name: str = SEARCH


class InputFormat(_Repeated):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class Custom(_Repeated):
    """Its input is free text, which becomes a function's one argument."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None

    @property
    def grammar(self) -> str | None:
        if self.format is None or not self.format.definition:
            return None
        return f"The input follows this {self.format.syntax} grammar:\n{self.format.definition}"

    def for_chat(self, name: str, preface: str | None) -> Json:
        usage = f"Give that input as the string `{CUSTOM_INPUT}`, this function's one argument."
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: _FREEFORM}, "required": [CUSTOM_INPUT]}
        return function_tool(name, paragraphs(preface, self.description, self.grammar, usage), parameters, None)


class Namespace(_Repeated):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list["Tool"]


class Unusable(_Repeated):
    """The provider runs it, or only the provider's models know how to call it."""

    type: str


def _class_of(tool: Any) -> str:
    match tool:
        case BaseModel():
            return type(tool).__name__
        case {"type": "function" | "custom" | "namespace" as kind}:
            return kind.capitalize()
        case {"type": "tool_search", "execution": "client"}:
            return "Search"
    return "Unusable"


Tool = Annotated[
    Annotated[Function, Tag("Function")]
    | Annotated[Search, Tag("Search")]
    | Annotated[Custom, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[Unusable, Tag("Unusable")],
    Discriminator(_class_of),
]


class Toolbox:
    """The functions that the model is offered, under names that tell equal ones in two namespaces apart."""

    def __init__(self, declared: Iterable[Tool], found: Iterable[Tool]) -> None:
        """`found` came from the client's searches. Where it can search, a deferred tool waits to be among those."""
        self.unusable: list[str] = []  # the other tools' types
        self._prefaces: dict[str | None, str] = {}
        tools = dict(self._flattened(declared))
        if any(isinstance(tool, Search) for tool in tools.values()):
            tools = {key: tool for key, tool in tools.items() if not tool.defer_loading}
        self._tools = tools | dict(self._flattened(found))
        check_count("tools", len(self._tools))
        self._names: dict[Key, str] = {}
        self.callees: dict[str, Callee] = {}  # by the name that the model calls
        for key in sorted(self._tools, key=lambda key: key[0] is not None):  # one with no namespace keeps its name
            numbered = (f"{_joined(*key)}_{number}" for number in itertools.count(2))
            name = next(each for each in itertools.chain([_joined(*key)], numbered) if each not in self.callees)
            self._names[key], self.callees[name] = name, Callee(self._tools[key].type, *key)

    def name_of(self, namespace: str | None, name: str) -> str:
        """As the model knows it. A call in the history may be of a tool that is no longer offered."""
        return self._names.get((namespace, name)) or _joined(namespace, name)

    def names_in(self, tools: Iterable[Tool]) -> list[str]:
        return [self.name_of(*key) for key in Toolbox((), tools)._tools]

    @property
    def with_grammars(self) -> list[str]:
        return [self._names[key] for key, tool in self._tools.items() if isinstance(tool, Custom) and tool.grammar]

    def for_chat(self) -> list[Json]:
        """A namespace's description goes before that of its first tool."""
        prefaces = dict(self._prefaces)
        return [tool.for_chat(self._names[key], prefaces.pop(key[0], None)) for key, tool in self._tools.items()]

    def _flattened(
        self, tools: Iterable[Tool], namespace: str | None = None
    ) -> Iterator[tuple[Key, Function | Custom]]:
        for tool in tools:
            if isinstance(tool, Namespace):
                if tool.description:
                    self._prefaces[tool.name] = f"About the group of tools {tool.name}: {tool.description}"
                yield from self._flattened(tool.tools, tool.name)
            elif isinstance(tool, Unusable):
                self.unusable.append(tool.type)
            else:
                yield (namespace, tool.name), tool


def _joined(namespace: str | None, name: str) -> str:
    """With underscores, since some formats of calls end a name at a dot."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace and namespace != _DEFAULT_NAMESPACE else name

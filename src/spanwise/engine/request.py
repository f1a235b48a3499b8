"""What is sent to the engine. Nothing here imports torch."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from spanwise.config import SamplingParams
from spanwise.findings import Finding

Role = Literal["system", "user", "assistant", "tool"]
# How a conversation's prompt ends: with the opening of an answer, within its last message, or after that.
Ending = Literal["open", "continue", "closed"]
_LARGE = 2**16  # characters or bytes


@dataclass(frozen=True)
class Media:
    """A part of a message that isn't text."""

    kind: Literal["image"]  # as chat templates name it
    data: bytes = field(repr=False)  # the contents of its file


Part = str | Media


def joined_parts(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """Texts with no media between them become one."""
    joined: list[Part] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = [*group]
        joined += [separator.join(map(str, run))] if is_text else run
    return tuple(joined)


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[Part, ...]  # in the order in which the model gets them
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as tool_calls

    @classmethod
    def of(cls, role: Role, text: str, images: Iterable[bytes] = ()) -> "Message":
        """A message whose pictures come before its text."""
        return cls(role, (*(Media("image", image) for image in images), text))

    def with_extras(self, **extras: Any) -> "Message":
        return replace(self, extras={**self.extras, **extras})

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(part for part in self.parts if isinstance(part, Media))

    @property
    def images(self) -> tuple[bytes, ...]:
        """The files of its pictures."""
        return tuple(each.data for each in self.media if each.kind == "image")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Grammar:
    """What an answer's text must match, where that isn't JSON."""

    syntax: Literal["gbnf", "regex", "choice"]
    alternatives: tuple[str, ...]  # several only for a choice


@dataclass(frozen=True)
class OutputSpec:
    """The form that an answer must have, and the parts that it is split into."""

    schema: Mapping[str, Any] | None = None  # of the answer's text, which is then JSON
    tools: tuple[Tool, ...] = ()  # those that may be called
    needs_call: bool = False
    parallel_calls: bool = True
    separates_reasoning: bool | None = None  # None: if the model is known to reason. False puts it in <think> tags
    grammar: Grammar | None = None  # in place of a schema

    @property
    def constrains_text(self) -> bool:
        return self.schema is not None or self.grammar is not None

    @property
    def is_constrained(self) -> bool:
        return self.constrains_text or any(map(self.enforces, self.tools))

    def enforces(self, tool: Tool) -> bool:
        """Whether a call's arguments are held to their schema."""
        return self.needs_call or tool.strict


@dataclass(frozen=True)
class Request:
    """One answer to generate."""

    prompt: tuple[Message, ...] | str | list[int]  # a conversation, or text or token ids to go on from
    sampling: SamplingParams
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # such as `tools`
    drops_old_turns: bool = False  # if the context is full, drop the oldest turns instead of refusing
    output: OutputSpec = OutputSpec()
    ending: Ending = "open"
    add_special_tokens: bool = True  # the tokenizer's own, such as BOS, around a text
    parse_special: bool = True  # a text may spell special tokens. A conversation never does
    echo: bool = False  # send the prompt before the answer, with its log probabilities if the answer's are wanted
    prefill_only: bool = False  # the answer has no tokens
    cache_salt: str = ""  # the prefix cache is shared only among requests with the same salt
    reports_progress: bool = False  # each part of the answer has the counts and times so far
    notes: tuple[Finding, ...] = ()  # on what the front end left out of the prompt, sent back with the engine's own
    context: int | None = None  # a limit below the engine's own served context

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, tuple)

    @property
    def extras_as_written(self) -> str:
        """What a template gets beside the texts. Unlike `==`, it tells 1 from true, and orders of keys apart."""
        messages = self.prompt if isinstance(self.prompt, tuple) else ()
        return repr((self.template_arguments, [message.extras for message in messages]))

    @cached_property
    def is_large(self) -> bool:
        """Whether others would notice the time that its prompt takes to render and tokenize."""
        if not isinstance(self.prompt, tuple):
            return len(self.prompt) > _LARGE
        size = sum(len(part if isinstance(part, str) else part.data) for each in self.prompt for part in each.parts)
        return size + len(self.extras_as_written) > _LARGE


@dataclass(frozen=True)
class PoolingRequest:
    """Inputs for an embedding model or a reranker: texts, token ids, or pairs of a query and a document."""

    inputs: tuple[str | tuple[int, ...] | tuple[str, str], ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    context: int | None = None  # as in a `Request`


@dataclass(frozen=True)
class TokenizerRequest:
    """Asks for a prompt's tokens, and for their text if they are given as ids. No model runs."""

    prompt: Request

    @property
    def is_large(self) -> bool:
        return self.prompt.is_large


AnyRequest = Request | PoolingRequest | TokenizerRequest


def within_context(request: AnyRequest, context: int | None) -> AnyRequest:
    """The request as an engine with this served context would treat it, so that a roomier replica answers alike."""
    if isinstance(request, TokenizerRequest):
        return TokenizerRequest(replace(request.prompt, context=context))
    return replace(request, context=context)

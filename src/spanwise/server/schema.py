"""The requests of OpenAI's API, as far as Spanwise honours them. Anything else is refused by name."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from spanwise.engine.messages import Message, Sampling
from spanwise.findings import refusal

MOST_CHOICES = 16


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high"] | None = None  # a hint: each model has its own way with pictures


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # the older spelling of one call, which Dify sends back

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""

    @property
    def image_urls(self) -> list[str]:
        parts = [part.image_url for part in self.content or () if isinstance(part, ImagePart)]
        return [part if isinstance(part, str) else part.url for part in parts]

    def with_images(self, images: Iterable[bytes]) -> Message:
        """As the engine takes it."""
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.text, tuple(images), self._extras())

    def _extras(self) -> dict[str, Any]:
        """Templates take a call's arguments as an object, where the API has them as JSON text."""
        extras = self.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True)
        if self.function_call and not self.tool_calls:
            extras["tool_calls"] = [ToolCall(id=self.function_call.name, function=self.function_call).model_dump()]
        for call in extras.get("tool_calls", ()):
            with suppress(ValueError, TypeError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return {name: value for name, value in extras.items() if value}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Completion(BaseModel):
    """What both kinds of request have."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Parameters that Spanwise doesn't have, with the values that ask for nothing.
    IDLE: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "modalities": (["text"],),
        "parallel_tool_calls": (True,),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "suffix": ("",),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: (
        Annotated[str, Field(max_length=256)]
        | Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)]
        | None
    ) = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> "Completion":
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in self.IDLE.get(name, ()):
                raise UnsupportedParameter(name)
        return self

    def sampling(self, choice: int, max_new_tokens: int | None, logprobs: int | None) -> Sampling:
        seed = None if self.seed is None else (self.seed + choice) % 2**63
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        top_k = None if self.top_k is None else max(self.top_k, 0)
        penalties = self.presence_penalty or 0, self.frequency_penalty or 0
        shaping = self.temperature, self.top_p, top_k, self.min_p, self.repetition_penalty
        return Sampling(max_new_tokens, *shaping, seed, stop, *penalties, self.logit_bias or {}, logprobs)


class UnsupportedParameter(Exception):
    def __init__(self, name: str, why: str = "isn't supported") -> None:
        self.name, self.findings = name, refusal("usage", f"the parameter {name} {why}.").findings


class Thinking(BaseModel):
    type: Literal["enabled", "disabled"]


class ChatCompletion(Completion):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None  # this and the next are how Dify's providers spell that argument
    thinking: bool | Thinking | None = None

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = self.thinking.type == "enabled" if isinstance(self.thinking, Thinking) else self.thinking
        thinking = thinking if self.enable_thinking is None else self.enable_thinking
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        return switches | (self.chat_template_kwargs or {})


class TextCompletion(Completion):
    prompt: str | Annotated[list[str], Field(min_length=1)]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)

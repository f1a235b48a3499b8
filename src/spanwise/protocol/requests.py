"""The requests of OpenAI's API, as far as Spanwise honours them. Anything else is refused by name."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from spanwise.config import SAMPLING_OPTIONS, SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.engine.request import Request
from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.fields import field_type
from spanwise.protocol.formatters import ChatFormatter, ResponseFormatter, TextFormatter
from spanwise.protocol.limits import check_images, check_length, check_nesting
from spanwise.protocol.messages import ChatMessage

MAX_CHOICES = 16
API_DEFAULTS = SamplingParams(max_new_tokens=None)  # an answer may fill the context

_StopString = Annotated[str, Field(max_length=256)]
_NOT_SCALARS = {
    "stop": _StopString | Annotated[list[_StopString], Field(max_length=16)],
    "logit_bias": dict[int, Annotated[float, Field(ge=-100, le=100)]],
}
_TYPES: dict[str, Any] = {
    name: _NOT_SCALARS.get(name, field_type(option)) | None for name, option in SAMPLING_OPTIONS.items()
}
# Each kind of request has its own names for these two. The other sampling settings are fields under their own names.
MaxTokens: Any = _TYPES.pop("max_new_tokens")
Alternatives: Any = _TYPES.pop("logprobs")
_FIELDS: dict[str, Any] = {name: (kind, None) for name, kind in _TYPES.items()}
SamplingFields: Any = create_model("SamplingFields", **_FIELDS)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(SamplingFields):
    """The fields that chat and text completions share."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Unsupported parameters, with the values at which they ask for nothing and so are accepted.
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {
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
    max_tokens: MaxTokens = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_deep_nesting(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, dict) else ():
            check_nesting(value, name[:100])
        return given

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "CompletionRequest":
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in self.NEUTRAL_VALUES.get(name, ()):
                raise UnsupportedParameter(name)
        return self

    def sampling_params(self, defaults: SamplingParams) -> list[SamplingParams]:
        """The settings of each of the `n` choices, which differ in their seeds."""
        given = {name: getattr(self, name) for name in _FIELDS} | self._renamed_settings()
        given = {name: value for name, value in given.items() if value is not None}
        if given.get("top_k") == -1:  # how vLLM's clients say that there is no limit
            given["top_k"] = 0
        if "stop" in given:
            given["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        first = replace(defaults, **given)
        seeds = [None if first.seed is None else (first.seed + choice) % 2**63 for choice in range(self.n or 1)]
        return [replace(first, seed=seed) for seed in seeds]

    @abstractmethod
    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        """Check this request against a model, and make an engine request for each choice of each prompt."""

    @abstractmethod
    def formatter(self) -> ResponseFormatter: ...

    @abstractmethod
    def _renamed_settings(self) -> dict[str, Any]:
        """`max_new_tokens` and `logprobs`, from this kind of request's fields."""


class UnsupportedParameter(SpanwiseError):
    def __init__(self, name: str, why: str = "isn't supported") -> None:
        super().__init__(Finding("usage", f"the parameter {name} {why}."))
        self.name = name


class Thinking(BaseModel):
    type: Literal["enabled", "disabled"]


class ChatCompletionRequest(CompletionRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: MaxTokens = None
    logprobs: bool | None = None
    top_logprobs: Alternatives = None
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
        tools = {"tools": self.offered_tools} if self.offered_tools else {}
        return switches | (self.chat_template_kwargs or {}) | tools

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tools and self.tool_choice != "none" else []

    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        if self.offered_tools and not model.takes_tools:
            raise UnsupportedParameter("tools", "can't be honoured: this model's chat template has no tools")
        if self.top_logprobs and not self.logprobs:
            raise UnsupportedParameter("top_logprobs", "needs logprobs to be true")
        texts = [message.text for message in self.messages]
        check_length(texts, model)  # before any work on each message
        check_length(texts, model, [self.template_arguments, *(message.extras for message in self.messages)])
        check_images([url for message in self.messages for url in message.image_urls], model)
        messages = tuple(message.to_message(load_image) for message in self.messages)
        return [Request(messages, sampling, self.template_arguments) for sampling in self.sampling_params(defaults)]

    def formatter(self) -> ResponseFormatter:
        return ChatFormatter(self.offered_tools)

    def _renamed_settings(self) -> dict[str, Any]:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"max_new_tokens": self.max_completion_tokens or self.max_tokens, "logprobs": logprobs}


class TextCompletionRequest(CompletionRequest):
    prompt: str | Annotated[list[str], Field(min_length=1)]
    max_tokens: MaxTokens = 16
    logprobs: Alternatives = None

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        check_length([max(self.prompts, key=len)], model)
        samplings = self.sampling_params(defaults)
        return [Request(prompt, sampling) for prompt in self.prompts for sampling in samplings]

    def formatter(self) -> ResponseFormatter:
        return TextFormatter()

    def _renamed_settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_tokens, "logprobs": self.logprobs}

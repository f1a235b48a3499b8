"""The requests of OpenAI's API, as far as Spanwise honours them. Anything else is refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from spanwise.config import SAMPLING_OPTIONS, SamplingParams
from spanwise.findings import refusal
from spanwise.protocol.fields import field_type
from spanwise.protocol.messages import ChatMessage

MAX_CHOICES = 16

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

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "CompletionRequest":
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in self.NEUTRAL_VALUES.get(name, ()):
                raise UnsupportedParameter(name)
        return self

    def sampling_params(self, choice: int, max_new_tokens: int | None, logprobs: int | None) -> SamplingParams:
        """For one of the `n` choices, each of which has its own seed."""
        given = {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}
        if "seed" in given:
            given["seed"] = (given["seed"] + choice) % 2**63
        if "top_k" in given:
            given["top_k"] = max(given["top_k"], 0)  # vLLM's clients send -1 for no limit
        if "stop" in given:
            given["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return SamplingParams(max_new_tokens=max_new_tokens, logprobs=logprobs, **given)


class UnsupportedParameter(Exception):
    def __init__(self, name: str, why: str = "isn't supported") -> None:
        self.name, self.findings = name, refusal("usage", f"the parameter {name} {why}.").findings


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
        return switches | (self.chat_template_kwargs or {})


class TextCompletionRequest(CompletionRequest):
    prompt: str | Annotated[list[str], Field(min_length=1)]
    max_tokens: MaxTokens = 16
    logprobs: Alternatives = None

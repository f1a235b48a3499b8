"""OpenAI's chat and text completions, with vLLM's additions. `spellings.py` and `neutral.py` have the other names."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, StrictInt, create_model, field_validator

from spanwise.config import SAMPLING_OPTIONS, SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.engine.request import Ending, OutputSpec, Request
from spanwise.findings import refusal
from spanwise.protocol import neutral, spellings
from spanwise.protocol.attachments import readable
from spanwise.protocol.body import Body, UnsupportedParameter
from spanwise.protocol.fields import field_type
from spanwise.protocol.formatters.completions import ChatFormatter, CompletionFormatter, TextFormatter
from spanwise.protocol.limits import check_count, check_images, check_json, check_length, check_prompt
from spanwise.protocol.messages import ChatMessage
from spanwise.protocol.output_specs import (
    NamedChoice,
    ResponseFormat,
    StructuredOutputs,
    ToolChoice,
    check_size,
    chosen_tools,
    text_spec,
)

MAX_CHOICES = 16
API_DEFAULTS = SamplingParams(max_new_tokens=None)  # an answer may fill the context
_TEXT_TOKENS = 16  # OpenAI's default for a text completion

_StopString = Annotated[str, Field(max_length=256)]
StopStrings = Annotated[list[_StopString], Field(max_length=16, fail_fast=True)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_NOT_SCALARS = {
    "stop": _StopString | StopStrings,
    "logit_bias": Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)],
    "stop_token_ids": TokenIds,
    "allowed_token_ids": TokenIds,
}
_TYPES: dict[str, Any] = {
    name: _NOT_SCALARS.get(name, field_type(option)) | None for name, option in SAMPLING_OPTIONS.items()
}
# Each kind of request has its own names for these two. The other sampling settings are fields under their own names.
MaxTokens: Any = _TYPES.pop("max_new_tokens")
Alternatives: Any = _TYPES.pop("logprobs")
_FIELDS: dict[str, Any] = {name: (kind, None) for name, kind in _TYPES.items()}
SamplingFields: Any = create_model("SamplingFields", __base__=Body, **_FIELDS)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(SamplingFields):
    """The fields that chat and text completions share."""

    max_tokens: MaxTokens = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    timings_per_token: bool | None = None
    cache_salt: CacheSalt | None = None

    def _asks_for_nothing(self, name: str, value: Any) -> bool:
        return super()._asks_for_nothing(name, value) or neutral.asks_for_nothing(name, value, self)

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @abstractmethod
    def formatter(self, model: str) -> CompletionFormatter: ...

    def output_spec(self) -> OutputSpec:
        return text_spec(self.response_format, self.structured_outputs)

    def sampling_params(self, defaults: SamplingParams) -> list[SamplingParams]:
        """The settings of each of the `n` choices, which differ in their seeds."""
        check_count("logit_bias entries in all its answers", len(self.logit_bias or ()) * self.choices)
        ids = len(self.allowed_token_ids or ()) + len(self.stop_token_ids or ())
        check_count("allowed or stop token ids in all its answers", ids * self.choices)
        first = defaults.updated(**{name: getattr(self, name) for name in _FIELDS} | self._renamed_settings())
        seeds = [None if first.seed is None else (first.seed + choice) % 2**63 for choice in range(self.n or 1)]
        return [replace(first, seed=seed) for seed in seeds]

    @abstractmethod
    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        """Check this request against a model, and make an engine request for each choice of each prompt."""

    @abstractmethod
    def _renamed_settings(self) -> dict[str, Any]:
        """`max_new_tokens` and `logprobs`, from this kind of request's fields."""


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class ChatCompletionRequest(CompletionRequest):
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {
        "messages": ("messages",),
        "content parts": ("messages.content",),
        "tool calls": ("messages.tool_calls",),
        "tools": ("tools", "functions"),
        "logit_bias entries": ("logit_bias",),
    }

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: MaxTokens = None
    logprobs: bool | None = None
    top_logprobs: Alternatives = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None  # they are in `tools` too, but a call is reported in the older form
    verbosity: Literal["low", "medium", "high"] | None = None
    separate_reasoning: bool | None = None
    include_reasoning: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None  # this and the next are how Dify's providers spell that argument
    thinking: bool | Thinking | None = None

    @classmethod
    def _in_own_spelling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return spellings.of_chat(fields)

    def formatter(self, model: str) -> CompletionFormatter:
        shows_reasoning = self.include_reasoning is not False
        return ChatFormatter(model, self.n or 1, self.streams_usage, shows_reasoning, bool(self.functions))

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, Thinking) else self.thinking
        wishes = self.enable_thinking, thinking, False if self.reasoning_effort == "none" else None
        thinking = next((wish for wish in wishes if wish is not None), None)
        given: dict[str, Any] = {
            "enable_thinking": thinking,
            "thinking": thinking,
            "reasoning_effort": self.reasoning_effort,
        }
        given["verbosity"] = self.verbosity
        switches = {name: value for name, value in given.items() if value is not None}
        tools = {"tools": self.offered_tools} if self.offered_tools else {}
        return switches | (self.chat_template_kwargs or {}) | tools

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tools and self.tool_choice != "none" else []

    def output_spec(self) -> OutputSpec:
        is_named = isinstance(self.tool_choice, NamedChoice)
        return replace(
            super().output_spec(),
            tools=chosen_tools(self.offered_tools, self.tool_choice),
            needs_call=is_named or self.tool_choice == "required",
            parallel_calls=not is_named and self.parallel_tool_calls is not False,
            separates_reasoning=self.include_reasoning is False or self.separate_reasoning,
        )

    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        check_size(output := self.output_spec())
        if self.offered_tools and not (model.takes_tools or output.needs_call):
            why = "can't be honoured: this model's chat template has no tools, so tool_choice must require a call"
            raise UnsupportedParameter("tools", why)
        if self.offered_tools and output.grammar:
            raise UnsupportedParameter("tools", "can't be combined with a grammar, a regex or a choice")
        if self.top_logprobs and not self.logprobs:
            raise UnsupportedParameter("top_logprobs", "needs logprobs to be true")
        check_length([message.text for message in self.messages], model)  # before any work on each message
        check_json(text for message in self.messages for text in message.unparsed_arguments)
        shown, notes = readable(self.messages, model)
        texts, extras = [message.text for message in shown], [message.extras for message in shown]
        check_length(texts, model, [self.template_arguments, *extras])
        check_images([url for message in shown for url in message.image_urls], model)
        messages = tuple(message.to_message(load_image) for message in shown)
        request = Request(
            messages,
            defaults,
            self.template_arguments,
            drops_old_turns=self.truncation == "auto",
            output=output,
            ending=self._ending(output),
            notes=notes,
            reports_progress=bool(self.stream and self.timings_per_token),
            cache_salt=self.cache_salt or "",
        )
        return [replace(request, sampling=sampling) for sampling in self.sampling_params(defaults)]

    def _ending(self, output: OutputSpec) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "open"
        if self.add_generation_prompt:
            raise UnsupportedParameter("add_generation_prompt", "can't be true beside continue_final_message")
        if not self.messages[-1].text.strip() or self.messages[-1].tool_calls:
            raise refusal("usage", "the last message can be continued only if it has text, and no tool calls.")
        if output.is_constrained:
            raise refusal("usage", "a message that is continued can't be held to a schema, a grammar or a tool.")
        return "continue"

    def _renamed_settings(self) -> dict[str, Any]:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return {"max_new_tokens": self.max_completion_tokens or self.max_tokens, "logprobs": logprobs}


class TextCompletionRequest(CompletionRequest):
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {"logit_bias entries": ("logit_bias",)}

    prompt: list[str | TokenIds] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Alternatives = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool | None = None

    @classmethod
    def _in_own_spelling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return spellings.of_text(fields)

    def formatter(self, model: str) -> CompletionFormatter:
        return TextFormatter(model, self.n or 1, self.streams_usage)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        match prompt:
            case str() | [int(), *_]:
                return [prompt]
            case list():
                check_count("prompts", len(prompt))
                return prompt
        raise ValueError("it should be a string, a list of token ids, or a list of either")

    @property
    def choices(self) -> int:
        return len(self.prompt) * (self.n or 1)

    def engine_requests(
        self, model: ModelInfo, defaults: SamplingParams, load_image: Callable[[str], bytes]
    ) -> list[Request]:
        check_size(output := self.output_spec())
        for prompt in self.prompt:
            check_prompt(prompt, model)
        request = Request(
            "",
            defaults,
            output=output,
            add_special_tokens=self.add_special_tokens is not False,
            parse_special=self.parse_special is not False,
            echo=bool(self.echo),
            prefill_only=self.max_tokens == 0,
            reports_progress=bool(self.stream and self.timings_per_token),
            cache_salt=self.cache_salt or "",
        )
        if "max_tokens" not in self.model_fields_set:
            defaults = defaults.updated(max_new_tokens=defaults.max_new_tokens or _TEXT_TOKENS)
        samplings = self.sampling_params(defaults)
        return [replace(request, prompt=prompt, sampling=sampling) for prompt in self.prompt for sampling in samplings]

    def _renamed_settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_tokens or None, "logprobs": self.logprobs}

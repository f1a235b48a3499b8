"""What the worker is to generate for one request, and what ends the answer or its reasoning."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from spanwise.config import SamplingParams
from spanwise.engine.request import Request
from spanwise.findings import refusal
from spanwise.frontend.detokenizer import BROKEN
from spanwise.frontend.grammar.compiler import Matcher
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output.formats import ReasoningFormat
from spanwise.frontend.prompt import Prompt


class Stops:
    """Those of one request: its own, and unless it has `ignore_eos`, the model's and the template's."""

    def __init__(self, request: Request, input_processor: InputProcessor, generation_config: Any) -> None:
        params, tokenizer, special = request.sampling, input_processor.tokenizer, input_processor.special_tokens
        own = () if params.ignore_eos else _own_stop_strings(request, input_processor, generation_config)
        self.strings = (*params.stop, *own)
        self.tokens = {*params.stop_token_ids, *_single_tokens(tokenizer, self.strings)}
        if not params.ignore_eos:
            self.tokens |= end_tokens(tokenizer, generation_config, ())
        # Those that stay in the answer's text.
        self.kept_strings: tuple[str, ...] = ()
        self.kept_tokens: set[int] = set()
        if params.include_stop_str_in_output:
            self.kept_strings = (*params.stop, *(text for text in own if text in special.values()))
            self.kept_tokens = self.tokens - (special.keys() if params.skip_special_tokens else set())


def end_tokens(tokenizer: Any, generation_config: Any, stop: Iterable[str]) -> set[int]:
    """The model's EOS tokens, and those that spell one of these stop strings."""
    model_eos = getattr(generation_config, "eos_token_id", None)
    tokens = {*(model_eos if isinstance(model_eos, list) else [model_eos]), tokenizer.eos_token_id}
    return {token for token in tokens if token is not None} | _single_tokens(tokenizer, stop)


def _single_tokens(tokenizer: Any, stop: Iterable[str]) -> set[int]:
    """A stop string that is a special token is never decoded, so it has to be caught as a token."""
    added = tokenizer.added_tokens_encoder if stop else {}
    return {added[text] for text in stop if text in added}


def _own_stop_strings(request: Request, input_processor: InputProcessor, generation_config: Any) -> tuple[str, ...]:
    """The model's and the template's. A constrained answer may have them in a string, so only their tokens end it."""
    stated = getattr(generation_config, "stop_strings", None) or ()
    stop = (stated,) if isinstance(stated, str) else tuple(stated)
    if request.is_chat:
        stop += (*input_processor.stop, *(input_processor.output_format.calls.stop if request.output.tools else ()))
    if request.output.is_constrained:
        stop = tuple(text for text in stop if text in input_processor.special_tokens.values())
    return stop


_WINDOW = 64  # tokens in which a marker is looked for
_LONGEST_OVERRUN = 3  # tokens that may be needed to complete a character


@dataclass(frozen=True)
class ThinkingBudget:
    """Immutable, so that beams can share it. As for the parser, only reasoning at the start of an answer counts."""

    tokenizer: Any
    markers: ReasoningFormat
    closing: tuple[int, ...]  # the closing marker's tokens
    left: int
    is_open: bool
    recent: tuple[int, ...] = ()  # the last tokens of the reasoning, or those that may be opening it
    within_character: bool = False

    @classmethod
    def of(cls, tokens: int, tokenizer: Any, markers: ReasoningFormat, is_open: bool) -> "ThinkingBudget":
        """`is_open` says that the prompt has opened the reasoning."""
        closing = tuple(tokenizer.encode(markers.closing, add_special_tokens=False))
        return cls(tokenizer, markers, closing, tokens, is_open)

    @property
    def forced_token(self) -> int | None:
        """The next token of the closing marker, if the budget is used up. The model may have begun that itself."""
        if not self.is_open or self.left > (-_LONGEST_OVERRUN if self.within_character else 0):
            return None
        return self.closing[max(count for count in range(len(self.closing)) if self._has_closed(self.recent, count))]

    def after(self, token: int) -> "ThinkingBudget | None":
        """None once the reasoning has ended, or the answer has begun without any."""
        recent = (*self.recent, token)[-_WINDOW:]
        text = self.tokenizer.decode(list(recent), clean_up_tokenization_spaces=False)
        if not self.is_open:
            if text.lstrip().startswith(self.markers.opening):
                return replace(self, is_open=True, recent=())
            return replace(self, recent=recent) if self.markers.opening.startswith(text.lstrip()) else None
        if self.markers.closing in text or self._has_closed(recent, len(self.closing)):
            return None
        return replace(self, left=self.left - 1, recent=recent, within_character=text.endswith(BROKEN))

    def _has_closed(self, tokens: tuple[int, ...], count: int) -> bool:
        """Whether they end with the first `count` tokens of the closing marker."""
        return not count or tokens[-count:] == self.closing[:count]


@dataclass
class Generation:
    prompt: Prompt
    params: SamplingParams
    max_new_tokens: int  # as far as the context has room
    end_tokens: Collection[int] = ()
    scores_prompt: bool = False  # the log probabilities of the prompt's tokens are wanted
    thinking_budget: ThinkingBudget | None = None
    grammar: Matcher | None = None
    tokenizer: Any = None  # with which beam search finds the model's stop strings

    @classmethod
    def of(
        cls, request: Request, prompt: Prompt, inputs: InputProcessor, end_tokens: Collection[int], context: int
    ) -> "Generation":
        """It has no grammar yet, since that takes a while to compile."""
        _check_token_ids(params := request.sampling, len(inputs.tokenizer))
        if params.allowed_token_ids and request.output.is_constrained:
            raise refusal("usage", "allowed_token_ids can't be combined with a schema, a grammar or an enforced call.")
        most = 0 if request.prefill_only else min(params.max_new_tokens or context, context - prompt.length)
        is_scored = request.echo and params.logprobs is not None and prompt.length > 1
        budget = _thinking_budget(request, prompt, inputs)
        return cls(prompt, params, most, end_tokens, is_scored, budget, tokenizer=inputs.tokenizer)


def _check_token_ids(params: SamplingParams, vocabulary: int) -> None:
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        tokens = getattr(params, name)
        if tokens and (unknown := [token for token in (min(tokens), max(tokens)) if not 0 <= token < vocabulary]):
            raise refusal("usage", f"{name} has the token {unknown[0]}, which the tokenizer doesn't.")


def _thinking_budget(request: Request, prompt: Prompt, inputs: InputProcessor) -> ThinkingBudget | None:
    if (tokens := request.sampling.thinking_token_budget) is None:
        return None
    tokenizer, markers = inputs.tokenizer, inputs.output_format.reasoning
    is_open = prompt.reasoning == "open"
    if not request.is_chat:
        text = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(request.prompt)
        is_open = text.rfind(markers.opening) > text.rfind(markers.closing)
    return ThinkingBudget.of(tokens, tokenizer, markers, is_open)

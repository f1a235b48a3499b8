"""Compiles grammars in threads of its own, so that neither the steps nor other requests wait for one.

llguidance is imported late: `make gpu-check` runs the engine on machines where nothing can be installed.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from spanwise.engine.request import OutputSpec, Tool
from spanwise.findings import SpanwiseError, refusal, summary
from spanwise.frontend.grammar.lark import grammar_of
from spanwise.frontend.output.formats import OutputFormat
from spanwise.frontend.prompt import ReasoningState
from spanwise.frontend.schemas import without_limits
from spanwise.utils.units import MiB

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    def __init__(self, matcher: "LLMatcher", subject: str = "schema") -> None:
        """`subject` is what an error calls the grammar."""
        self._matcher, self._subject = matcher, subject
        self._scout: LLMatcher | None = None  # a copy for draft tokens, since an error would stay with a matcher

    def allowed(self, vocabulary: int) -> np.ndarray:
        """Whether each token may come next. Logits may have more columns than the tokenizer has tokens."""
        return _mask(self._matcher, vocabulary)

    def allowed_after(self, drafts: list[int], vocabulary: int) -> list[np.ndarray]:
        """What `allowed` would give after each of these draft tokens, as far as the grammar goes on with them."""
        scout, masks = self._scout or self._matcher.deep_copy(), []
        for token in drafts:
            if not scout.try_consume_tokens([token]):
                break
            mask = _mask(scout, vocabulary)
            if scout.is_stopped():  # at the grammar's end, or at one of llguidance's limits
                break
            masks.append(mask)
        self._scout = scout if not scout.is_stopped() and scout.rollback(len(masks)) else None
        return masks

    def advance(self, token: int) -> bool:
        """Returns whether nothing can follow. Raises if the grammar has run into one of llguidance's limits."""
        if not self._matcher.consume_token(token):
            raise unhonoured(self._matcher.get_error(), self._subject)
        if self._scout and not self._scout.consume_token(token):
            self._scout = None
        return self._matcher.is_stopped()

    def after(self, token: int) -> "Matcher":
        """A copy that has taken one more token."""
        copy = self._matcher.deep_copy()
        copy.consume_token(token)
        return Matcher(copy, self._subject)


def _mask(matcher: "LLMatcher", vocabulary: int) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)


def unhonoured(error: str, subject: str = "schema") -> SpanwiseError:
    """`error` is llguidance's, which goes on to quote the grammar or the parser's state."""
    reason = " ".join(error.partition("\n   ")[0].partition("\n<")[0].rpartition("compile JSON schema: ")[2].split())
    if details := next((line for line in error.splitlines() if line.startswith("error: ")), ""):
        reason = f"{reason} {details.removeprefix('error: ')}"
    reason = reason.partition(". Enable")[0]  # an option that only llguidance's own callers have
    reason = "no answer fits it" if reason.startswith("NoExtension") else reason[:300].rstrip(".")
    return refusal("usage", f"the {subject} can't be honoured: {reason}.", "simplify it")


if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS, _CACHED_GRAMMARS = 4, 32
_STACK = 128 * MiB  # llguidance follows a chain of references by recursion, and an overflow ends the process
_GBNF_ITEMS = 1_000_000  # of the parser, for one mask. A recursive grammar is parsed by characters, which takes many
_SETTING_STACK = threading.Lock()  # the size is one setting for the whole process

Result = TypeVar("Result")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, end_tokens: set[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._added_tokens = {str(text): token for token, text in tokenizer.added_tokens_decoder.items()}
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    @cached_property
    def vocabulary(self) -> "LLTokenizer":
        """Making it holds up every thread of the process, for about a second."""
        ends = sorted(token for token in self._end_tokens if 0 <= token < len(self._tokenizer))
        try:
            from llguidance.hf import from_tokenizer

            return from_tokenizer(self._tokenizer, eos_token=ends or None)
        except ImportError as error:
            raise refusal("usage", "constrained answers need llguidance.", "pip install llguidance") from error
        except ValueError as error:
            message = f"answers can't be constrained with this model's tokenizer. {summary(error)}"
            raise refusal("usage", message, "name one that has a tokenizer.json: --tokenizer PATH") from error

    def prepare(self) -> None:
        """Make the vocabulary now. If that fails, each request that needs it will be told."""
        self._in_thread(lambda: self.vocabulary).exception()

    def submit(self, spec: OutputSpec, model: OutputFormat, reasoning: ReasoningState) -> Future[Matcher]:
        return self._in_thread(partial(self._matcher, spec, model, reasoning))

    def _in_thread(self, function: Callable[[], Result]) -> Future[Result]:
        with _SETTING_STACK:
            usual = threading.stack_size(_STACK)
            try:
                return self._threads.submit(function)
            finally:
                threading.stack_size(usual)

    def _matcher(self, spec: OutputSpec, model: OutputFormat, reasoning: ReasoningState) -> Matcher:
        compiled = partial(self._compiled_spec, model=model, reasoning=reasoning)
        try:
            return compiled(spec)
        except SpanwiseError:
            if not spec.tools:
                raise
        return compiled(replace(spec, tools=tuple(_accepted(tool, spec, compiled) for tool in spec.tools)))

    def _compiled_spec(self, spec: OutputSpec, model: OutputFormat, reasoning: ReasoningState) -> Matcher:
        subject = "grammar" if spec.grammar else "schema"
        try:
            grammar = grammar_of(spec, model, reasoning, self._special_tokens(model))
        except ValueError as error:
            raise unhonoured(str(error), subject) from error
        except (TypeError, AttributeError) as error:
            raise unhonoured("it isn't a valid JSON schema") from error
        return Matcher(self._compiled(grammar, subject).deep_copy(), subject)

    def _special_tokens(self, model: OutputFormat) -> dict[str, int]:
        spelled = {text: token for text, token in self._added_tokens.items() if text in model.spellings}
        return {text: token for text, token in spelled.items() if self.vocabulary.is_special_token(token)}

    def _compile(self, grammar: str, subject: str) -> "LLMatcher":
        vocabulary = self.vocabulary
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_max_items=_GBNF_ITEMS) if subject == "grammar" else None
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise unhonoured(matcher.get_error(), subject)
        return matcher


def _accepted(tool: Tool, spec: OutputSpec, compiled: Callable[[OutputSpec], Matcher]) -> Tool:
    """The tool if it compiles by itself. Otherwise it loses its limits, or if it is strict, is named in the error."""
    try:
        compiled(replace(spec, schema=None, grammar=None, tools=(tool,)))
    except SpanwiseError as error:
        if not tool.strict and (simpler := without_limits(tool.parameters)) != tool.parameters:
            return _accepted(replace(tool, parameters=simpler), spec, compiled)
        [finding] = error.findings
        raise SpanwiseError(replace(finding, message=f"for the tool {tool.name[:100]}, {finding.message}")) from error
    return tool

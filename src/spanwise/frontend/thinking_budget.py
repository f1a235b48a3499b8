"""Ends an answer's reasoning once it has used its tokens, by forcing the closing marker."""

from dataclasses import dataclass, replace
from typing import Any

from spanwise.frontend.detokenizer import BROKEN
from spanwise.frontend.output.formats import ReasoningFormat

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

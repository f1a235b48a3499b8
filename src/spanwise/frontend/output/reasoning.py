"""Separates the reasoning with which an answer begins, or puts it back into the text."""

from collections.abc import Iterator

import regex

from spanwise.engine.events import TokenDelta
from spanwise.frontend.output.formats import SPACE, THINK, ReasoningFormat


class ReasoningParser:
    """Markers further on in an answer are text: a model may well write about them."""

    def __init__(self, markers: ReasoningFormat, is_open: bool, call_marker: str) -> None:
        """`is_open` says that the prompt has opened the reasoning. The space around a marker is part of it.

        Models sometimes call a tool without closing their reasoning. So what follows `call_marker` is held back, and
        is text if the answer ends first.
        """
        self._opening = regex.compile(f"{SPACE}{regex.escape(markers.opening)}{SPACE}")
        self._closing = regex.compile(f"{SPACE}{regex.escape(markers.closing)}{SPACE}")
        self._call = regex.compile(SPACE + regex.escape(call_marker)) if call_marker else None
        self._is_open, self._at_start, self._held = is_open, True, ""

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        text, self._held = self._held + text, ""
        if self._at_start:
            opening = self._opening.match(text, partial=not is_last)
            if opening and opening.end() == len(text) and not is_last:
                self._held = text
                return
            self._at_start, self._is_open = False, self._is_open or bool(opening)
            text = text[opening.end() :] if opening else text.lstrip()
        yield from self._within(text, is_last) if self._is_open else [TokenDelta(text)]

    def _within(self, text: str, is_last: bool) -> list[TokenDelta]:
        closing = self._closing.search(text, partial=not is_last)
        if closing and (is_last or closing.end() < len(text)):
            self._is_open = False
            return [TokenDelta(reasoning=text[: closing.start()]), TokenDelta(text[closing.end() :])]
        call = self._call and self._call.search(text, partial=not is_last)
        cut = min((match.start() for match in (closing, call) if match), default=len(text))
        self._held = text[cut:]
        return [TokenDelta(reasoning=text[:cut]), TokenDelta(self._held if is_last else "")]


class InlineReasoning:
    """Turns reasoning into text between <think> tags, which clients know, whatever the model's own markers."""

    def __init__(self, is_begun: bool) -> None:
        """`is_begun` says that the client has the opening tag already, in the message that is continued."""
        self._is_open = is_begun

    def __call__(self, delta: TokenDelta) -> list[TokenDelta]:
        was_open, self._is_open = self._is_open, bool(delta.reasoning)
        if delta.reasoning:
            return [TokenDelta(delta.reasoning if was_open else f"{THINK.opening}\n{delta.reasoning}")]
        return [TokenDelta(f"\n{THINK.closing}\n\n"), delta] if was_open else [delta]

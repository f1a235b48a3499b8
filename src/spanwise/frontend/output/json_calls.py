"""Finds tool calls that are JSON objects: in <tool_call> tags, after [TOOL_CALLS], or as the whole answer.

Where such a call ends is up to the JSON, whose strings may have any marker in them.
"""

import json
from collections.abc import Iterator, Mapping

import regex

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import Tool
from spanwise.frontend.output.calls import calls_in
from spanwise.frontend.output.formats import SPACE, CallFormat

_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
_TRAILER = regex.compile(r"(?:\s|;|</tool_call>)*")
_LONGEST_LITERAL = len("-Infinity")


class JsonCallParser:
    """Anything doubtful is left as text."""

    def __init__(self, tools: Mapping[str, Tool], enforced: CallFormat | None) -> None:
        """With a format that is `enforced`, no other is taken: the grammar hasn't checked those."""
        self._tools, self._held, self._after_call = tools, "", False
        markers = [*filter(None, [enforced.marker])] if enforced else _MARKERS
        marked = [rf"{SPACE}{regex.escape(marker)}\s*[\[{{]" for marker in markers]
        bare = [] if enforced and markers else [rf"(?P<bare>\A{SPACE}" + (r"\{)" if enforced else r"[\[{])")]
        self._after_text, self._at_start = (regex.compile("|".join(each) or "(?!)") for each in (marked, marked + bare))
        self._opening = self._at_start

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        self._held += text
        while self._held and (deltas := self._next(is_last)):
            yield from deltas

    def _next(self, is_last: bool) -> list[TokenDelta]:
        """What the held text begins with, or nothing if that isn't known yet."""
        if self._after_call:
            if _TRAILER.fullmatch(self._held, partial=True) and not is_last:
                return []
            self._held, self._after_call = _TRAILER.sub("", self._held, count=1), False
        opening = self._opening.search(self._held, partial=not is_last)
        if opening is None or opening.start():
            return self._text(opening.start() if opening else len(self._held))
        if opening.partial:
            return []
        try:
            value, end = json.JSONDecoder().raw_decode(self._held, opening.end() - 1)
        except (ValueError, RecursionError) as error:
            return [] if _is_unfinished(error) and not is_last else self._text(opening.end())
        if opening.lastgroup == "bare":  # which is a call only if no prose follows
            rest = _TRAILER.sub("", self._held[end:], count=1)
            if not rest and not is_last:
                return []
            if rest and rest[0] not in "[{<":
                return self._text(end)
        if not (calls := calls_in(value, self._tools)):
            return self._text(end)
        self._held, self._after_call, self._opening = self._held[end:], True, self._at_start
        return calls

    def _text(self, length: int) -> list[TokenDelta]:
        text, self._held, self._opening = self._held[:length], self._held[length:], self._after_text
        return [TokenDelta(text)]


def _is_unfinished(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= _LONGEST_LITERAL
    )

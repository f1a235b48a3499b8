"""Finds the end of a call whose arguments stand in tags. Such formats have no escapes, so a value may spell any tag.

A closing tag ends a value only if another argument follows, or no other closing tag does. Likewise a call goes on to
its last ending before the next call.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

import regex

from spanwise.frontend.output.formats import ANY_VALUE, SPACE

_BETWEEN_ARGUMENTS = regex.compile(r"(?:[\s,;]|</[^<>]*>)*")
_MOST_CLOSINGS = 64  # in one call. Each has the call read again, between two steps of every answer


@dataclass(frozen=True)
class Extent:
    body: str  # between the call's opening and its closing
    end: int  # past the closing


class TaggedCalls:
    def __init__(self, opening: str, closing: str, argument: str) -> None:
        """Each is a pattern. That of an argument has the groups `key` and `value`."""
        head, value, tail = argument.partition(ANY_VALUE)
        self.opening, self._closing = _compiled(opening), _compiled(f"(?:{closing}){SPACE}")
        self._tags = (_compiled(head), _compiled(tail)) if value and "(?P=" not in tail else None
        if self._tags:
            argument += rf"(?=\s*{_unnamed(head)}|(?!.*?{_unnamed(tail)}))"
        self.argument = _compiled(argument)
        self._is_whole = lru_cache(_MOST_CLOSINGS)(partial(_has_only, self.argument))  # asked again at each opening

    def extent(self, text: str, start: int, is_last: bool) -> Extent | None:
        """Of the call whose arguments begin at `start`.

        None if it has no ending, or more text could move that, or its values spell too many.
        """
        found, limit = None, len(text)
        for tried, closing in enumerate(self._closing.finditer(text, start)):
            if closing.start() >= limit:
                break
            if tried == _MOST_CLOSINGS:
                return None
            if self._is_whole(body := text[start : closing.start()]):
                found = Extent(body, closing.end())
                following = self.opening.search(text, found.end)
                limit = following.start() if following else limit
        return found if is_last or limit < len(text) else None

    def is_ambiguous(self, body: str) -> bool:
        """Whether a tag that was taken for text may be the format's, or the other way round."""
        arguments = list(self.argument.finditer(body))
        if len({each["key"] for each in arguments}) < len(arguments):
            return True
        if self._tags is None:
            return False
        head, tail = self._tags
        return any(len(head.findall(each["value"])) > len(tail.findall(each["value"])) for each in arguments)


def _has_only(argument: regex.Pattern[str], body: str) -> bool:
    return bool(_BETWEEN_ARGUMENTS.fullmatch(argument.sub("", body)))


def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


def _unnamed(pattern: str) -> str:
    return regex.sub(r"\(\?P<\w+>", "(?:", pattern)

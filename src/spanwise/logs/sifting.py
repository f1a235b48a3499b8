"""Cutting a long log down to the passages worth parsing, in one pass."""

import re
from collections import defaultdict

from spanwise.logs.phrases import any_of, words
from spanwise.logs.rules import RULES

_ENDS = 50_000  # characters always kept at each end, where people describe the problem
_BEFORE, _AFTER = 6000, 2000  # a traceback comes before its message
_KEPT = 3  # of each phrase's passages, this many first ones and this many last ones
_STRIDE = 1000  # a repeat within this distance belongs to the same passage
_NUMBER = re.compile(r"\d+")


def sift(text: str) -> str:
    if len(text) <= 4 * _ENDS:
        return text
    spans = [(0, _ENDS), (len(text) - _ENDS, len(text))]
    spans += [(max(at - _BEFORE, 0), at + _AFTER) for at in _mentions(text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += ["\n" if start > done else "", text[max(start, done) : end]]
            done = end
    return "".join(pieces)


def _mentions(text: str) -> list[int]:
    phrases = {phrase for rule in RULES for phrase in rule.phrases}
    by_wording: defaultdict[str, list[int]] = defaultdict(list)
    for match in any_of(phrases).finditer(words(text)):
        by_wording[match[0]].append(match.start())
    # Wordings differ in their numbers and gaps without limit, so group them by how they begin.
    by_start: defaultdict[str, list[int]] = defaultdict(list)
    for wording, places in by_wording.items():
        by_start[" ".join(_NUMBER.sub("", wording).split()[:2])] += places
    return [at for places in by_start.values() for at in _outermost(sorted(places))]


def _outermost(places: list[int]) -> list[int]:
    apart = list({at // _STRIDE: at for at in places}.values())
    return apart[:_KEPT] + apart[-_KEPT:]

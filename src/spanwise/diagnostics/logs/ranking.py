"""Matching the rules to a parsed log, and ranking what they find."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate

from spanwise.diagnostics.logs.advice import Advice, advice_for
from spanwise.diagnostics.logs.context import Fact, circumstances
from spanwise.diagnostics.logs.glossary import in_english
from spanwise.diagnostics.logs.measures import Measure
from spanwise.diagnostics.logs.parsing import LogEntry
from spanwise.diagnostics.logs.phrases import words
from spanwise.diagnostics.logs.printouts import SYMBOL_RUN
from spanwise.diagnostics.logs.rule import GUESS, Rule
from spanwise.diagnostics.logs.rules import RULES
from spanwise.diagnostics.logs.stale import stale_integers
from spanwise.findings import Cause, Finding

_WIDTH = 200
_SETTING = ("model", "distributed")  # facts that are no evidence of a fault
_ONE_SYMBOL = re.compile(r"!{12,}")  # token 0 in many vocabularies, which wins when every logit is NaN
_SAME_WORD = re.compile(
    r"(?i)\b(?!nan|none|true|false|null|ok|sys|node|p[hix][bx]|inf|yes|no\b)([a-z]{2,12})(?: \1\b){4,40}"
)


@dataclass(frozen=True)
class _Hit:
    rule: Rule
    index: int  # of the message
    column: int
    detail: str = ""


def rank(messages: list[LogEntry], taken: Collection[Measure] = ()) -> list[Finding]:
    """A finding for each cause. One that is only a second reading of a message is a warning.

    The advice leaves out the measures that are `taken` already.
    """
    facts = circumstances(messages)
    messages = list(dict.fromkeys(messages))
    hits = sorted(_hits(messages, facts), key=lambda hit: (-hit.rule.weight, hit.index, hit.rule.general))
    best: dict[int, _Hit] = {}
    for hit in hits:
        best.setdefault(hit.index, hit)
    findings: dict[Cause, Finding] = {}
    for hit in sorted(hits, key=lambda hit: best[hit.index] is not hit):
        rule, first = hit.rule, best[hit.index] is hit
        if rule.cause not in findings and (rule.weight > GUESS or hit is hits[0]) and (first or not rule.general):
            usual = advice_for(rule.cause, taken, facts)
            advice = Advice(rule.confirm or usual.confirm, rule.fix or usual.fix)
            findings[rule.cause] = _finding(hit, messages[hit.index], facts, advice, first)
    return list(findings.values())


def _hits(messages: list[LogEntry], facts: dict[Fact, str]) -> Iterator[_Hit]:
    lines = [in_english(message.text) for message in messages]
    text = "\n".join(lines)
    text = _SAME_WORD.sub(lambda run: "sameword".ljust(len(run[0])), text)
    text = _ONE_SYMBOL.sub(lambda run: " onesymbol".ljust(len(run[0])), text)
    text = words(SYMBOL_RUN.sub(lambda run: " othersymbol".ljust(len(run[0])), text))
    stale = stale_integers(messages)
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    for rule in RULES:
        if not rule.applies(facts):
            continue
        columns = {}
        for match in rule.pattern.finditer(text):
            index = bisect_right(starts, match.start()) - 1
            columns[index] = match.start() - starts[index]
        for index, column in columns.items():
            if rule.shows and facts[rule.shows] != messages[index].text:
                continue
            detail = stale.get(index, "") if rule.stale else ""
            if (detail or not rule.stale) and rule.fits(messages[index]):
                yield _Hit(rule, index, column, detail)


def _finding(hit: _Hit, message: LogEntry, facts: dict[Fact, str], advice: Advice, first: bool) -> Finding:
    lines = [_clip(facts[fact]) for fact in hit.rule.when if fact not in _SETTING and facts[fact] != message.text]
    lines += [_clip(str(frame)) for frame in message.frames[-1:]]
    return Finding(
        hit.rule.cause,
        f"{'' if first else 'less likely: '}{hit.rule.meaning} {hit.detail}".strip(),
        advice.fix,
        "error" if first else "warning",
        evidence=tuple(dict.fromkeys([*lines, _clip(message.text, hit.column)])),
        confirm=advice.confirm,
    )


def _clip(line: str, column: int = 0) -> str:
    """A readable length of the line, which includes the column."""
    start = 0 if column < _WIDTH * 2 // 3 or len(line) <= _WIDTH else column - _WIDTH // 3
    return ("..." if start else "") + line[start : start + _WIDTH] + ("..." if len(line) > start + _WIDTH else "")

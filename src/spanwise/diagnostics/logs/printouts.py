"""What printed values show without any error: a tensor that a copy changed, or an answer that is one symbol."""

import math
import re
from collections.abc import Sequence

_TENSOR = re.compile(r"tensor\(([-+\d.e,\[\]\snaif]{1,4000}?), ?\s?device=['\"]cuda:(\d)['\"][^()]{0,80}\)")
_NUMBER = re.compile(r"-?(?:\d+\.?\d*(?:e[-+]\d+)?|nan|inf)")
_GPU = r"(?:device ?= ?)?(?:torch\.device\()?['\"]?(?:cuda:)?(?P<gpu>\d)['\"]?\)?"
_COPY = re.compile(
    rf"(?:\b(?P<target>\w{{1,40}}) ?= ?)?(?<![\w.])(?P<source>\w{{1,40}})\.(?:to|cuda)\({_GPU}\)(?![.\[])"
)
_COMPUTATION = re.compile(r"[+*@]|\w ?/ ?\d| - |\w\[(?!\d+\]:)|\b(?!print\(|synchronize\()\w{1,40}\(")
_REACH = 1500  # characters between a copy and the printouts that belong to it
_DENORMAL = 1e-38  # no float32 that is computed is smaller, but the bits of a small integer are

# "!" is token 0 in many vocabularies, which wins when every logit is NaN. llama.cpp is known for "#" and "G".
SYMBOL_RUN = re.compile(r"(?<![^\s:'\"])([!#?G\u2585\ufffd])\1{11,}")
_SAYS_ANSWER = r"answer|repl(?:y|ies|ied)|respon(?:se|ds)|outputs?|assistant|content|completion|generat\w{1,4}|text"
_LABEL = re.compile(rf"(?i)\b(?:{_SAYS_ANSWER})s?\b(?: (?:is|are|with|only|just|always)){{0,2}}\W{{1,5}}$")
_TALK = re.compile(rf"(?i)\b(?:{_SAYS_ANSWER}|ask|prompt|question|user)s?\b")
_EVERY_TIME = re.compile(r"(?i)whatever|no matter|all i get|\b(?:every|any|each) (?:prompt|question|answer|reply)")
_NOTICE = re.compile(r"(?i)[^\w\n]{0,80}(?:warn|not(?:e|ice)|error|deprecat|important|attention|caution)")


def changed_copy(lines: Sequence[str]) -> str:
    """The line that prints a tensor on another GPU with other values than it was copied with, or ""."""
    text = "\n".join(lines)
    for copy in _COPY.finditer(text) if "device=" in text else ():
        start, end = max(copy.start() - _REACH, 0), copy.end() + _REACH
        tensors = list(_TENSOR.finditer(text, start, end))
        after = next((each for each in tensors if each.start() >= copy.end() and each[2] == copy["gpu"]), None)
        if after is None or not _only_shows(copy["target"], text[copy.end() : after.start()]):
            continue
        values = _values(after)
        before = next((each for each in reversed(tensors) if each.end() <= after.start()), None)
        if before and before[2] != after[2] and _is_source(before, copy, text):
            is_changed = _differ(_values(before), values)
        else:
            is_changed = any(0 < abs(value) < _DENORMAL for value in values) and "empty" not in text[start:end]
        if is_changed:
            return lines[text.count("\n", 0, after.start())]
    return ""


def one_symbol_answer(lines: Sequence[str]) -> str:
    """The first line where a model answers with one symbol over and over, or "". A notice's frame is no answer."""
    text = "\n".join(lines)
    frame_ends = 0
    for run in SYMBOL_RUN.finditer(text):
        if run.start() < frame_ends:
            continue
        before, after = text[max(run.start() - 300, 0) : run.start()], text[run.end() : run.end() + 300]
        closing = after.find(run[1] * 12)
        is_repeated = _EVERY_TIME.search(before) or _LABEL.search(after[:closing])
        is_frame = _NOTICE.match(after) or (closing >= 0 and not is_repeated)
        is_alone = run[1] == "!" and before.endswith("\n") and not after
        if not is_frame and (is_alone or _TALK.search(before) or _EVERY_TIME.search(before)):
            return lines[text.count("\n", 0, run.start())]
        frame_ends = run.end() + closing + 1
    return ""


def _only_shows(name: str | None, code: str) -> bool:
    """Whether this code computes nothing, and mentions the variable, if there is one."""
    code = _COPY.sub("", _TENSOR.sub("", code))
    return not _COMPUTATION.search(code) and bool(not name or re.search(rf"\b{name}\b", code))


def _is_source(tensor: re.Match[str], copy: re.Match[str], text: str) -> bool:
    """Whether this is the printout, or the definition, of the variable that is copied."""
    lead = text[max(min(tensor.start(), copy.start()) - 60, 0) : tensor.start()]
    since = text[tensor.end() : copy.start()]
    return bool(re.search(rf"\b{copy['source']}\b", lead)) and "=" not in since and _only_shows(None, since)


def _values(tensor: re.Match[str]) -> list[float]:
    return list(map(float, _NUMBER.findall(tensor[1])))


def _differ(first: list[float], second: list[float]) -> bool:
    """By more than printing rounds."""
    return len(first) == len(second) and any(
        not (math.isclose(one, other, rel_tol=1e-2, abs_tol=1e-4) or math.isnan(one))
        for one, other in zip(first, second, strict=True)
    )

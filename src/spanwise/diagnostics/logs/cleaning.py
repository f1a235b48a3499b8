"""Undoing what shells, loggers and terminals do to a log."""

import html
import re
from collections.abc import Iterator

from spanwise.findings import refusal
from spanwise.utils.textfiles import decode

_SAMPLE = 4096
_PIECE = re.compile(r".{1,2000}(?: |$)|.{2000}")  # of a long line, cut between words so that a number stays whole
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_QUOTED_COLOUR = re.compile(r"(?:\\u001b|\\x1b|\\033|\^\[|[←␛\ufffd])?\[[0-9;]{1,20}m")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_ESCAPED_BREAK = re.compile(r"(?:\\r)?\\n(?!n[\\/]|etworking|umpy|vidia)|<br ?/?>|#012")
_ESCAPED_CHINESE = re.compile(r"\\u([4-9][0-9a-f]{3})")  # as JSON writes it
# Where a line began before the log was flattened onto one.
_START = re.compile(
    r"""(?<=[ \t])(?=File "|File [~/]|Cell In ?\[|Traceback \(most|During handling of|The above exception|-{1,4}> ?\d"""
    r"|[\w.]{0,60}(?:Error|Exception): |AssertionError$|[\w./]{1,120}\.cuh?:\d+: )"
)
# The same where not even a space was left, as in "x = a + bRuntimeError: ...". Only names that end no other are safe.
_RUN_IN = re.compile(
    r"(?<=[a-z0-9_)\]^~])(?=(?:Runtime|Value|Attribute|Assertion|NotImplemented|ModuleNotFound)Error: "
    r'|File "|Traceback \(most)'
)
_PREFIX = re.compile(
    r"(?:[ \t]{0,4}(?:"
    r"\[?\d{2,4}[-/]\d\d(?:[-/]\d\d)?[ T]\d\d:\d\d:\d\d[\d.,:+Z]{0,16}\]?"  # a time
    r"|[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \S{1,60} \S{1,60}:"  # syslog
    r"|\[[\w .:/=-]{1,50}\]:?|\([\w .]{1,50}pid=[^)]{1,40}\)|[\w.]{1,50}:\d+\]"  # a rank, a worker, a source line
    r"|(?:[\w.-]{1,40} {1,12})?\||(?:ERROR|WARNING|INFO|DEBUG|CRITICAL)\b:?|>(?= )"
    r")){1,10}"
)
_ZEROED = str.maketrans("123456789", "0" * 9)
_BOX = str.maketrans(dict.fromkeys("│┃╭╮╰╯─┌┐└┘\u00a0\ufeff", " ") | {"“": '"', "”": '"', "\u2019": "'"})


def readable(log: str | bytes) -> str:
    """The log as text without colour codes, or a refusal if it is empty or isn't text."""
    text = decode(log, "the log", errors="replace") if isinstance(log, bytes) else log
    # Zeros are left by UTF-16 that was read as something else, and by a log that was truncated while it was open.
    text = text.replace("\0", "").lstrip("\ufffdÿþ") or text
    if not text or text.isspace():
        raise refusal("usage", "the log is empty.", "capture standard error too: COMMAND 2>&1 | spanwise explain")
    sample = text[:_SAMPLE]
    if len(_NOT_TEXT.findall(sample)) > len(sample) / 20:
        raise refusal(
            "usage", "the log is binary data, not text.", "unpack it if it is compressed, or copy the error as text"
        )
    return _COLOUR.sub("", text)


def clean_lines(text: str) -> list[str]:
    """The lines as the program wrote them, without prefixes, boxes or indentation."""
    text = _QUOTED_COLOUR.sub("", text)
    text = _ESCAPED_CHINESE.sub(lambda escape: chr(int(escape[1], 16)), text)
    text = re.sub(r"&#?\w{2,6};", lambda entity: html.unescape(entity[0]), text)
    text = (
        _ESCAPED_BREAK.sub("\n", text).replace('\\"', '"').replace('File ""', 'File "').replace('"", line', '", line')
    )
    lines = []
    for line in _without_margin(text.replace("│ │", "│\n│").splitlines()):
        prefix = _PREFIX.match(line)
        line = line[prefix.end() if prefix else 0 :].translate(_BOX)
        if "Error: " in line:
            line = _RUN_IN.sub(" ", line)
        for piece in _START.split(" ".join(line.split())):
            lines += [each.strip() for each in _PIECE.findall(piece)]
    return lines


def _without_margin(lines: list[str]) -> Iterator[str]:
    """Removes a prefix of any format: what stands before "Traceback" and, but for its digits, on the next line too."""
    margin = ""
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        width = line.find("Traceback (most", 0, 200)
        if width > 0 and line[:width].translate(_ZEROED) == following[:width].translate(_ZEROED):
            margin = line[:width].translate(_ZEROED)
        yield line[len(margin) :] if line[: len(margin)].translate(_ZEROED) == margin else line

"""Translates llama.cpp's GBNF to llguidance's Lark.

llguidance's parser reads it. Its own translation isn't used, because that makes lexemes of the simpler rules, and the
lexer never gives characters back: after `word ::= [a-z]+`, no answer could complete `root ::= word "s"`. Here either
the whole grammar is one lexeme, which is fastest, or if it is recursive, each character is one.
"""

import json
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance import gbnf_to_lark as gbnf

_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def translate(source: str) -> tuple[str, list[str]]:
    """The name of its root, and its rules. In Lark, a name in capitals is a lexeme's."""
    try:
        rules = gbnf.GrammarParser().parse(_ESCAPE.sub(_readable_escape, source))
        references = {name: set(_references(rule)) for name, rule in rules.items()}
        if missing := {"root"}.union(*references.values()) - rules.keys():
            raise ValueError(f"it has no rule called {min(missing)[:100]}")
        prefix = "gbnf" if _is_recursive(references) else "GBNF"
        names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
        return names["root"], [f"{names[name]}: {_lark(rule.alternatives, names)}\n" for name, rule in rules.items()]
    except (gbnf.GbnfToLarkError, IndexError, OverflowError) as error:
        raise ValueError(f"it isn't valid GBNF ({error})") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _is_recursive(references: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False


def _lark(node: Any, names: Mapping[str, str]) -> str:
    match node:
        case gbnf.RuleRefNode(name):
            return names[name]
        case gbnf.LiteralNode(text):
            return " ".join(json.dumps(each, ensure_ascii=False) for each in _ESCAPE.sub(_character, text)) or '""'
        case gbnf.RegexNode("."):
            return "/(?s:.)/"
        case gbnf.RegexNode(characters):  # in a class, a regular expression would read && and ~~ as operators
            return "/" + re.sub(r"[&~\n\r]", lambda match: f"\\x{ord(match[0]):02x}", characters) + "/"
        case gbnf.RepetitionNode(repeated, least, most):
            return f"({_lark(repeated, names)}){{{least},{'' if most is None else most}}}" if most != 0 else '""'
    parts = [_lark(child, names) for child in node.children()] or ['""']
    return (
        parts[0] if len(parts) == 1 else f"({(' | ' if isinstance(node, gbnf.AlternativeNode) else ' ').join(parts)})"
    )


def _character(escape: re.Match[str]) -> str:
    *codes, letter = escape.groups()
    return _CONTROLS.get(letter, letter) if letter else chr(int(next(filter(None, codes)), 16))


def _readable_escape(escape: re.Match[str]) -> str:
    """The parser drops the leading zeros of a code point, and doesn't know an escaped hyphen."""
    if escape[4] not in (None, "-"):
        return escape[0]
    character = _character(escape)
    return f"\\x{ord(character):02x}" if character.isascii() else character

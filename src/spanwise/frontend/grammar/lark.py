"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from spanwise.engine.request import Grammar
from spanwise.frontend.grammar.schemas import enforceable
from spanwise.utils.units import MiB

_MAX_SIZE = 4 * MiB  # a schema's definitions are repeated for each parameter that refers to them
# Forcing would spell out all of a pattern such as a{1000000000} at once.
_HEADER = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/\n'
# With more room for whitespace, a model that has nothing to say fills its answer with it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Each method gives an expression, and adds the rules that this needs."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` are the tokens that a grammar has to name by their ids, because no text matches them."""
        self._special, self._rules, self._size = special, list[str](), 0
        self._splitter = regex.compile(r"(\L<tokens>)" if special else "(?!)", tokens=[*special], ignore_unused=True)

    def grammar(self, start: str) -> str:
        return _HEADER + "".join(self._rules) + f"start: {start}\n"

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}\n")
        self._size += len(expression)
        if self._size > _MAX_SIZE:
            raise ValueError("its grammar is too large")
        return name

    def literal(self, spelling: str, **words: str) -> str:
        """`words` are put into the spelling, and stay text whatever they spell."""
        return " ".join(self._pieces(spelling, words))

    def until(self, marker: str) -> str:
        """Any text, and then the first occurrence of this marker."""
        first, *rest = self._pieces(marker, {})
        return " ".join([self.rule(f"TEXT {first}", "[lazy]" if first.startswith('"') else ""), *rest])

    def json(self, schema: Any, is_strict: bool = True) -> str:
        """Unless it is strict, keywords that llguidance can't enforce are passed over."""
        options = _COMPACT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps(enforceable(schema) | {'x-guidance': options})}")

    def text(self, grammar: Grammar) -> str:
        """A text that matches a request's own grammar."""
        from llguidance import regex_to_lark

        from spanwise.frontend.grammar.gbnf import translate

        if grammar.syntax == "choice":
            return self.rule(" | ".join(json.dumps(each, ensure_ascii=False) for each in grammar.alternatives))
        [source] = grammar.alternatives
        if grammar.syntax == "regex":
            return self.rule(f"/{regex_to_lark(source, '')}/")
        root, rules = translate(source)
        self._rules += rules
        return root

    def _pieces(self, spelling: str, words: Mapping[str, str]) -> list[str]:
        def filled(text: str) -> str:
            return json.dumps(regex.sub("|".join(words), lambda word: words[word[0]], text) if words else text)

        pieces = filter(None, self._splitter.split(spelling))
        return [f"<[{self._special[piece]}]>" if piece in self._special else filled(piece) for piece in pieces]

"""Keeps text that spells a special token from becoming that token, and leaves it unchanged for the model.

A mark is put inside each such spelling, so that the template, the processor and the tokenizer's search for special
tokens pass over it. The tokenizer then takes the mark out before it cuts the text into ordinary tokens.
"""

import itertools
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from spanwise.checkpoint.processor import tokenizer_of
from spanwise.findings import refusal
from spanwise.utils.override import Override

# Best first: the text around the mark is joined again, or is tokenized apart, cut after the tokenizer's own cuts or
# before them. The marks are digits, which no template's filter and no normalizer changes.
_MARKS = _JOIN, _CUT_LAST, _CUT_FIRST = [f"{secrets.randbits(60):019}" for _ in range(3)]


class LiteralText:
    def __init__(self, processor: Any, placeholders: Iterable[str]) -> None:
        """`placeholders` is further text that would be taken for a picture."""
        self._tokenizer = tokenizer = tokenizer_of(processor)
        spellings = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        spellings |= {str(getattr(processor, name, None) or "") for name in ("image_token", "video_token")}
        spellings |= {*placeholders, *tokenizer.all_special_tokens}
        self._spellings = sorted(each for each in spellings if len(each.strip()) > 1)
        self._start = re.compile(f"(?={_any_of(self._spellings)}).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """A text with its marks, or the same for each text in a list or a dict."""
        if isinstance(value, dict):
            return {self.escape(name): self.escape(each) for name, each in value.items()}
        if not isinstance(value, str):
            return [*map(self.escape, value)] if isinstance(value, list | tuple) else value
        return self._start.sub(self._marked, whole_characters(value))

    def pieces(self, text: str) -> list[str]:
        """A rendered prompt, cut before each of its special tokens."""
        cuts = [0, *(found.start() for found in self._start.finditer(text)), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop]

    def _marked(self, start: re.Match[str]) -> str:
        if self._mark is None:
            raise refusal("usage", "this model's tokenizer can't take a special token as text.", "leave the token out")
        return start[0] + self._mark

    @cached_property
    def _mark(self) -> str | None:
        """Joining gives the tokens of ordinary text. But some tokenizers would find the special token after all."""
        _take_out_marks(self._tokenizer)
        return next(filter(self._keeps_as_text, _MARKS), None)

    def _keeps_as_text(self, mark: str) -> bool:
        tokenizer = self._tokenizer
        marked = [self._start.sub(rf"\g<0>{mark}", each) for each in self._spellings]
        text = " ".join(marked) + "\n".join(marked)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if str(token) in self._spellings}
        special |= {*tokenizer.all_special_ids}
        if mark != _JOIN:  # a character that the vocabulary lacks is no spelling of this token
            special.discard(tokenizer.unk_token_id)
        return special.isdisjoint(tokens) and mark not in tokenizer.decode(tokens).replace(" ", "")


def whole_characters(text: str) -> str:
    """A terminal, or JSON, can deliver half a character."""
    return text.encode("utf-8", "replace").decode()


def _take_out_marks(tokenizer: Any) -> None:
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_JOIN, ""), *own])
        own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
        first, last = (pre_tokenizers.Split(mark, "removed") for mark in (_CUT_FIRST, _CUT_LAST))
        backend.pre_tokenizer = pre_tokenizers.Sequence([first, *own, last])
        return
    whole, between = tokenizer.tokenize, tokenizer._tokenize  # the second gets the text between special tokens

    def tokenize(text: str, **how: Any) -> list[str]:
        return [each for part in text.split(_CUT_FIRST) for each in whole(part, **how)]

    Override(tokenizer, "tokenize", tokenize)
    Override(tokenizer, "_tokenize", lambda text, **how: between(text.replace(_JOIN, ""), **how))


def _any_of(words: list[str]) -> str:
    """A pattern for the start of any of these sorted words. It is a trie, since a tokenizer may have thousands."""
    if "" in words:
        return ""
    groups = itertools.groupby(words, itemgetter(0))
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"

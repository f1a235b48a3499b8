"""Turns an answer's tokens, one at a time, into the text that can be shown so far."""

import re
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from spanwise.engine.events import Logprob, TokenDelta

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
_LONGEST_CHARACTER = 8  # tokens: four bytes, and special ones between them
_LOOK_BACK, _MOST_PENDING = 48, 240  # tokens. A run of characters with as many bytes each is cut between two
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # the alphabet of byte-level BPE


class Detokenizer:
    """Holds back an incomplete character, and whatever could be the start of a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        stop: Sequence[str] = (),
        preceding: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
        shows_broken_end: bool = False,
        skip_special_tokens: bool = True,
        kept_stop: Sequence[str] = (),
    ) -> None:
        """`preceding` are tokens that the answer continues. They decide whether it starts with a space, and it may
        complete their last character. If it doesn't, that belongs to its text only with `shows_broken_end`. `markers`
        are special tokens that are never skipped, and `kept_stop` are stop strings that stay in the text.
        """
        self._tokenizer, self._skips_special = tokenizer, skip_special_tokens
        self._markers = markers if markers and skip_special_tokens else {}
        self._stop, self._kept_stop = [text for text in stop if text], kept_stop
        self.may_stop = True  # while it is false, stop strings are text like any other
        # The tokens of the last text that was decoded, and those after them, which have produced no text yet.
        self._previous, self._pending = self._last_whole_text(list(preceding))
        self._given = ""  # the start of the pending tokens' text, as far as it is the prompt's
        if self._pending:
            self._given = self._decode_pending().rstrip(BROKEN * shows_broken_end)
        self._held = ""  # decoded, but possibly the start of a stop string
        self.stopped: str | None = None  # the stop string that it has met
        decodes_in_rust = getattr(type(tokenizer), "_decode", None) is PreTrainedTokenizerFast._decode
        self._stream = (
            DecodeStream(skip_special_tokens=skip_special_tokens) if decodes_in_rust and not self._pending else None
        )
        for token in self._previous if self._stream else ():
            self._step(token)

    def add(self, token: int) -> str:
        if token in self._markers:
            return self._release(self._markers[token])
        self._pending.append(token)
        text = self._step(token)
        if not text:
            return self._shorten_pending() if len(self._pending) >= _MOST_PENDING else ""
        self._previous, self._pending, self._given = self._pending, [], ""
        return self._release(text)

    def finish(self) -> str:
        """Whatever has been held back."""
        if self.stopped:
            return ""
        text = self._release(self._decode_pending())
        return text + self._held

    def _step(self, token: int) -> str | None:
        if self._stream:
            try:
                return self._stream.step(self._tokenizer.backend_tokenizer, token)
            except Exception:  # after bytes that aren't UTF-8, it raises this for every token
                self._stream = None
        text = self._decode_pending()
        return None if text.endswith(BROKEN) else text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=self._skips_special, clean_up_tokenization_spaces=False
        )

    def _decode_pending(self) -> str:
        """For what `DecodeStream` can't do. A token's text depends on the one before, so decode with and without it."""
        text = self._decode(self._previous + self._pending)[len(self._decode(self._previous)) :]
        return text[len(commonprefix([text, self._given])) :]  # noqa: RUF071 (they are no paths)

    def _shorten_pending(self) -> str:
        """Give out all but their last character, so that a text that never ends in a whole one costs no more."""
        text, self._stream = self._decode_pending()[:-1], None
        self._pending, self._given = self._pending[-_LOOK_BACK:], ""
        self._given = self._decode_pending()[:-1]
        return self._release(text)

    def _last_whole_text(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """The last few tokens that spell whole characters, and the tokens after them.

        A run of byte tokens is decoded as a whole, so one that began inside a character would spoil all the others.
        """
        for stop in range(len(tokens), 0, -1)[:_LOOK_BACK]:
            for start in range(stop - 1, -1, -1)[:_LONGEST_CHARACTER]:
                if (text := self._decode(tokens[start:stop])) and BROKEN not in text:
                    return tokens[start:stop], tokens[stop:]
        return [], tokens[-_LOOK_BACK:]

    def _release(self, new: str) -> str:
        """The held and the new text, up to a stop string that ends in the new, or to what could become one."""
        text = self._held + new
        starts = {stop: text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stop}
        if self.may_stop and (found := [stop for stop, start in starts.items() if start >= 0]):
            self.stopped, self._held = min(found, key=starts.__getitem__), ""
            return text[: starts[self.stopped]] + self.stopped * (self.stopped in self._kept_stop)
        partial = (at for at in range(len(text)) for stop in self._stop if stop.startswith(text[at:]))
        cut = next(partial, len(text)) if self._stop else len(text)
        self._held = text[cut:]
        return text[:cut]


def spelling_of(tokenizer: Any, token: int) -> tuple[str, bytes]:
    """A token's text within a longer one, and its bytes, which may be parts of characters."""
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if BROKEN in text:
        name = tokenizer.convert_ids_to_tokens(token)
        if isinstance(name, bytes):
            return text, name
        if byte := _BYTE_TOKEN.fullmatch(name):
            return text, bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF for letter in name):
            return text, bytes(_BYTE_OF[letter] for letter in name)
    elif twice := tokenizer.decode([token] * 2, skip_special_tokens=True, clean_up_tokenization_spaces=False):
        text = twice[len(text) :]  # at the start of a text, a token loses its space
    return text, text.encode()


def logprob_of(tokenizer: Any, token: int, value: float | None, alternatives: tuple[Logprob, ...] = ()) -> Logprob:
    text, spelling = spelling_of(tokenizer, token)
    return Logprob(text, value, alternatives, None if spelling == text.encode() else spelling, token)


class Echo:
    def __init__(
        self, tokens: list[int], text: str | None, tokenizer: Any, special: Mapping[int, str], is_scored: bool
    ) -> None:
        """`text` is the prompt as it was given, if not as ids. It comes back unchanged, however it decodes.

        A character that the ids leave incomplete is left to the answer. `special` are the special tokens.
        """
        detokenizer = Detokenizer(tokenizer)
        self._texts = [detokenizer.add(token) for token in tokens]
        self._texts[-1] += detokenizer.finish().rstrip(BROKEN)
        if text is not None:
            starts = list(_starts(text, self._texts, [special.get(token) for token in tokens]))
            self._texts = [text[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        self.logprobs = [logprob_of(tokenizer, tokens[0], None)] if is_scored else []

    def deltas(self) -> list[TokenDelta]:
        if not self.logprobs:
            return [TokenDelta("".join(self._texts))]
        return [TokenDelta(text, logprob) for text, logprob in zip(self._texts, self.logprobs, strict=True)]


def _starts(text: str, decoded: list[str], special: list[str | None]) -> Iterator[int]:
    """Where each token begins in `text`, which may spell a special one, and lack a space that the tokenizer added."""
    start = 0
    for piece, spelling in zip(decoded, special, strict=True):
        yield start
        candidates = spelling or piece, piece, piece.removeprefix(" ")
        start += len(next((each for each in candidates if text.startswith(each, start)), piece))

"""From tokens, one at a time, to the text that can be shown so far."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """Holds back half a character, and whatever could be the start of a stop string."""

    def __init__(self, tokenizer: Any, stop: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._stop = [text for text in stop if text]
        self._tokens = list(after)  # the last piece decoded, for context, then those not decoded yet
        self._decoded = len(after)
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._undecoded()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        del self._tokens[: self._decoded]
        self._decoded = len(self._tokens)
        return self._release(self._held + piece)

    def finish(self) -> str:
        if self.stopped:
            return ""
        text = self._release(self._held + self._undecoded())
        return text + self._held

    def _undecoded(self) -> str:
        """A token's text depends on the one before it, so decode both and take the difference."""
        known, whole = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._tokens[: self._decoded], self._tokens)
        )
        return whole[len(known) :]

    def _release(self, text: str) -> str:
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        partial = (size for stop in self._stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - max(partial, default=0)
        self._held = text[cut:]
        return text[:cut]

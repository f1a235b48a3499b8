"""A prompt as the deltas that go before its answer."""

from collections.abc import Iterator, Mapping
from typing import Any

from spanwise.frontend.detokenizer import BROKEN, Detokenizer, spelling_of
from spanwise.engine.events import Logprob, TokenDelta


def logprob_of(tokenizer: Any, token: int, value: float | None, alternatives: tuple[Logprob, ...] = ()) -> Logprob:
    text, spelling = spelling_of(tokenizer, token)
    return Logprob(text, value, alternatives, None if spelling == text.encode() else spelling)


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

    @property
    def next_to_score(self) -> int | None:
        """The position of the first token that still lacks its log probability."""
        return len(self.logprobs) if 0 < len(self.logprobs) < len(self._texts) else None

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

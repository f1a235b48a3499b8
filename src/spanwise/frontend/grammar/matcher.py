"""One answer's place in its grammar."""

from typing import TYPE_CHECKING

import numpy as np

from spanwise.findings import SpanwiseError, refusal

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    def __init__(self, matcher: "LLMatcher", subject: str = "schema") -> None:
        """`subject` is what an error calls the grammar."""
        self._matcher, self._subject = matcher, subject

    def allowed(self, vocabulary: int) -> np.ndarray:
        """Whether each token may come next. Logits may have more columns than the tokenizer has tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    def advance(self, token: int) -> bool:
        """Returns whether nothing can follow. Raises if the grammar has run into one of llguidance's limits."""
        if not self._matcher.consume_token(token):
            raise unhonoured(self._matcher.get_error(), self._subject)
        return self._matcher.is_stopped()

    def after(self, token: int) -> "Matcher":
        """A copy that has taken one more token."""
        copy = self._matcher.deep_copy()
        copy.consume_token(token)
        return Matcher(copy, self._subject)


def unhonoured(error: str, subject: str = "schema") -> SpanwiseError:
    """`error` is llguidance's, which goes on to quote the grammar or the parser's state."""
    reason = " ".join(error.partition("\n   ")[0].partition("\n<")[0].rpartition("compile JSON schema: ")[2].split())
    if details := next((line for line in error.splitlines() if line.startswith("error: ")), ""):
        reason = f"{reason} {details.removeprefix('error: ')}"
    reason = reason.partition(". Enable")[0]  # an option that only llguidance's own callers have
    reason = "no answer fits it" if reason.startswith("NoExtension") else reason[:300].rstrip(".")
    return refusal("usage", f"the {subject} can't be honoured: {reason}.", "simplify it")

"""What guesses tokens."""

from typing import Protocol

from spanwise.engine.sequence import Sequence

DRAFT_LENGTHS = (3, 7)  # with the last token, a row of a step has one more


class Drafter(Protocol):
    is_free: bool  # its drafts cost next to nothing, so they are judged even when they aren't verified

    def outlook(self, sequence: Sequence) -> list[int]:
        """For each token that it could draft, a class of guesses that are about as often right."""

    def propose(self, sequences: list[Sequence], length: int) -> list[list[int]]:
        """At most `length` tokens to follow each sequence."""

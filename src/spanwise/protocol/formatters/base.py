"""What the server needs of a response's format."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from spanwise.engine.events import Finished, TokenDelta
from spanwise.findings import Finding

Json = dict[str, Any]


class Formatter(ABC):
    """One is made for each response. It is asked either for `whole`, or for the events of a stream."""

    @abstractmethod
    def whole(self, deltas: Sequence[Sequence[TokenDelta]], finished: Mapping[int, Finished]) -> Json:
        """Both are by the index of their choice."""

    @abstractmethod
    def opening(self, choices: int, prompt_tokens: int) -> Iterable[Json]: ...

    @abstractmethod
    def events(self, index: int, event: TokenDelta | Finished) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: Json) -> Iterable[Json]:
        """`error` is the body that the response would have had, had the stream not begun."""

    def note(self, finding: Finding) -> Iterable[Json]:
        """Take a note on the prompt, before the answer. Returns its events, if the format has a place for it."""
        return ()

    def keep_alive(self) -> str:
        """What a stream gets when there has been nothing to send for a while, also before its `opening`."""
        return ": keep-alive\n\n"  # a comment, which every reader of server-sent events passes over

    def line(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def last_line(self) -> str:
        return ""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)

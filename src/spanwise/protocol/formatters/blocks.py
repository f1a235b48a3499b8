"""An answer as a list of blocks, each of which is opened, added to and closed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from spanwise.engine.events import Finished, TokenDelta, ToolCall
from spanwise.findings import Finding
from spanwise.protocol.formatters.base import Formatter, Json
from spanwise.protocol.formatters.timings import timings_of

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockFormatter(Formatter):
    """For the APIs that have one choice."""

    def __init__(self, notes: Iterable[Finding]) -> None:
        """`notes` are on what the request's translation passed over."""
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._notes = [*notes]

    def note(self, finding: Finding) -> Iterable[Json]:
        self._notes.append(finding)
        return ()

    def whole(self, deltas: Sequence[Sequence[TokenDelta]], finished: Mapping[int, Finished]) -> Json:
        events: list[TokenDelta | Finished] = [*deltas[0], finished[0]]
        for event in events:
            list(self.events(0, event))
        return self._response(finished[0])

    def events(self, index: int, event: TokenDelta | Finished) -> Iterator[Json]:
        if isinstance(event, Finished):
            if self._open:
                self._open.is_cut = event.reason != "stop"
            yield from self._close()
            yield from self._ending(event)
        elif event.call:
            yield from self._extend("call", event.call.arguments, event.call)
            yield from self._close()
        elif event.text or event.reasoning:
            yield from self._extend("text" if event.text else "reasoning", event.text or event.reasoning)

    def _extend(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        """Add to the open block, or to a new one if that is of another kind."""
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(len(self.blocks), kind, call)
            self.blocks.append(self._open)
            yield from self._opened(self._open)
        self._open.pieces.append(text)
        yield from self._added(self._open, text)

    def _extras(self, finished: Finished | None) -> Json:
        """The fields of a finished response that are beyond its API."""
        findings = {"findings": [*map(asdict, self._notes)]} if self._notes else {}
        return {"timings": timings_of(finished), **findings} if finished else {}

    def _close(self) -> Iterable[Json]:
        block, self._open = self._open, None
        return self._closed(block) if block else ()

    @abstractmethod
    def _response(self, finished: Finished | None) -> Json: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _added(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _ending(self, finished: Finished) -> Iterable[Json]: ...

"""What the scheduler and the KV cache agree on: its size, and where a step's tokens are in it."""

from dataclasses import dataclass, field

PAGE_SIZE = 16  # tokens
NO_PAGE = -1  # in a page table, for tokens that have left their window

# How many tokens a layer attends to, or None for all. Layers with one window form a group, and share page tables.
Window = int | None


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class CacheSize:
    pages: dict[Window, int] = field(default_factory=dict)  # of each group
    states: int = 0  # slots, each for the recurrent state of one sequence in all the layers that have one


@dataclass(frozen=True)
class RowMetadata:
    """One sequence's place in the KV cache for one step."""

    start: int  # how many of its tokens the cache has before the step
    tables: dict[Window, list[int]]  # the page for each `PAGE_SIZE` of its tokens
    copies: dict[Window, tuple[int, int]] = field(default_factory=dict)  # a shared page, and its own copy to make
    state_from: int = 0
    state_to: int | None = None  # None drops the state that the step computes


@dataclass(frozen=True)
class AttentionMetadata:
    """A step is a rectangle: each row reads `count` new tokens. Either all rows start at 0, or none does."""

    rows: tuple[RowMetadata, ...]
    count: int
    extra_padding: int = 0
    verifies: bool = False  # the tokens after each row's first are drafts
    is_captured: bool = False  # its shape is that of a graph, which each stage of a pipeline may replay
    scores: bool = False  # the log probabilities of the tokens that it reads are wanted

    @property
    def keeps_all_logits(self) -> bool:
        return self.verifies or self.scores

    @property
    def past(self) -> int:
        """The length to which each row's earlier tokens are padded, on the left."""
        return max(row.start for row in self.rows) + self.extra_padding

    @property
    def is_padded(self) -> bool:
        return min(row.start for row in self.rows) < self.past

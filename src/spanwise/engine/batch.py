"""What the scheduler and the worker exchange, as plain data: a step's batch, its outputs, and the limits on both."""

from dataclasses import dataclass, field
from typing import Literal

from spanwise.engine.events import Failed, FinishReason

PAGE_SIZE = 16  # tokens
NO_PAGE = -1  # in a block table, for tokens that have left their window
MAX_SEQUENCES = 64  # that run at once, for each stage of a pipeline

# How many tokens a layer attends to, or None for all. Layers with one window form a group, and share block tables.
Window = int | None
Group = Window | Literal["states"]  # the layers that share a pool of pages, or of slots for recurrent states
# What is added to a token's index to give its position: one number, or one for each axis of multimodal positions.
Shift = tuple[int, ...]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class CacheSize:
    pages: dict[Window, int] = field(default_factory=dict)  # of each group
    states: int = 0  # slots, each for the recurrent state of one sequence in all the layers that have one


@dataclass(frozen=True)
class StepLimits:
    """What the worker can run, in the memory that it has."""

    context: int = 0  # sequences in a batch are shorter. A longer one goes to `generate()`
    prefill_tokens: int = 0  # in one step
    atomic_tokens: int = 0  # of one sequence, in the step that has one of its atomic spans
    scored_tokens: int = 0  # in one step, of prompts whose log probabilities are wanted, since each has logits
    chunks: bool = True  # prefill may be chunked. If not, a sequence gets one token a step after its first
    sequences: int = MAX_SEQUENCES  # that run at once, for each stage
    stages: int = 1
    runs_ahead: bool = False  # a step is scheduled while the one before it runs, before that one's tokens are known
    snapshot_interval: int = 1024  # the fewest tokens between a long prompt's regular snapshots
    streams_from: int = 0  # from this many tokens in a step, offloaded experts are copied to the GPU. 0 for never


@dataclass(frozen=True)
class CacheLocation:
    """One sequence's place in the KV cache for one step."""

    start: int  # how many of its tokens the cache has before the step
    tables: dict[Window, list[int]]  # the page for each `PAGE_SIZE` of its tokens
    copies: dict[Window, tuple[int, int]] = field(default_factory=dict)  # a shared page, and its own copy to make
    state_from: int = 0
    state_to: int | None = None  # None drops the state that the step computes
    states_before_drafts: tuple[int, ...] = ()  # for each draft token, the slot for the state to go back to


@dataclass(frozen=True)
class Row:
    """One sequence's part of a step: a chunk of its prompt, or its last token with any draft tokens."""

    id: int
    location: CacheLocation
    tokens: list[int]  # empty when scheduled ahead: the worker fills in the token that it has just sampled
    drafts: int = 0  # how many draft tokens there are, at the end of `tokens`
    attempt: int = 0  # counts the sequence's preemptions
    is_atomic: bool = False  # it begins with an atomic span, such as a picture, and has all of that
    is_isolated: bool = False  # it repeats a step that failed, in a forward pass of its own
    position_shift: Shift = ()  # after a picture that has fewer positions than tokens
    padding: int = 0  # how many of the last draft tokens only fill the row up to the step's depth

    @property
    def count(self) -> int:
        return len(self.tokens) or 1

    @property
    def stop(self) -> int:
        """The sequence's length in the cache after the step."""
        return self.location.start + self.count


@dataclass(frozen=True)
class Swap:
    """Copies between pages of the KV cache and pages in host memory, pair by pair."""

    group: Group
    to_host: bool
    pages: list[int] = field(default_factory=list)
    host_pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...] = ()
    uses_generate: bool = False  # its one row can't be batched: it has no pages, and gets all the memory
    ended: tuple[int, ...] = ()  # the sequences that the worker can forget
    swaps: tuple[Swap, ...] = ()  # to make in this order, before any row runs


@dataclass(frozen=True)
class Sample:
    """A token. If they were asked for, the log probabilities are the model's own, before penalties and temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass
class Output:
    """What a step has made of one row."""

    id: int
    samples: list[Sample] = field(default_factory=list)  # new tokens: one, and each draft token that was accepted
    scores: list[Sample] = field(default_factory=list)  # prompt logprobs
    ending: FinishReason | Failed | None = None
    # The row is discarded, and must be run again: in a forward pass of its own, or by `generate()`.
    retry: Literal["isolated", "generate"] | None = None
    position_shift: Shift = ()  # found by a prefill that went through `generate()`
    pooled: bytes = b""  # an embedding or a score: float32, little-endian
    drafted: int = 0  # draft tokens that the step verified
    accepted: int = 0  # of those

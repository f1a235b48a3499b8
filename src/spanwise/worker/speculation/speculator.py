"""Sets speculation up, and decides for each decode step whether it gets draft tokens, and how many."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from spanwise.checkpoint.assistant import is_assistant
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.config import MTP
from spanwise.engine.batch import CacheLocation, Row
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, SpanwiseError, summary
from spanwise.planning.speculation import no_speculation
from spanwise.runtime.loader import Loader
from spanwise.verify import is_fatal
from spanwise.worker.batching import Batching, start_batching
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.mtp_layer import Tap
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.speculation.assistant import AssistantDrafter
from spanwise.worker.speculation.depth import DepthPolicy, load_of
from spanwise.worker.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from spanwise.worker.speculation.mtp import MtpDrafter
from spanwise.worker.step_graphs import ROWS


class _Draft(NamedTuple):
    start: int  # the sequence's length before it
    groups: list[int]
    tokens: list[int]


def _groups(drafter: Drafter, sequence: Sequence) -> list[int]:
    """No draft token goes beyond the answer's last."""
    return drafter.confidence_groups(sequence)[: max(sequence.tokens_to_come - 1, 0)]


def _filled(row: Row, draft: list[int]) -> Row:
    padding = row.drafts - len(draft)
    return replace(row, tokens=row.tokens[:1] + draft + row.tokens[:1] * padding, padding=padding)


class Speculator:
    """Gives the scheduler a step's depth and the worker its drafts, and tells the `DepthPolicy` how they fared."""

    def __init__(
        self,
        drafter: Drafter,
        batching: Batching,
        notify: Callable[[Finding], None],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """If the drafter fails, speculation ends, and `on_failure` is called."""
        self.depths, self.policy = drafter.depths, DepthPolicy(probes=not drafter.is_free)
        self._drafter: Drafter | None = drafter
        self._budget, self._fast, self._notify, self._on_failure = batching.budget, batching.fast, notify, on_failure
        self._sequences: dict[int, Sequence] = {}  # by id, those that a depth has been chosen for
        self._unjudged: dict[int, _Draft] = {}
        self._stepped_at: dict[int, float] = {}  # when each one's last step ended

    def depth(self, sequences: list[Sequence], most: int) -> int:
        if not (self._drafter and (depths := [each for each in self._possible_depths(sequences) if each <= most])):
            return 0
        for sequence in sequences:
            self._sequences[sequence.id] = sequence
            self._judge(sequence)
        groups = {sequence: _groups(self._drafter, sequence) for sequence in sequences}
        if self._drafter.is_free:
            self._propose(sequences, [], 1)
        return self.policy.choose(groups, depths)

    def with_drafts(self, rows: list[Row]) -> list[Row]:
        """The step's rows, with draft tokens in place of their padding."""
        if not (verifying := [row for row in rows if row.drafts]):
            return rows
        sequences, locations = [self._sequences[row.id] for row in verifying], [row.location for row in verifying]
        drafts = self._propose(sequences, locations, verifying[0].drafts)
        return [_filled(row, drafts[row.id]) if row.id in drafts else row for row in rows]

    def note_step(self, rows: list[Row], has_failed: bool) -> None:
        """Time a step that only decodes. That counts from its sequence's last, so it has the host's work too."""
        now, began, depth = perf_counter(), self._stepped_at.get(rows[0].id), rows[0].drafts
        self._stepped_at |= {row.id: now for row in rows}
        if began is not None and all(row.count == 1 + depth for row in rows):
            seconds = math.inf if has_failed and depth else now - began  # it may have no room for its drafts
            load = load_of([row.location.start + 1 for row in rows])
            self.policy.times.note(load, depth, seconds, self._fast.awaits_graph(len(rows), 1 + depth))

    def forget(self, number: int) -> None:
        for records in (self._sequences, self._unjudged, self._stepped_at):
            records.pop(number, None)

    def _propose(self, sequences: list[Sequence], locations: list[CacheLocation], depth: int) -> dict[int, list[int]]:
        """The drafts by id, each cut to its sequence's own depth."""
        if not (drafter := self._drafter):
            return {}
        try:
            proposed = drafter.propose(sequences, locations, depth)
        except Exception as error:
            if is_fatal(error):
                raise
            self._drafter = None
            self._on_failure()
            self._notify(no_speculation(f"drafting failed ({summary(error)})"))
            return {}
        drafts = {}
        for sequence, tokens in zip(sequences, proposed, strict=True):
            if groups := _groups(drafter, sequence):
                drafts[sequence.id] = draft = tokens[: self.policy.own_depth(sequence, groups)]
                self._unjudged[sequence.id] = _Draft(len(sequence.tokens), groups, draft)
        return drafts

    def _judge(self, sequence: Sequence) -> None:
        """Compare its last draft with the tokens that have come. One that the drafter didn't make is rejected."""
        if (draft := self._unjudged.get(sequence.id)) and (actual := sequence.tokens[draft.start :]):
            del self._unjudged[sequence.id]
            self.policy.note_draft(sequence, draft.groups, [*map(operator.eq, draft.tokens, actual)] or [False])

    def _possible_depths(self, sequences: list[Sequence]) -> list[int]:
        """A step may take the memory of the largest plain one, or of one sequence's deepest draft, and has a graph."""
        limits, rows = self._budget.limits, self._budget.passes.decode_rows
        padded = next((each for each in ROWS if each >= len(sequences)), len(sequences))
        tokens = min(max(rows, 1 + self.depths[-1]), limits.prefill_tokens)
        room = limits.context - max(len(sequence.tokens) for sequence in sequences)
        return [depth for depth in self.depths if 1 + depth <= min(room, tokens // len(sequences), ROWS[-1] // padded)]


_DRAFT_CONTEXTS = 2  # any number above 1 lets it draft for several sequences in a step


@dataclass(frozen=True)
class Speculation:
    """What drafts: a draft model, the model's own MTP head, or without either, n-grams."""

    draft: Loader | None = None
    head: MtpHead | None = None
    is_asked: bool = True  # if it is only the default, doing without it is worth a note and no warning

    @classmethod
    def planned(
        cls, loader: Loader, model: Any, notify: Callable[[Finding], None], draft: Loader | None = None
    ) -> "Speculation | None":
        """As the plan has it. An MTP head is loaded here, beside `model`. `draft` saves planning that again."""
        if loader.plan.speculation != MTP:
            return cls(draft or loader.for_draft()) if loader.plan.speculation else None
        speculation = cls(is_asked=loader.checkpoint.options.asks_to_speculate)
        try:
            return replace(speculation, head=loader.load_head(model, notify))
        except SpanwiseError as error:
            if speculation.is_asked or is_fatal(error):
                raise
            speculation.report(notify, no_speculation(error.findings[0].message.rstrip(".")))
            return None

    def stored_for(self, model: Any) -> MtpHead | Tap | None:
        """What the model's steps must store something for. An assistant reads the output of its final norm."""
        return (model.get_decoder().norm, "output") if self.draft and is_assistant(self.draft.checkpoint) else self.head

    def report(self, notify: Callable[[Finding], None], finding: Finding) -> None:
        notify(finding if self.is_asked else Finding(finding.cause, finding.message, severity="note"))


def start_speculation(
    speculation: Speculation, batching: Batching | None, notify: Callable[[Finding], None]
) -> Speculator | None:
    report = partial(speculation.report, notify)
    stop_storing = batching.head.close if batching and batching.head else lambda: None
    try:
        if batching is None:
            raise Unbatchable("this model answers with its own generate()")
        batching.prove_verifying()
        drafter: Drafter = MtpDrafter(batching) if speculation.head else NgramDrafter()
        if speculation.draft:
            drafter = _drafter_of(speculation.draft, batching, notify)
        return Speculator(drafter, batching, report, stop_storing)
    except Unbatchable as reason:
        stop_storing()
        report(no_speculation(reason))
        return None


def _drafter_of(loader: Loader, target: Batching, notify: Callable[[Finding], None]) -> Drafter:
    model: Any = loader.load(notify)
    if is_assistant(loader.checkpoint):
        return AssistantDrafter(target, model)
    try:
        batching = start_batching(model, {}, _DRAFT_CONTEXTS, RankGroup.for_loaded(loader, model))
    except Unbatchable as reason:
        raise Unbatchable(f"the draft model can't be batched: {reason}") from reason
    if not batching.budget.limits.chunks:
        raise Unbatchable("the draft model reads only one token at a time after its prompt")
    batching.allocate(samples=False)  # it drafts its likeliest tokens
    for note in batching.fast.take_notes():
        notify(Finding(note.cause, f"for the draft model, {note.message}", severity="note"))
    return ModelDrafter(batching, target.trial.vocabulary)

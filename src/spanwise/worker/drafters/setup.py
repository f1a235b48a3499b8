"""Sets speculation up for a loaded model, or says why it can't be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spanwise.worker.batching import Batching, start_batching
from spanwise.worker.cache.spec import Unbatchable
from spanwise.worker.rank_group import Executor
from spanwise.worker.drafters.draft_model import ModelDrafter
from spanwise.worker.drafters.drafter import Drafter
from spanwise.worker.drafters.ngram import NgramDrafter
from spanwise.worker.drafters.speculator import Speculator, no_speculation
from spanwise.findings import Finding
from spanwise.runtime.loader import Loader

_DRAFT_CONTEXTS = 2  # any number above 1 lets it draft for several sequences in a step


@dataclass(frozen=True)
class Speculation:
    draft: Loader | None = None  # without one, n-grams


def start_speculation(
    speculation: Speculation, batching: Batching | None, notify: Callable[[Finding], None]
) -> Speculator | None:
    try:
        if batching is None:
            raise Unbatchable("this model answers with its own generate()")
        _require_rewinding(batching, "this model")
        if not batching.verifies_drafts():
            raise Unbatchable("this model doesn't give the right logits for several new tokens at once")
        draft = speculation.draft
        return Speculator(_drafter_of(draft, batching, notify) if draft else NgramDrafter(), batching, notify)
    except Unbatchable as reason:
        notify(no_speculation(reason))
        return None


def _drafter_of(loader: Loader, target: Batching, notify: Callable[[Finding], None]) -> Drafter:
    model: Any = loader.load(notify)
    try:
        batching = start_batching(model, {}, _DRAFT_CONTEXTS, Executor.for_loaded(loader, model))
    except Unbatchable as reason:
        raise Unbatchable(f"the draft model can't be batched: {reason}") from reason
    _require_rewinding(batching, "the draft model")
    batching.allocate()
    for note in batching.fast.take_notes():
        notify(Finding(note.cause, f"for the draft model, {note.message}", severity="note"))
    return ModelDrafter(batching, target.trial.vocabulary)


def _require_rewinding(batching: Batching, who: str) -> None:
    if batching.budget.size.states:
        raise Unbatchable(f"{who} has a recurrent state, which can't be taken back after a wrong guess")
    if not batching.budget.limits.chunks:
        raise Unbatchable(f"{who} reads only one token at a time after its prompt")

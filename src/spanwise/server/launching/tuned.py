"""Places a model in the layout that `spanwise tune` has chosen, where the other models leave room for that."""

from collections.abc import Callable
from dataclasses import dataclass

from spanwise.findings import Finding, SpanwiseError, listing, raise_errors
from spanwise.server.launching.placing import Placement, Plans
from spanwise.tuning.choices import Choice, choices_for
from spanwise.tuning.lookup import Tuned, look_up
from spanwise.utils.subprocesses import Start

Place = Callable[[Plans], tuple[Placement, list[str]]]  # gives a placement, and the models to unload for it


@dataclass(frozen=True)
class _Known:
    usual: Plans
    choices: list[Choice]
    tuned: Tuned
    plans: Plans  # in the tuned layout


class TunedLayouts:
    def __init__(self, start: Start | None) -> None:
        self._start = start
        self._known: dict[str, _Known] = {}  # by uid, so that loading a model again examines nothing

    def place(self, uid: str, usual: Plans, place: Place) -> tuple[Placement, list[str], Finding | None]:
        """What `place` gives, and a note on tuning. A tuned layout never unloads more models than the usual one."""
        known = self._look_up(uid, usual)
        if not known.tuned.choice:
            return *place(usual), known.tuned.note
        try:
            placement, in_the_way = place(known.plans)
            raise_errors(placement.errors)
        except SpanwiseError as error:
            return *place(usual), known.tuned.instead(usual.config, error.findings[0].message).note
        if in_the_way:
            other, in_its_way = place(usual)
            if not other.errors and len(in_its_way) < len(in_the_way):
                why = f"it would unload {listing(in_the_way)}."
                return other, in_its_way, known.tuned.instead(usual.config, why).note
        return placement, in_the_way, known.tuned.note

    def _look_up(self, uid: str, usual: Plans) -> _Known:
        known, choices = self._known.get(uid), choices_for(usual.config.model)
        if not (known and known.usual is usual and known.choices == choices):
            tuned = look_up(usual.config, self._start)
            plans = Plans(tuned.config, usual.changed, usual.on_demand)
            known = self._known[uid] = _Known(usual, choices, tuned, plans)
        return known

"""Finds where a model can run beside the others, and which of them must be unloaded first."""

from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from spanwise.config import NO_SPECULATION
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, listing, refusal
from spanwise.planning.plan import Replica
from spanwise.server.launching.budget import HOST, Bytes, Json, MemoryBudget, host_need_of, needs_of
from spanwise.server.launching.state import Place
from spanwise.server.planner_client import PlannerClient
from spanwise.utils.units import format_size

ON_DEMAND_CONTEXT = 32_768  # at most, unless one is asked for: enough for an agent, and leaving room for other models
_REMEMBERED = 8  # placements of one model
_DRIFT = 1.05  # of a GPU's free memory, as a desktop causes, within which a plan stays the best


@dataclass(frozen=True)
class Placement:
    config: EngineConfig  # as it was planned
    plan: Json  # as `spanwise plan --json` has it
    room: Bytes  # that it was planned for

    @property
    def errors(self) -> list[Finding]:
        return [Finding(**finding) for finding in self.plan["findings"] if finding["severity"] == "error"]

    @property
    def needs(self) -> Bytes:
        return dict([*needs_of(self.plan).items(), (HOST, host_need_of(self.plan))])

    @property
    def pinned(self) -> EngineConfig:
        """The config with which a worker arrives at this same plan, and takes no more GPU memory than it says."""
        replicas = tuple(Replica(**each) for each in self.plan.get("replicas", ()))
        config = replace(_held_to(self.config, needs_of(self.plan)), replicas=replicas)
        if self._declines_head:  # which, for this shorter context, the worker might make room for in host memory
            config = replace(config, options=replace(config.options, speculate=NO_SPECULATION))
        return _with_context(config, self.plan["context"]) if self.plan["gpus"] else config

    @property
    def _declines_head(self) -> bool:
        is_weighed = self.config.options.speculate is None and "speculation" in self.plan.get("reasons", ())
        return is_weighed and not self.plan["speculation"]

    def fits_in(self, room: Bytes) -> bool:
        return not self.errors and all(size <= room.get(place, 0) for place, size in self.needs.items())

    def is_as_good_as(self, best: "Placement") -> bool:
        """Other models must change neither its answers, through its dtype, nor how much of it runs on the CPU."""
        return self.plan["dtype"] == best.plan["dtype"] and self.plan["cpu_weights"] <= best.plan["cpu_weights"]

    def had_as_much_as(self, room: Bytes, drift: float = 1) -> bool:
        return all(size <= drift * self.room.get(place, 0) for place, size in room.items() if place != HOST)


@dataclass
class Plans:
    """Those that have been made for one model, so that loading it again needs none."""

    config: EngineConfig
    changed: float | None  # when its files last did
    on_demand: bool
    best: Placement | None = None  # with every model unloaded that may be
    others: deque[Placement] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))


class Placer:
    def __init__(self, planner: PlannerClient, budget: MemoryBudget) -> None:
        self._planner, self._budget = planner, budget

    def best(self, plans: Plans, unloadable: Sequence[str]) -> Placement:
        """The placement with all of these models unloaded. It may have errors."""
        room = self._room(unloadable)
        if plans.best and plans.best.fits_in(room) and plans.best.had_as_much_as(room, _DRIFT):
            return plans.best
        best = self._plan(plans.config, room)
        context = min(best.plan["longest_context"] or 0, ON_DEMAND_CONTEXT)
        if plans.on_demand and best.plan["gpus"] and context > best.plan["context"]:
            longer = self._plan(_with_context(plans.config, context), room)
            best = best if longer.errors else longer
        if best.errors and self._budget.claims.keys() - unloadable:
            best = self._naming_the_others(best, unloadable)
        plans.best = best
        plans.others.clear()
        return best

    def make_room(self, plans: Plans, unloadable: Sequence[str]) -> tuple[Placement, list[str]]:
        """A placement, and the models to unload for it: as far as possible the first of these."""
        best = self.best(plans, unloadable)
        if best.errors:
            return best, []
        for count in range(len(unloadable)):
            if found := self._within(plans, best, self._room(unloadable[:count])):
                return found, self._in_the_way(found, unloadable[:count])
        return best, self._in_the_way(best, unloadable)

    def as_before(self, config: EngineConfig, place: Place) -> Placement:
        """On the same GPUs as before a restart, and with no more of them."""
        room, needs = self._room(()), dict(zip(place.gpus, place.needs, strict=False))
        if any(room.get(index, 0) < max(size, 1) for index, size in needs.items()):
            raise refusal("out-of-memory", "the GPUs that it ran on no longer have room for it.")
        return self._plan(_held_to(config, needs), room)

    def _within(self, plans: Plans, best: Placement, room: Bytes) -> Placement | None:
        """A placement that is as good as the best. The planner is asked only where it may have a new answer."""
        for known in (best, *plans.others):
            if known.fits_in(room) and known.is_as_good_as(best):
                return known
        least = sum(gpu["weights"] + gpu["cache"] for gpu in best.plan["gpus"])
        is_too_small = sum(room.values()) - room[HOST] < least or room[HOST] < best.needs[HOST]
        has_failed = (each.errors or not each.is_as_good_as(best) for each in plans.others if each.had_as_much_as(room))
        if is_too_small or any(has_failed):
            return None
        found = self._plan(_with_context(plans.config, best.plan["context"]), room, with_remedies=False)
        plans.others.append(found)
        return found if found.fits_in(room) and found.is_as_good_as(best) else None

    def _in_the_way(self, placement: Placement, models: Sequence[str]) -> list[str]:
        """Those that must go for it. The later ones are spared first."""
        needed = list(models)
        for uid in reversed(models):
            if placement.fits_in(self._room(rest := [each for each in needed if each != uid])):
                needed = rest
        return needed

    def _naming_the_others(self, refused: Placement, unloadable: Sequence[str]) -> Placement:
        """If models that were launched by hand are all that stands in its way, say which."""
        if any(error.cause != "out-of-memory" for error in refused.errors):
            return refused
        models = [*unloadable, *(uid for uid in self._budget.claims if uid not in unloadable)]
        alone = self._plan(refused.config, self._room(models), with_remedies=False)
        others = [uid for uid in self._in_the_way(alone, models) if uid not in unloadable]
        if alone.errors or not others:
            return refused
        short = (
            f"{format_size(size)} on {'the CPU' if place == HOST else f'GPU {place}'}, which has {format_size(left)}"
            for place, size in alone.needs.items()
            if size > (left := refused.room.get(place, 0))
        )
        names = listing(others, 8)
        message = f"the model needs {'; and '.join(short)} left beside what was launched by hand: {names}."
        remedies = [each for each in refused.plan["remedies"] if not each["new_gpus"]]
        fix = "; or ".join([f"stop {names}", *(f"launch it with {each['text']}" for each in remedies[:2])])
        findings = [asdict(Finding("out-of-memory", message, fix))]
        findings += (each for each in refused.plan["findings"] if each["severity"] != "error")
        return replace(refused, plan=refused.plan | {"findings": findings, "remedies": remedies})

    def _plan(self, config: EngineConfig, room: Bytes, with_remedies: bool = True) -> Placement:
        """A GPU that would hold none of the model is left out, or it would lose a reserve to the worker."""
        for index in () if config.options.chooses_gpus else config.options.gpus or ():
            if index not in room:
                allowed = listing((str(place) for place in room if place != HOST), 16)
                fix = f"choose from {allowed}" if allowed else "leave gpus out to run on the CPU"
                raise refusal("usage", f"this server has no GPU {index} to use.", fix)
        placement = Placement(config, self._planner.plan(config, room, with_remedies), room)
        used = [gpu["index"] for gpu in placement.plan["gpus"] if gpu["weights"]]
        if placement.errors or not 0 < len(used) < len(placement.plan["gpus"]):
            return placement
        fewer = self._plan(replace(config, options=replace(config.options, gpus=used)), room, with_remedies=False)
        return placement if fewer.errors else fewer

    def _room(self, without: Sequence[str]) -> Bytes:
        return self._budget.room(self._planner.gpus(), without)


def place_of(plan: Json | None) -> Place | None:
    needs = needs_of(plan) if plan else {}
    return Place(gpus=list(needs), needs=list(needs.values())) if needs else None


def _held_to(config: EngineConfig, needs: dict[int, int]) -> EngineConfig:
    limits: dict[int | str, int | str] = {str(index): size for index, size in needs.items()}
    return replace(config, options=replace(config.options, gpus=list(needs) or None, max_memory=limits))


def _with_context(config: EngineConfig, context: int) -> EngineConfig:
    return replace(config, options=replace(config.options, requested_context=context))

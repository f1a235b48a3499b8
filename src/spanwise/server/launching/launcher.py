"""Starts and stops a server's models, each in a worker of its own, and records those that were launched by hand."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal
from spanwise.server.launching.budget import MemoryBudget, claim_of
from spanwise.server.launching.catalog import Catalog, Listing
from spanwise.server.launching.damage import DamageRecord
from spanwise.server.launching.placing import Placement, Placer, Plans, place_of
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.launching.state import Entry, Place, StateFile
from spanwise.server.launching.tuned import TunedLayouts
from spanwise.server.launching.turns import Usage
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel
from spanwise.tuning.lookup import with_tuned_layout
from spanwise.utils import subprocesses
from spanwise.utils.terminal import show

Start = Callable[[EngineConfig, Listing], ServedModel]


@dataclass(eq=False)
class Launch:
    settings: LaunchSettings
    on_demand: bool = False  # otherwise it was launched by hand, and stays
    has_run: bool = False  # it has run, now or before a restart, so it is kept in the state file even if it fails
    is_configured: bool = False  # the config file launches it, so the state file needn't
    served_model: ServedModel | None = None  # None if it was refused before a worker started
    refused: Sequence[Finding] = ()
    plan: dict[str, Any] | None = None
    tuning: Finding | None = None  # whether it has the layout that `spanwise tune` chose, if there is one
    usage: Usage = field(default_factory=Usage)

    @property
    def failed(self) -> bool:
        return self.served_model is None or self.served_model.status == "failed"

    @property
    def stays_down(self) -> bool:
        """A request doesn't replace a launch by hand that has run, since it would load with other settings."""
        return self.failed and self.has_run and not self.on_demand

    @property
    def place(self) -> Place | None:
        return None if self.failed else place_of(self.plan)


class Launcher:
    def __init__(
        self,
        catalog: Catalog,
        limits: LoadOptions,
        state: StateFile | None,
        registry: ModelRegistry,
        planner: PlannerClient,
        start: Start,
        fork: subprocesses.Start | None = None,
    ) -> None:
        """`limits` has the operator's --gpus and --max-memory, which bound all the models together."""
        self.catalog, self._state = catalog, state
        self._registry, self._planner, self._start = registry, planner, start
        self._budget = MemoryBudget(limits)
        self._placer = Placer(planner, self._budget)
        self._fork, self._tuned = fork, TunedLayouts(fork)
        self._plans: dict[str, Plans] = {}  # by uid
        self._lock = threading.RLock()  # no two launches may be planned into the same memory
        self.launches: dict[str, Launch] = {}
        self.damage = DamageRecord()

    @property
    def loaded_on_demand(self) -> dict[str, Launch]:
        return {uid: each for uid, each in list(self.launches.items()) if each.on_demand and not each.failed}

    def gpus(self) -> list[dict[str, Any]]:
        return self._budget.accounts(self._planner.gpus())

    def plan(self, uid: str, settings: LaunchSettings) -> dict[str, Any]:
        """A plan as `spanwise plan --json` has it, for the memory that the models launched by hand leave."""
        listing = self.catalog.listing(uid)
        plans = Plans(self.catalog.config_for(listing, settings), None, on_demand=False)
        unloadable = [*self.loaded_on_demand]
        with self.damage.learning(listing.folder):
            placement, _, note = self._tuned.place(uid, plans, lambda each: (self._placer.best(each, unloadable), []))
        self.damage.learn(listing.folder, placement.errors)
        return _shown(placement, listing, note)

    def can_run(self, listing: Listing) -> bool:
        """As far as is known without planning it: by its files, and by its last plan for as much memory as there is."""
        if listing.folder and (listing.folder.findings or self.damage.of(listing.folder)):
            return False
        plans = self._plans.get(listing.uid)
        if not (plans and plans.on_demand and plans.changed == _changed(listing) and plans.best and plans.best.errors):
            return True
        return not plans.best.had_as_much_as(self._budget.room(self._planner.gpus(), [*self._budget.claims]))

    def try_launch(self, listing: Listing, launch: Launch, unloadable: Sequence[str] = ()) -> list[str]:
        """Start its worker; or else return those of `unloadable` that must be unloaded first.

        Raises if it wouldn't run even then. A launch by hand leaves that refusal on record.
        """
        with self._lock:
            self._release_failed()
            uid, before = listing.uid, self.launches.get(listing.uid)
            is_running = before is not None and not before.failed
            if before and is_running and not before.on_demand:
                raise refusal("usage", f"{uid} has been launched already.", "stop it first")
            launch.has_run |= before is not None and before.has_run and not before.on_demand
            config = self.catalog.config_for(listing, launch.settings)
            try:
                config, in_the_way = self._place(listing, config, launch, unloadable)
            except SpanwiseError as error:
                if not (launch.on_demand or is_running):
                    self._keep_refused(uid, launch, error)
                    self._record()
                raise
            if in_the_way:
                return in_the_way
            if self._state and not launch.on_demand:  # if it can't be kept, nothing starts
                self._state.write(_entries(self.launches) | {uid: Entry(launch.settings, place_of(launch.plan))})
            self._run(listing, launch, config)
            if not launch.on_demand:
                self._record()
            return []

    def restore(self) -> None:
        """Each model returns to its place. Only then are those that can't planned afresh, with named GPUs first."""
        with self._lock:
            kept = self._state.read() if self._state else {}
            renamed = self.catalog.renamed() if kept else {}
            kept = {renamed.get(uid, uid): entry for uid, entry in kept.items()}
            configured = [each.uid for each in self.catalog.configured if each.stays and each.uid not in kept]
            kept |= dict.fromkeys(configured, Entry(LaunchSettings()))
            returning = [(uid, entry.place) for uid, entry in kept.items() if entry.place]
            afresh = [
                (uid, None) for uid in sorted(kept, key=lambda uid: not isinstance(kept[uid].settings.gpus, list))
            ]
            for uid, place in (*returning, *afresh):
                if uid not in self.launches or self.launches[uid].refused:
                    launch = Launch(kept[uid].settings, has_run=True, is_configured=uid in configured)
                    try:
                        listing = self.catalog.listing(uid)
                        config = self.catalog.config_for(listing, launch.settings)
                        self._run(listing, launch, self._place(listing, config, launch, (), place)[0])
                    except SpanwiseError as error:
                        self._keep_refused(uid, launch, error)
            self.launches = {uid: self.launches[uid] for uid in kept}
            if kept:
                self._record_if_possible()

    def stop(self, uid: str) -> None:
        """Stop a model, failing its open requests. A launch that has failed is forgotten."""
        with self._lock:
            if (launch := self.launches.get(uid)) is None:
                raise refusal("model-missing", f"no model {uid!r} has been launched.")
            self._forget(uid)
            if not launch.on_demand:
                self._record()

    def unload(self, uid: str) -> None:
        """Stop a model that was loaded on demand, if it still runs."""
        with self._lock:
            if uid in self.loaded_on_demand:
                self._forget(uid)

    def _place(
        self,
        listing: Listing,
        config: EngineConfig,
        launch: Launch,
        unloadable: Sequence[str],
        place: Place | None = None,
    ) -> tuple[EngineConfig, list[str]]:
        """The worker's config, and the models that are in its way."""
        itself = [listing.uid] * (listing.uid in self.loaded_on_demand)  # a launch by hand replaces that
        if listing.is_alone:
            return with_tuned_layout(config, partial(setattr, launch, "tuning"), self._fork), itself

        def placed(plans: Plans) -> tuple[Placement, list[str]]:
            if place:
                return self._placer.as_before(plans.config, place), []
            return self._placer.make_room(plans, [*dict.fromkeys([*itself, *unloadable])])

        with self.damage.learning(listing.folder):
            plans = self._plans_for(listing, config, launch.on_demand)
            placement, in_the_way, launch.tuning = self._tuned.place(listing.uid, plans, placed)
            launch.plan = _shown(placement, listing, launch.tuning)
            raise_errors(placement.errors)
        return placement.pinned, [*dict.fromkeys([*itself, *in_the_way])]

    def _run(self, listing: Listing, launch: Launch, config: EngineConfig) -> None:
        self._forget(uid := listing.uid)
        if launch.tuning:
            show(replace(launch.tuning, message=f"{listing.names[0]}: {launch.tuning.message}"))
        launch.served_model, launch.usage = self._start(config, listing), Usage()
        self._budget.claims[uid] = claim_of(launch.plan) if launch.plan else {}
        self._registry.add(launch.served_model)
        self.launches[uid] = launch
        threading.Thread(target=self._watch, args=(launch, launch.served_model), daemon=True).start()

    def _plans_for(self, listing: Listing, config: EngineConfig, on_demand: bool) -> Plans:
        known, fresh = self._plans.get(listing.uid), Plans(config, _changed(listing), on_demand)
        if known is None or (known.config, known.changed, known.on_demand) != (config, fresh.changed, on_demand):
            self._plans[listing.uid] = fresh
        return self._plans[listing.uid]

    def _keep_refused(self, uid: str, launch: Launch, error: SpanwiseError) -> None:
        self._forget(uid)
        launch.refused = error.findings
        self.launches[uid] = launch

    def _watch(self, launch: Launch, served_model: ServedModel) -> None:
        """Note when a model is ready, and release its claim on memory if its engine fails for good."""
        with suppress(SpanwiseError):
            served_model.engine.wait_until_ready()
            launch.usage.ready = time.monotonic()
        served_model.engine.wait_until_ended()
        with self._lock:
            self._release_failed()

    def _release_failed(self) -> None:
        for uid, launch in self.launches.items():
            if launch.served_model and launch.failed and uid in self._budget.claims:
                launch.has_run |= launch.served_model.engine.model_info is not None
                launch.served_model.close()
                del self._budget.claims[uid]
                self._plans.pop(uid, None)
                if not launch.on_demand:
                    self._record_if_possible()

    def _forget(self, uid: str) -> None:
        launch = self.launches.pop(uid, None)
        if launch and launch.served_model:
            self._registry.remove(launch.served_model)
        self._budget.claims.pop(uid, None)

    def _record(self) -> None:
        if self._state:
            self._state.write_until_done(_entries(self.launches))

    def _record_if_possible(self) -> None:
        with suppress(SpanwiseError):
            self._record()


def _entries(launches: dict[str, Launch]) -> dict[str, Entry]:
    """Failed launches come last, so that after a restart they can't crowd out the rest."""
    by_hand = [(uid, each) for uid, each in launches.items() if not (each.on_demand or each.is_configured)]
    kept = sorted(((uid, each) for uid, each in by_hand if each.has_run or not each.failed), key=lambda e: e[1].failed)
    return {uid: Entry(launch.settings, launch.place) for uid, launch in kept}


def _changed(listing: Listing) -> float | None:
    return listing.folder.changed if listing.folder else None


def _shown(placement: Placement, listing: Listing, note: Finding | None) -> dict[str, Any]:
    """A client sees the model's name, and not its path."""
    findings = [*placement.plan["findings"], *([asdict(note)] if note else [])]
    return placement.plan | {"model": listing.folder.name if listing.folder else listing.names[0], "findings": findings}

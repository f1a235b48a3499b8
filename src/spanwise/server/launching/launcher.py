"""Launches and stops the models of a folder, each in a worker of its own."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spanwise.engine.config import EngineConfig
from spanwise.engine.templates import BUILT_IN
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal
from spanwise.server.launching.budget import MemoryBudget, claim_of, pinned_to, place_of, within
from spanwise.server.launching.damage import DamageRecord
from spanwise.server.launching.folders import Folder, find_models
from spanwise.server.launching.settings import LaunchSettings, default_settings
from spanwise.server.launching.state import Entry, Place, StateFile
from spanwise.server.names import aliases_of
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel

_RETRY_SECONDS = 2

Start = Callable[[EngineConfig, Sequence[str]], ServedModel]


@dataclass
class Launch:
    settings: LaunchSettings
    served_model: ServedModel | None = None  # None if it was refused before a worker started
    refused: Sequence[Finding] = ()
    has_run: bool = False  # it has run, now or before a restart, so it is kept in the state file even if it fails
    plan: dict[str, Any] | None = None

    @property
    def failed(self) -> bool:
        return self.served_model is None or self.served_model.status == "failed"

    @property
    def place(self) -> Place | None:
        return None if self.failed or not self.plan else place_of(self.plan)


class Launcher:
    def __init__(
        self,
        root: Path,
        state: StateFile,
        defaults: EngineConfig,
        registry: ModelRegistry,
        planner: PlannerClient,
        start: Start,
    ) -> None:
        """`defaults` has the operator's flags. `start` starts an engine, and serves it under the given names."""
        self._root, self._state, self._defaults = root, state, defaults
        self._registry, self._planner, self._start = registry, planner, start
        self._budget = MemoryBudget(defaults.options)
        self._lock = threading.RLock()  # no two launches may be planned into the same memory
        self.launches: dict[str, Launch] = {}
        self.default_settings = default_settings(defaults)
        self.damage = DamageRecord()
        self._retry: threading.Timer | None = None  # while the state file is out of date

    def folders(self) -> dict[str, Folder]:
        return find_models(self._root)

    def gpus(self) -> list[dict[str, Any]]:
        return self._budget.accounts(self._planner.gpus())

    def plan(self, uid: str, settings: LaunchSettings) -> dict[str, Any]:
        """A plan as `spanwise plan --json` has it, made for the memory that the running models leave."""
        return self._plan(_one_of(self.folders(), uid), settings)[1]

    def launch(self, uid: str, settings: LaunchSettings) -> None:
        """Returns once the worker has started. Raises, and leaves the failure on record, if the plan has an error."""
        with self._lock:
            folders = self.folders()
            _one_of(folders, uid)  # an unknown uid leaves no record
            if uid in self.launches and not self.launches[uid].failed:
                raise refusal("usage", f"{uid} has been launched already.", "stop it first")
            self._save(self.launches | {uid: Launch(settings, has_run=True)})  # if it can't be kept, nothing starts
            has_run = uid in self.launches and self.launches[uid].has_run
            launch = self._try_launch(uid, Launch(settings, has_run=has_run), folders)
            self._record()
        raise_errors(launch.refused)

    def restore(self) -> None:
        """Each model returns to its place. Only then are those that can't planned afresh, with named GPUs first."""
        with self._lock:
            kept = self._state.read()
            folders = self.folders() if kept else {}
            for uid, (settings, place) in kept.items():
                if place:
                    self._try_launch(uid, Launch(settings, has_run=True), folders, place)
            for uid, (settings, _) in sorted(
                kept.items(), key=lambda each: not isinstance(each[1].settings.gpus, list)
            ):
                if uid not in self.launches or self.launches[uid].refused:
                    self._try_launch(uid, Launch(settings, has_run=True), folders)
            self.launches = {uid: self.launches[uid] for uid in kept}
            if kept:
                self._record_if_possible()

    def close(self) -> None:
        """Try once more to write what couldn't be written."""
        with self._lock:
            if self._retry:
                self._retry.cancel()
                self._retry = None
                with suppress(SpanwiseError):
                    self._save(self.launches)

    def stop(self, uid: str) -> None:
        """Stop a model, failing its open requests. A launch that has failed is forgotten."""
        with self._lock:
            if uid not in self.launches:
                raise refusal("model-missing", f"no model {uid!r} has been launched.")
            self._forget(uid)
            self._record()

    def _plan(
        self, folder: Folder, settings: LaunchSettings, place: Place | None = None
    ) -> tuple[EngineConfig, dict[str, Any]]:
        raise_errors(folder.findings)
        operator = self._defaults.options
        # The operator's list of GPUs only limits the choice, through the budget.
        options = settings.applied_to(replace(operator, gpus="all" if operator.gpus == "all" else None))
        if (options.task or folder.task) != "generate":  # the operator's --speculate is for the models that can
            options = replace(options, speculate=None)
        template = BUILT_IN[settings.chat_template] if settings.chat_template else self._defaults.template
        options = self._budget.limited_to_free(options, self._planner.gpus())
        options = within(place, options) if place else options
        try:
            plan = self._planner.plan(str(folder.path), options, template)
        except SpanwiseError as error:
            self.damage.learn(folder, error.findings)
            raise
        plan["model"] = folder.name
        self.damage.learn(folder, (Finding(**finding) for finding in plan["findings"]))
        return replace(
            self._defaults, model=str(folder.path), options=pinned_to(options, plan), template=template
        ), plan

    def _try_launch(self, uid: str, launch: Launch, folders: dict[str, Folder], place: Place | None = None) -> Launch:
        self._forget(uid)
        try:
            folder = _one_of(folders, uid)
            config, launch.plan = self._plan(folder, launch.settings, place)
            raise_errors(Finding(**finding) for finding in launch.plan["findings"])
        except SpanwiseError as error:
            launch.refused = error.findings
        else:
            self._budget.claims[uid] = claim_of(launch.plan)
            launch.served_model = self._start(config, [uid, *aliases_of(folder.name)])
            self._registry.add(launch.served_model)
            threading.Thread(target=self._watch, args=(uid, launch, launch.served_model), daemon=True).start()
        self.launches[uid] = launch
        return launch

    def _watch(self, uid: str, launch: Launch, served_model: ServedModel) -> None:
        """Release a model's claim on memory if its engine fails for good."""
        served_model.engine.wait_until_ended()
        with self._lock:
            if self.launches.get(uid) is launch and served_model.engine.failure:
                launch.has_run |= served_model.engine.model_info is not None
                del self._budget.claims[uid]
                self._record_if_possible()

    def _forget(self, uid: str) -> None:
        launch = self.launches.pop(uid, None)
        if launch and launch.served_model:
            self._registry.remove(launch.served_model)
        self._budget.claims.pop(uid, None)

    def _record(self) -> None:
        """Save what has happened. If that fails, as on a full disk, raise, and keep trying in the background."""
        if self._retry:
            self._retry.cancel()
        self._retry = None
        try:
            self._save(self.launches)
        except SpanwiseError:
            self._retry = threading.Timer(_RETRY_SECONDS, self._record_again)
            self._retry.daemon = True
            self._retry.start()
            raise

    def _record_again(self) -> None:
        with self._lock:
            if self._retry:
                self._record_if_possible()

    def _record_if_possible(self) -> None:
        with suppress(SpanwiseError):
            self._record()

    def _save(self, launches: dict[str, Launch]) -> None:
        """Write the state file. Failed launches come last, so that after a restart they can't crowd out the rest."""
        kept = [(uid, launch) for uid, launch in launches.items() if launch.has_run or not launch.failed]
        kept.sort(key=lambda entry: entry[1].failed)
        self._state.write({uid: Entry(launch.settings, launch.place) for uid, launch in kept})


def _one_of(folders: dict[str, Folder], uid: str) -> Folder:
    if uid not in folders:
        raise refusal("model-missing", f"there is no model {uid!r} in the models folder.")
    return folders[uid]

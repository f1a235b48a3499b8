"""Launches and stops the models of a folder, each in a worker of its own."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spanwise.engine.supervisor import Job
from spanwise.engine.templates import BUILT_IN
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal
from spanwise.server.adviser import Adviser
from spanwise.server.launching.budget import Budget, claim_of, pinned
from spanwise.server.launching.folders import Folder, find_models
from spanwise.server.launching.settings import Settings
from spanwise.server.launching.state import StateFile
from spanwise.server.names import aliases_of
from spanwise.server.roster import Roster
from spanwise.server.service import Service

Start = Callable[[Job, Sequence[str]], Service]


@dataclass
class Launch:
    settings: Settings
    service: Service | None = None  # None if it was refused before a worker started
    refused: Sequence[Finding] = ()
    proven: bool = False  # it has run, now or before a restart, so it is kept in the state file even if it fails
    plan: dict[str, Any] | None = None

    @property
    def failed(self) -> bool:
        return self.service is None or self.service.status == "failed"


class Launcher:
    def __init__(
        self, root: Path, state: StateFile, defaults: Job, roster: Roster, adviser: Adviser, start: Start
    ) -> None:
        """`defaults` has the operator's flags. `start` makes the service for a job, with these names."""
        self._root, self._state, self._defaults = root, state, defaults
        self._roster, self._adviser, self._start = roster, adviser, start
        self._budget = Budget(defaults.options)
        self._changing = threading.RLock()  # no two launches may be planned into the same memory
        self.launches: dict[str, Launch] = {}

    def folders(self) -> dict[str, Folder]:
        return find_models(self._root)

    def gpus(self) -> list[dict[str, Any]]:
        return self._budget.account(self._adviser.gpus())

    def plan(self, uid: str, settings: Settings) -> dict[str, Any]:
        """As `spanwise plan --json` has it, against the memory that the running models leave."""
        return self._planned(_one_of(self.folders(), uid), settings)[1]

    def launch(self, uid: str, settings: Settings) -> None:
        """Returns once the worker has started. Raises, and leaves the failure on record, if the plan has an error."""
        with self._changing:
            folders = self.folders()
            _one_of(folders, uid)  # an unknown uid leaves no record
            if uid in self.launches and not self.launches[uid].failed:
                raise refusal("usage", f"{uid} has been launched already.", "stop it first")
            self._save(self.launches | {uid: Launch(settings, proven=True)})  # if it can't be kept, nothing starts
            proven = uid in self.launches and self.launches[uid].proven
            launch = self._launched(uid, Launch(settings, proven=proven), folders)
            self._save(self.launches)
        raise_errors(launch.refused)

    def restore(self) -> None:
        with self._changing:
            kept = self._state.read()
            folders = self.folders() if kept else {}
            for uid, settings in kept.items():
                self._launched(uid, Launch(settings, proven=True), folders)

    def stop(self, uid: str) -> None:
        """Answers in flight get an error. For a launch that has failed, this forgets it."""
        with self._changing:
            if uid not in self.launches:
                raise refusal("model-missing", f"no model {uid!r} has been launched.")
            self._forget(uid)
            self._save(self.launches)

    def _planned(self, folder: Folder, settings: Settings) -> tuple[Job, dict[str, Any]]:
        raise_errors(folder.findings)
        operator = self._defaults.options
        options = settings.over(replace(operator, gpus="all" if operator.gpus == "all" else None))  # a list only bounds
        template = BUILT_IN[settings.chat_template] if settings.chat_template else self._defaults.template
        options = self._budget.confine(options, self._adviser.gpus())
        plan = self._adviser.plan(str(folder.path), options, template) | {"model": folder.name}
        return replace(self._defaults, model=str(folder.path), options=pinned(options, plan), template=template), plan

    def _launched(self, uid: str, launch: Launch, folders: dict[str, Folder]) -> Launch:
        self._forget(uid)
        try:
            folder = _one_of(folders, uid)
            job, launch.plan = self._planned(folder, launch.settings)
            raise_errors(Finding(**finding) for finding in launch.plan["findings"])
        except SpanwiseError as error:
            launch.refused = error.findings
        else:
            self._budget.claims[uid] = claim_of(launch.plan)
            launch.service = self._start(job, [uid, *aliases_of(folder.name)])
            self._roster.add(launch.service)
            threading.Thread(target=self._watch, args=(uid, launch, launch.service), daemon=True).start()
        self.launches[uid] = launch
        return launch

    def _watch(self, uid: str, launch: Launch, service: Service) -> None:
        """A model that stays down gives its memory back."""
        service.engine.wait_until_ended()
        with self._changing, suppress(SpanwiseError):  # the next launch or stop reports a file that can't be written
            if self.launches.get(uid) is launch and service.engine.failure:
                launch.proven |= service.engine.model is not None
                del self._budget.claims[uid]
                self._save(self.launches)

    def _forget(self, uid: str) -> None:
        launch = self.launches.pop(uid, None)
        if launch and launch.service:
            self._roster.remove(launch.service)
        self._budget.claims.pop(uid, None)

    def _save(self, launches: dict[str, Launch]) -> None:
        """Those that failed come last, so that after a restart they can't take the memory of those that run."""
        kept = [(uid, launch) for uid, launch in launches.items() if launch.proven or not launch.failed]
        self._state.write({uid: launch.settings for uid, launch in sorted(kept, key=lambda entry: entry[1].failed)})


def _one_of(folders: dict[str, Folder], uid: str) -> Folder:
    if uid not in folders:
        raise refusal("model-missing", f"there is no model {uid!r} in the models folder.")
    return folders[uid]

"""What tuning starts from, and what it found. Nothing here imports torch."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.job import Answer, Workload
from spanwise.diagnostics.bench.report import Comparison, Placement
from spanwise.findings import Finding
from spanwise.tuning.choices import Identity, Layout


@dataclass(frozen=True)
class Survey:
    identity: Identity
    options: LoadOptions  # without the GPUs that are busy
    layouts: tuple[Layout, ...]  # that fit, with the default first
    workload: Workload  # within the context
    placement: Placement
    words: list[int]  # the tokens that prompts are made of


@dataclass(frozen=True)
class Result:
    """How one layout fared. It was `skipped`, or had a `failure`, or else has answers."""

    layout: Layout
    skipped: str | None = None  # why
    failure: Finding | None = None
    tokens_per_second: float | None = None  # of all the users together, with their prefills
    first_token_seconds: float | None = None  # until every user has one
    drafted: bool = False  # speculation was used, which an estimate leaves out
    seconds: float = 0  # that the trial took, with loading
    answers: list[Answer] = field(default_factory=list)
    logits: Comparison | None = None

    @property
    def speed(self) -> float:
        """What it is ranked by: the estimate stands in for a workload that isn't timed."""
        return (self.tokens_per_second or self.layout.estimate or 0) if self.answers else 0

    def as_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(replace(self, answers=[])).items() if name != "answers"}
        logits = self.logits and own["logits"] | {"agree": self.logits.agree}
        return {**own.pop("layout"), "flags": self.layout.flags, **own, "logits": logits}


@dataclass(frozen=True)
class Report:
    model: str
    users: int
    workload: Workload
    results: tuple[Result, ...]  # the default's first
    chosen: Result | None
    findings: tuple[Finding, ...]
    simulated: bool = False

    def as_dict(self) -> dict[str, Any]:
        """What `spanwise tune --json` prints."""
        facts = {"model": self.model, "users": self.users, "workload": asdict(self.workload)}
        layouts = [each.as_dict() | {"chosen": each is self.chosen} for each in self.results]
        return {"version": 1, **facts, "simulated": self.simulated, "layouts": layouts}

"""What a benchmark found. Nothing here imports torch."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from spanwise.diagnostics.bench.job import Workload
from spanwise.findings import Finding

Reference = Literal["stock", "plain"]  # "plain" is `generate()` on a model that Spanwise has loaded with enforce_eager


@dataclass(frozen=True)
class Figures:
    """One side's figures for a number of requests at once: two speeds, or else two counts for a decode step."""

    requests: int
    tokens_per_second: float | None = None
    first_token_seconds: float | None = None
    launches: float | None = None
    syncs: float | None = None


@dataclass(frozen=True)
class Estimate:
    """The two speeds of the engine's `Figures`, by the roofline of its GPUs."""

    requests: int
    tokens_per_second: float
    first_token_seconds: float


@dataclass(frozen=True)
class MixedFigures:
    """One side's figures for requests of mixed lengths. Only an engine that batches has a share."""

    requests: int
    tokens_per_second: float | None = None
    share_in_step: float | None = None  # of the running requests, from 0 to 1


@dataclass(frozen=True)
class Drafts:
    """The draft tokens of the engine's answers, if it speculated."""

    tokens: int = 0
    accepted: int = 0

    def plus(self, tokens: int, accepted: int) -> "Drafts":
        return Drafts(self.tokens + tokens, self.accepted + accepted)


@dataclass(frozen=True)
class Placement:
    dtype: str
    quantization: str | None
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Side:
    """The engine, or stock transformers. One that has failed keeps what was measured before that."""

    placement: Placement | None = None
    figures: tuple[Figures, ...] = ()
    failure: str | None = None
    mixed: MixedFigures | None = None

    def figure(self, requests: int, name: str) -> float | None:
        return next((getattr(each, name) for each in self.figures if each.requests == requests), None)


@dataclass(frozen=True)
class FastPath:
    name: str
    device: str
    card: str


@dataclass(frozen=True)
class Comparison:
    """The engine's logits beside a reference's. `error` is None if those aren't finite, or are all the same."""

    reference: Reference
    error: float | None
    tolerance: float

    @property
    def agree(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


@dataclass(frozen=True)
class Report:
    model: str
    random_weights: bool
    software: dict[str, str]
    cards: dict[str, str]  # each GPU's name, by device
    workload: Workload
    spanwise: Side
    stock: Side | None  # None if it was skipped
    fast_paths: tuple[FastPath, ...]
    logits: tuple[Comparison, ...]
    findings: tuple[Finding, ...]
    simulated: bool = False
    estimates: tuple[Estimate, ...] = ()  # none on the CPU
    drafts: Drafts = Drafts()

    def ratio(self, requests: int, name: str) -> float | None:
        """The engine's figure, divided by stock's."""
        ours, theirs = self.spanwise.figure(requests, name), self.stock and self.stock.figure(requests, name)
        return ours / theirs if ours is not None and theirs else None

    @property
    def mixed_ratio(self) -> float | None:
        """The engine's tokens a second for mixed lengths, divided by stock's."""
        ours, theirs = self.spanwise.mixed, self.stock and self.stock.mixed
        if ours and theirs and ours.tokens_per_second and theirs.tokens_per_second:
            return ours.tokens_per_second / theirs.tokens_per_second
        return None

    def as_dict(self) -> dict[str, Any]:
        """What `spanwise bench --json` prints."""
        ratios = [
            {
                name: value if name == "requests" else self.ratio(each.requests, name)
                for name, value in vars(each).items()
            }
            for each in self.spanwise.figures
        ]
        logits = [asdict(each) | {"agree": each.agree} for each in self.logits]
        return {"version": 1, **asdict(self), "logits": logits, "ratios": ratios, "mixed_ratio": self.mixed_ratio}

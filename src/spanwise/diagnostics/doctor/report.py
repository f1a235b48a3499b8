"""What the doctor found. Nothing here imports torch."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from spanwise.findings import Finding
from spanwise.hardware.links import Link

NO_MEMORY = "too little free memory"  # the outcome of a check that a full GPU couldn't run
TRITON, GRAPH = "Triton", "CUDA graph"  # the checks of fast paths, which Spanwise can do without


@dataclass(frozen=True)
class GpuReport:
    index: int
    name: str
    capability: tuple[int, int]
    total: int
    free: int
    has_kernels: bool
    iommu: str = "unknown"  # or "translating", "passthrough", "off"
    acs: str = "unknown"  # or "on", "off"
    checks: dict[str, str] = field(default_factory=dict)  # "ok", "unsupported", or what went wrong
    in_use: str = ""  # how another program's use of it shows
    left_out: bool = False  # for that reason

    @property
    def failures(self) -> dict[str, str]:
        return {name: outcome for name, outcome in self.checks.items() if outcome not in ("ok", "unsupported")}


@dataclass(frozen=True)
class Report:
    software: dict[str, str]
    gpus: tuple[GpuReport, ...] = ()
    links: tuple[Link, ...] = ()
    findings: tuple[Finding, ...] = ()
    simulated: bool = False

    def as_simulated(self) -> "Report":
        """A copy that is labelled as simulated, without bandwidths, which would only be those of host memory."""
        return replace(self, simulated=True, links=tuple(replace(link, bandwidth=None) for link in self.links))

    def as_dict(self) -> dict[str, Any]:
        """What `spanwise doctor --json` prints."""
        return {"version": 1, **asdict(self)}

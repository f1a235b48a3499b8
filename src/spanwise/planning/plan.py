"""The plan: where each part of a model goes, what that takes, and why."""

from dataclasses import asdict, dataclass, field
from typing import Any

from spanwise.findings import Finding
from spanwise.planning.blocks import DeviceMap

VERSION = 1


@dataclass(frozen=True)
class Share:
    """One GPU's part, in bytes. `available` is what is free on it, less `reserve`, and within `max_memory`."""

    index: int
    name: str
    weights: int
    cache: int
    activations: int
    available: int
    reserve: int
    blocks: tuple[str, ...]

    @property
    def needed(self) -> int:
        return self.weights + self.cache + self.activations


@dataclass(frozen=True)
class Plan:
    model: str
    fits: bool
    dtype: str
    attention: str
    quantization: str | None
    context: int
    batch: int
    images: int
    device_map: DeviceMap
    gpus: tuple[Share, ...]
    cpu_weights: int = 0
    longest_context: int | None = None  # worked out only when no context was asked for
    reasons: dict[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """What `spanwise plan --json` prints."""
        return {"version": VERSION, **asdict(self)}

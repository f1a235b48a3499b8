"""Run Hugging Face models across the GPUs you really have, with the answers one big GPU would give."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanwise.findings import Finding, SpanwiseError

if TYPE_CHECKING:
    from spanwise.api import load, place, plan, protect
    from spanwise.entry.doctor import doctor
    from spanwise.logs import explain
    from spanwise.planning.plan import Plan
    from spanwise.simulator.session import simulate

__all__ = ["Finding", "Plan", "SpanwiseError", "doctor", "explain", "load", "place", "plan", "protect", "simulate"]

# Imported on first use, so that `spanwise --help` doesn't wait for torch.
_HOMES = {
    "load": "spanwise.api",
    "place": "spanwise.api",
    "plan": "spanwise.api",
    "protect": "spanwise.api",
    "doctor": "spanwise.entry.doctor",
    "explain": "spanwise.logs",
    "Plan": "spanwise.planning.plan",
    "simulate": "spanwise.simulator.session",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spanwise' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

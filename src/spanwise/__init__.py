"""Run Hugging Face models across the GPUs you really have, with the answers one big GPU would give."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanwise.findings import Finding, SpanwiseError

if TYPE_CHECKING:
    from spanwise.api import doctor, load, place, plan, protect
    from spanwise.batch.engine import Engine
    from spanwise.diagnostics.logs import explain
    from spanwise.planning.plan import Plan
    from spanwise.simulator.session import simulate

__all__ = [
    "Engine",
    "Finding",
    "Plan",
    "SpanwiseError",
    "doctor",
    "explain",
    "load",
    "place",
    "plan",
    "protect",
    "simulate",
]

# Imported on first use, so that `spanwise --help` doesn't wait for torch.
_MODULES = {
    "load": "spanwise.api",
    "place": "spanwise.api",
    "plan": "spanwise.api",
    "protect": "spanwise.api",
    "doctor": "spanwise.api",
    "explain": "spanwise.diagnostics.logs",
    "Engine": "spanwise.batch.engine",
    "Plan": "spanwise.planning.plan",
    "simulate": "spanwise.simulator.session",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'spanwise' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)

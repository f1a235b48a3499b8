"""`Finding`: the one form in which every check, refusal and diagnosis is reported."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal, get_args

Severity = Literal["error", "warning", "note"]

Cause = Literal[
    "arch-unsupported",
    "attention-install",
    "attention-unsupported",
    "batching",
    "chat-template",
    "checkpoint-damaged",
    "context-overflow",
    "cross-device",
    "device-assert",
    "device-map",
    "disk",
    "driver-mismatch",
    "dtype-unsupported",
    "estimate",
    "fast-path",
    "fp16-overflow",
    "gpu-missing",
    "gpu-faulty",
    "image",
    "model-missing",
    "model-stopped",
    "model-unsupported",
    "non-finite",
    "offload",
    "out-of-memory",
    "overloaded",
    "package-missing",
    "passed-over",
    "peer-copy",
    "quantization",
    "rank-lost",
    "remote-code",
    "replicas",
    "simulator",
    "speculation",
    "split-block",
    "stages",
    "token-range",
    "tp-indivisible",
    "tuning",
    "unexpected",
    "unread",
    "usage",
    "version-mismatch",
    "weights-missing",
    "worker-died",
    "wrong-current-device",
]


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or worth knowing: its cause, the evidence, and what to do."""

    cause: Cause
    message: str
    fix: str = ""
    severity: Severity = "error"
    evidence: tuple[str, ...] = ()  # lines of a log
    confirm: str = ""  # how to make sure

    def __str__(self) -> str:
        lines = [self.message, *(f"> {line}" for line in self.evidence)]
        lines += [f"{label}: {text}" for label, text in (("confirm", self.confirm), ("fix", self.fix)) if text]
        return f"{self.severity}[{self.cause}]: " + "\n".join(lines).replace("\n", "\n  ")


class SpanwiseError(Exception):
    """Raised for every refusal. `findings` holds the reasons, likeliest first."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def refusal(cause: Cause, message: str, fix: str = "") -> SpanwiseError:
    """An exception with one error finding."""
    return SpanwiseError(Finding(cause, message, fix))


def passed_over(message: str) -> Finding:
    """A note on something in a request that the model doesn't get, or that isn't applied."""
    return Finding("passed-over", message, severity="note")


def raise_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise SpanwiseError(*errors)


def by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors first, then warnings, then notes, without duplicates."""
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: get_args(Severity).index(finding.severity)))


def listing(names: Iterable[str], most: int = 3) -> str:
    """Join names for a message, such as "a, b, c and 12 more"."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def closest(name: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    """The choice that a mistyped name was probably meant to be, whatever its case."""
    by_lower = {choice.lower(): choice for choice in choices}
    return next((by_lower[close] for close in get_close_matches(name.lower(), by_lower, 1, likeness)), None)


def unknown(kind: str, name: object, choices: Iterable[str]) -> SpanwiseError:
    """The error for a name that isn't one of the choices, with the closest choice as a hint."""
    choices = [*dict.fromkeys(choices)]
    hint = f" Did you mean {close}?" if (close := closest(str(name), choices)) else ""
    return refusal("usage", f"there is no {kind} called {name!r}.{hint}", f"use one of: {', '.join(choices)}")


def findings_of(error: Exception) -> list[Finding]:
    if isinstance(error, SpanwiseError):
        return error.findings
    return [Finding("unexpected", summary(error), "run again with --debug to see where it happened")]


def summary(error: BaseException) -> str:
    """Another library's exception as one line, to quote in a finding."""
    if isinstance(error, SpanwiseError) and isinstance(error.__cause__, Exception):
        return summary(error.__cause__)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    return f"{type(error).__name__}: {first[:300]}" if first else type(error).__name__

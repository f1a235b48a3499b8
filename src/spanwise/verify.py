"""Checks a fast path against the plain one before it is used: one error measure, and one way to choose a candidate.

Each check is announced to the supervisor, so that a crash is blamed on its path, and the next process does without it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from spanwise.findings import Finding, SpanwiseError, refusal, summary

ATTEMPTS = 3  # rounding may send a token to another expert by chance, whereas a fault shows with any tokens
_KERNEL_ROUNDINGS, _MODEL_ROUNDINGS = 4, 6  # in units of the dtype's precision
_FLOAT32_TOLERANCE = 1e-4
_NOISE_MARGIN = 3
_WIDEST = 4  # times a model's tolerance without noise. A larger error isn't rounding
_CUDA_ERRORS = ("CUDA error", "Triton Error [CUDA]")

Check = Callable[[], str | None]  # returns what went wrong, such as "gave wrong numbers", or None
_Paths = frozenset[tuple[str, str]]  # each by its name and its device


def relative_error(actual: Tensor, expected: Tensor, norm: float = math.inf, floor: float = 1e-30) -> float:
    """|actual - expected| / max(|expected|, floor). NaN if either has NaN, and infinite if their shapes differ.

    The default norm is the largest element, so that a single wrong one shows.
    """
    if actual.shape != expected.shape:
        return math.inf
    error, size = (torch.linalg.vector_norm(each, norm) for each in (actual.float() - expected, expected.float()))
    return float(error / size.clamp(min=floor))


def logits_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative error, in centred log-probabilities.

    It takes the Euclidean norm, because after a whole model's rounding the worst of 100,000 logits is an outlier.
    """
    if actual.shape != expected.shape:
        return math.inf
    rows = zip(_centred_logprobs(actual), _centred_logprobs(expected), strict=True)
    return float(
        torch.tensor([relative_error(*pair, norm=2) for pair in rows], dtype=torch.float64, device="cpu").max()
    )


def kl_divergence(actual: Tensor, expected: Tensor) -> float:
    """The mean over rows of logits, in nats, with `expected` as the true distribution."""
    ours, theirs = (logits.cpu().float().clamp(min=-1e4).log_softmax(-1) for logits in (actual, expected))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def _centred_logprobs(logits: Tensor) -> Tensor:
    logprobs = logits.cpu().float().reshape(-1, logits.shape[-1]).clamp(min=-1e4).log_softmax(-1).clamp(min=-100)
    return logprobs - logprobs.mean(-1, keepdim=True)


def matches(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel's result differs only by rounding to `dtype`."""
    return relative_error(actual, expected) <= _rounding(dtype, _KERNEL_ROUNDINGS)


def tolerance_for(model: Any, noise: float) -> float:
    """The error that rounding may cause in a model's output. `noise` is its `rounding_noise`, measured apart."""
    quantized = any(weight.dtype.itemsize == 1 for weight in model.parameters())  # whose kernels compute in 16 bits
    rounding = _rounding(torch.bfloat16 if quantized else model.dtype, _MODEL_ROUNDINGS)
    widest = _WIDEST * rounding
    return min(max(rounding, _NOISE_MARGIN * noise), widest) if noise <= widest else rounding


def _rounding(dtype: torch.dtype, roundings: int) -> float:
    return max(roundings * torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Candidate = TypeVar("_Candidate", bound=_Named)


class Verifier:
    """Chooses among fast paths. One that fails on a device leaves a note, and isn't tried there again."""

    def __init__(self) -> None:
        self._notes: list[Finding] = []
        self._failed: set[tuple[str, torch.device]] = set()

    def take_notes(self) -> list[Finding]:
        notes, self._notes = self._notes, []
        return notes

    def choose(
        self, ranked: Iterable[_Candidate], device: torch.device, check: Callable[[_Candidate], str | None]
    ) -> _Candidate | None:
        """The first candidate that passes. None stands for the plain path."""
        return next((each for each in ranked if self.passes(each.name, device, partial(check, each))), None)

    def passes(self, name: str, device: torch.device, check: Check) -> bool:
        if (name, device) in self._failed or is_barred(name, device):
            return False
        if failure := run_check(name, [device], check):
            self._failed.add((name, device))
            self.note(name, device, failure)
        return not failure

    def note(self, name: str, device: torch.device, failure: str) -> None:
        self._notes.append(turned_off(name, device, failure))


def run_check(name: str, devices: Collection[torch.device], check: Check) -> str | None:
    """What went wrong, if anything. An exception is a failure too, unless it has made a GPU unusable: that raises."""
    with proving(name, devices):
        try:
            return check()
        except Exception as error:  # a missing compiler, say, or too little shared memory
            if _blames_fast_path(error):
                raise
            if isinstance(error, torch.cuda.OutOfMemoryError):
                return "had no room for its test"
            _refuse_if_lost(name, devices, error)
            return f"failed ({summary(error)})"


def turned_off(name: str, device: object, failure: str) -> Finding:
    return Finding("fast-path", f"on {device}, {name} {failure}, so a slower path runs in its place.", severity="note")


@dataclass
class Supervisor:
    """In an engine process: what its client has barred after a crash, and how to tell it what is being checked."""

    barred: _Paths = frozenset()
    tell: Callable[[_Paths], None] = lambda paths: None
    proving: _Paths = frozenset()


supervisor = Supervisor()


def is_barred(name: str, device: object) -> bool:
    return (name, str(device)) in supervisor.barred


def is_fatal(error: Exception) -> bool:
    """Whether the CUDA context is broken, which only a new process mends."""
    if isinstance(error, SpanwiseError):
        return _blames_fast_path(error)
    return any(words in str(error) for words in _CUDA_ERRORS)


@contextmanager
def proving(name: str, devices: Iterable[object]) -> Iterator[None]:
    """If the process or its CUDA context ends inside, the innermost path is blamed."""
    outer, is_lost = supervisor.proving, False
    supervisor.proving = frozenset((name, str(device)) for device in devices)
    supervisor.tell(supervisor.proving)
    try:
        yield
    except Exception as error:
        is_lost = is_fatal(error)
        raise
    finally:
        supervisor.proving = outer
        if not is_lost:
            supervisor.tell(outer)


def _refuse_if_lost(name: str, devices: Iterable[torch.device], error: Exception) -> None:
    for device in (device for device in devices if device.type == "cuda"):
        try:
            torch.rand(1, device=device).item()  # a capture that broke off can leave the generator unusable
        except RuntimeError as lost:
            message = f"{name} made {device} unusable in this process while it was being tested. {summary(error)}"
            raise refusal("fast-path", message, "--enforce-eager") from lost


def _blames_fast_path(error: Exception) -> bool:
    """Whether a fast path broke the CUDA context during its check. The next process can do without it."""
    return isinstance(error, SpanwiseError) and error.findings[0].cause == "fast-path"

"""What the proofs of all fast paths share: how close is close enough, and what is said of a failure or a crash."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from spanwise.findings import Finding, SpanwiseError, refusal, summary

_ROUNDINGS = 4  # in units of the dtype's precision, relative to the largest result
_FLOAT32_TOLERANCE = 1e-4
_CUDA_ERRORS = ("CUDA error", "Triton Error [CUDA]")
_Paths = frozenset[tuple[str, str]]  # each by its name and its device


@dataclass
class Supervisor:
    """In a worker, what its client has barred after a crash, and the way to tell it which paths are being proved."""

    barred: _Paths = frozenset()
    tell: Callable[[_Paths], None] = lambda paths: None
    proving: _Paths = frozenset()


supervisor = Supervisor()


def is_barred(name: str, device: object) -> bool:
    return (name, str(device)) in supervisor.barred


@contextmanager
def proving(name: str, devices: Iterable[object]) -> Iterator[None]:
    """Around a proof or a capture. If the process or its CUDA context ends inside, the innermost one is blamed."""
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


def matches(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(_ROUNDINGS * torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)
    return bool((actual.float() - expected.float()).abs().max() <= tolerance * expected.abs().max())


def turned_off(name: str, device: object, failure: str) -> Finding:
    return Finding("fast-path", f"on {device}, {name} {failure}, so a slower path runs in its place.", severity="note")


def failed(name: str, devices: Iterable[torch.device], error: Exception) -> str:
    """Describe an error of a fast path. Raises if that has made a GPU unusable."""
    if _blames_fast_path(error):
        raise error
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return "had no room for its test"
    for device in devices:
        try:
            torch.rand(1, device=device).item()  # a capture that broke off can leave the generator unusable
        except RuntimeError as lost:
            message = f"{name} made {device} unusable in this process while it was being tested. {summary(error)}"
            raise refusal("fast-path", message, "--enforce-eager") from lost
    supervisor.tell(supervisor.proving)  # the error may have passed for a fatal one on its way here
    return f"failed ({summary(error)})"


def is_fatal(error: Exception) -> bool:
    """Whether the CUDA context is broken, which only a new process mends."""
    if isinstance(error, SpanwiseError):
        return _blames_fast_path(error)
    return any(words in str(error) for words in _CUDA_ERRORS)


def _blames_fast_path(error: Exception) -> bool:
    """Whether a fast path broke the CUDA context during its proof. The next process can do without it."""
    return isinstance(error, SpanwiseError) and error.findings[0].cause == "fast-path"

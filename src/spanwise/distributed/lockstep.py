"""Keeps the collectives of tensor-parallel ranks paired, even when a forward pass fails on one of them.

A rank notes each collective in a journal that all can read, and then enters it. A rank whose pass has raised reads on
in the others' journals, and takes part in the remaining collectives with zeros. So nobody is left waiting, and the next
pass starts in step. The failed pass's results are worthless on every rank.
"""

import mmap
import pickle
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from spanwise.distributed.collective import CollectiveError, HostCollective
from spanwise.findings import Finding, refusal, summary
from spanwise.sharding.rule import Ranks
from spanwise.verify import is_fatal
from spanwise.worker.graphs.recorder import Recorder, Uncapturable, current_recorder

Result = TypeVar("Result")

_SLOTS, _SLOT_BYTES = 2**14, 512  # a ring, longer than any rank can run ahead of another
_FAILED = "failed: "
_POLL = 0.001  # seconds. Only a rank that has failed polls


class OutOfStep(BaseException):
    """The ranks can't go on together, and must all start again. Nothing that handles a request's errors catches it."""

    def __init__(self, finding: Finding, follows_a_loss: bool = False) -> None:
        """If it `follows_a_loss` of another rank, wait for the transport's report, which names that rank."""
        super().__init__(finding)
        self.finding, self.follows_a_loss = finding, follows_a_loss


class _Entry(NamedTuple):
    """A collective, with all that another rank needs to take part in it."""

    method: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    is_on_host: bool = True
    widths: list[int] | None = None  # of a gather
    is_captured: bool = False  # it is part of a CUDA graph


class Journal:
    """In a file that every rank maps: for each, the number of its pass and the collectives that it has begun there."""

    def __init__(self, path: Path, rank: int, size: int) -> None:
        with path.open("a+b") as file:
            file.truncate((1 + size * _SLOTS) * _SLOT_BYTES)
            self._bytes = memoryview(mmap.mmap(file.fileno(), 0))
        self._progress = self._bytes[: 8 * size].cast("q")  # one number for each rank, so that it changes at once
        self._rank, self._pass, self._count = rank, 0, 0

    def begin_pass(self) -> None:
        self._pass, self._count = self._pass % 2**30 + 1, 0

    def add(self, entry: _Entry) -> None:
        data = pickle.dumps(tuple(entry))
        self._slot(self._rank, self._count)[: len(data)] = data
        self._count += 1
        self._publish(has_ended=False)

    def end_pass(self) -> None:
        """This rank will begin no further collective of its own accord."""
        self._publish(has_ended=True)

    def wait_for(self, index: int) -> _Entry | None:
        """This pass's collective with that index, once any rank has begun it. None once all have ended without it."""
        while True:
            current = {rank: each for rank, each in enumerate(self._progress.tolist()) if each >> 32 == self._pass}
            for rank, progress in current.items():
                if progress % 2**32 >> 1 > index:
                    return _Entry(*pickle.loads(self._slot(rank, index)))
            if sum(progress & 1 for progress in current.values()) == len(self._progress):
                return None
            time.sleep(_POLL)

    def _publish(self, has_ended: bool) -> None:
        self._progress[self._rank] = self._pass << 32 | self._count << 1 | has_ended

    def _slot(self, rank: int, index: int) -> memoryview:
        start = (1 + rank * _SLOTS + index % _SLOTS) * _SLOT_BYTES
        return self._bytes[start : start + _SLOT_BYTES]


class Lockstep:
    """The `Ranks` of a sharded model. Its collectives may be called only within `run`, which all ranks call alike."""

    def __init__(self, ranks: Ranks, plain: HostCollective, journal: Journal, device: torch.device) -> None:
        """`ranks` makes the collectives. It is `plain`, or a faster one that a CUDA graph holds."""
        self.rank, self.size = ranks.rank, ranks.size
        self.is_running = False
        self._ranks, self._plain, self._journal, self._device = ranks, plain, journal, device
        self._is_replay = False
        self._done = 0  # collectives of this pass
        self._last_captured: tuple[Recorder, int] | None = None  # with the number of actions that came before it

    def run(self, work: Callable[[], Result], is_replay: bool = False) -> Result:
        """Do this rank's part of a pass. If that raises, see the other ranks through theirs first."""
        self._journal.begin_pass()
        self.is_running, self._is_replay, self._done = True, is_replay, 0
        try:
            return work()
        except CollectiveError as error:
            raise OutOfStep(error.findings[0], follows_a_loss=True) from error
        except Exception as error:
            if not is_fatal(error):
                traceback.clear_frames(error.__traceback__)  # they hold the pass's activations
                self._catch_up(error)
            raise
        finally:
            self.is_running, self._last_captured = False, None
            self._journal.end_pass()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._enter("all_reduce", tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        return self._enter("broadcast", tensor)

    def gather(self, tensor: Tensor, widths: list[int]) -> Tensor | None:
        return self._enter("gather", tensor, widths)

    def agree(self, text: str) -> list[str]:
        """What each rank says, while all record a graph. Raises `Uncapturable` if one has failed."""
        self._journal.add(_Entry("agree"))
        said = self._plain.all_gather_text(text)
        self._done += 1
        if failure := next((each for each in said if each.startswith(_FAILED)), None):
            raise Uncapturable(failure.removeprefix(_FAILED))
        return said

    def _enter(self, method: str, tensor: Tensor, *widths: list[int]) -> Any:
        if not self.is_running:  # the other ranks know nothing of this call
            raise refusal("split-block", "the model's code calls a sharded layer from outside its decoder.")
        if self._is_replay:
            return getattr(self._ranks, method)(tensor, *widths)
        recorder = current_recorder.get() if self._ranks is not self._plain else None
        is_captured = bool(recorder and not (recorder.is_warmup or recorder.is_paused))
        entry = _Entry(
            method, (*tensor.shape,), tensor.dtype, tensor.is_cpu, widths[0] if widths else None, is_captured
        )
        self._journal.add(entry)
        result = getattr(self._ranks, method)(tensor, *widths)
        self._done += 1
        if recorder and is_captured:
            self._last_captured = recorder, len(recorder.actions)
        return result

    def _catch_up(self, error: Exception) -> None:
        """A graph's collectives can't be made up for: nothing counts a replay's, and NCCL's pair only as graphs."""
        failed = f"rank {self.rank} failed where the other ranks couldn't go on without it. {summary(error)}"
        if self._is_replay:
            raise OutOfStep(Finding("rank-lost", failed)) from error
        in_capture = refusal("fast-path", failed, "--enforce-eager")  # so the next start does without graphs
        if self._last_captured and len(self._last_captured[0].actions) == self._last_captured[1]:
            raise in_capture from error
        self._journal.end_pass()
        while entry := self._journal.wait_for(self._done):
            if entry.is_captured:
                raise in_capture from error
            try:
                self._take_part(entry, str(error) if isinstance(error, Uncapturable) else summary(error))
            except Exception as further:
                raise OutOfStep(Finding("rank-lost", failed)) from further
            self._done += 1

    def _take_part(self, entry: _Entry, failure: str) -> None:
        if entry.method == "agree":
            self._plain.all_gather_text(f"{_FAILED}on rank {self.rank}, {failure}")
            return
        shape = entry.shape if entry.widths is None else (*entry.shape[:-1], entry.widths[self.rank])
        zeros = torch.zeros(shape, dtype=entry.dtype, device="cpu" if entry.is_on_host else self._device)
        getattr(self._ranks, entry.method)(zeros, *filter(None, [entry.widths]))

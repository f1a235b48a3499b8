"""Records programs, as far as the memory that is set aside for them goes."""

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.findings import Finding, listing
from spanwise.kernels import proof
from spanwise.utils.scoped import scoped_value
from spanwise.worker.graphs.recorder import Program, Recorder, Uncapturable, current_recorder
from spanwise.worker.graphs.tracing import Tracer

NAME = "graph replay"
_FRAGMENTATION = 1.5  # a pool's memory, against the peak of its tensors
_STREAMS = 32  # that PyTorch gives out in turn on a GPU
_pools: "weakref.WeakSet[GraphPool]" = weakref.WeakSet()


class GraphPool:
    """One process's programs. Those of one lane share their memory, so only one of them may be under way."""

    def __init__(self, room: dict[int, int]) -> None:
        """`room` has the bytes that they may take on each GPU."""
        self.steps: dict[Hashable, Any] = {}  # a pipeline's stage keeps its programs here
        self.notes: list[Finding] = []
        self.has_failed = False
        _pools.add(self)
        self.devices, self._room = [torch.device("cuda", index) for index in room], dict(room)
        self.lanes: dict[Hashable, tuple[Any, list[torch.cuda.Stream]]] = {}  # a memory pool, and a stream on each GPU
        self._programs: list[Program] = []  # they end together, since each would free the cuBLAS workspace of all

    def give_up(self, error: Exception) -> None:
        """Leave a note of why a recording failed. Raises if that has made a GPU unusable."""
        is_known = isinstance(error, Uncapturable)
        failure = f"isn't possible, because {error}" if is_known else proof.failed(NAME, self.devices, error)
        self.turn_off(failure)

    def turn_off(self, failure: str) -> None:
        self.has_failed = True
        self.steps, self.lanes, self._programs = {}, {}, []
        self.notes.append(proof.turned_off(NAME, listing(map(str, self.devices)), failure))

    def has_room(self, device: torch.device, size: float) -> bool:
        return _FRAGMENTATION * size <= self._room[device.index]

    def record(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        lane: Hashable = 0,
        modules: Sequence[nn.Module] = (),
        afresh: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Program | None:
        """Run `function(*inputs)` twice, as a rehearsal and as a capture. None if there is no room for its graphs.

        `modules` are those that may run eagerly, inside `afresh`. After an error, nothing more may be recorded.
        """
        eager: set[nn.Module] = set()

        def run(pool: Any) -> Program:
            fixed = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
            tracer = Tracer(recorder := Recorder(fixed, pool), eager)
            try:
                with scoped_value(current_recorder, recorder), tracer.watching(modules, afresh):
                    result = tracer.checked(function(*fixed))
                recorder.catch_up()
            finally:
                recorder.abandon()
            return Program(
                fixed,
                recorder.actions,
                result,
                frozenset(eager),
                frozenset(recorder.devices),
                [*recorder.held.values()],
            )

        if lane not in self.lanes:
            self.lanes[lane] = torch.cuda.graph_pool_handle(), [_unused_stream(each) for each in self.devices]
        handle, streams = self.lanes[lane]
        with _on_streams(streams):
            for device in self.devices:
                torch.cuda.reset_peak_memory_stats(device)
            try:
                run(None)
            except torch.cuda.OutOfMemoryError:
                return None
            for device in self.devices:
                if not self.has_room(
                    device, torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
                ):
                    return None
            before = self._reserved()
            program = run(handle)
        self._programs.append(program)
        for index, reserved in self._reserved().items():
            self._room[index] -= reserved - before[index]
        return program

    def _reserved(self) -> dict[int, int]:
        """It empties the allocator's cache, which a capture couldn't do when it needed the memory."""
        torch.cuda.empty_cache()
        return {index: torch.cuda.memory_reserved(index) for index in self._room}


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """One that no other graphs were captured on, since the first to end would free the others' cuBLAS workspace."""
    taken = [stream for pool in _pools for _, streams in pool.lanes.values() for stream in streams]
    for _ in range(_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:
            return stream
    raise Uncapturable("other graphs of this process have all the streams")


@contextmanager
def _on_streams(streams: list[torch.cuda.Stream]) -> Iterator[None]:
    """The default stream can't be captured. Nor may the garbage collector destroy an old graph meanwhile."""
    current = torch.cuda.current_device()
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        for stream in streams:
            torch.cuda.synchronize(stream.device)
            stack.callback(torch.cuda.synchronize, stream.device)
            stack.enter_context(torch.cuda.stream(stream))
        with torch.cuda.device(current):
            yield

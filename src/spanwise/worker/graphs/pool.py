"""Captures programs within the memory that is set aside for them, and says which shapes were left without one."""

import gc
import json
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.findings import Finding, listing
from spanwise.utils.scoped import scoped_value
from spanwise.worker.graphs.recorder import Program, Recorder, Uncapturable, current_recorder
from spanwise.worker.graphs.tracing import CaptureMode

NAME = "graph replay"
_NO_ROOM = "there is no room beside the KV cache"
_FRAGMENTATION = 1.5  # a pool's memory, against the peak of its tensors
_STREAMS = 32  # that PyTorch gives out in turn on a GPU
_pools: "weakref.WeakSet[GraphPool]" = weakref.WeakSet()


@dataclass
class _Lane:
    """Its programs share a memory pool, so only one of them may be under way."""

    streams: list[torch.cuda.Stream]  # one on each GPU
    handle: Any = field(default_factory=lambda: torch.cuda.graph_pool_handle())
    free: Counter[int] = field(default_factory=Counter)  # by GPU, the pool's bytes that a later capture can reuse


class GraphPool:
    """One process's CUDA graphs."""

    def __init__(self, room: dict[int, int], reserve: dict[int, int]) -> None:
        """`room` has the bytes that they may take on each GPU. Of those, `reserve` waits for `use_reserve`."""
        self.devices = [torch.device("cuda", index) for index in room]
        self.steps: dict[Hashable, Any] = {}  # a pipeline's stage keeps its programs here
        self.lanes: dict[Hashable, _Lane] = {}
        # Set while other ranks record the same function: it sends them a text, and returns each rank's.
        self.agree: Callable[[str], list[str]] | None = None
        self._room, self._reserve = dict(room), Counter(reserve)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # they end together: each would free the cuBLAS workspace of all
        self._passed: set[str] = set()
        self._devices_of: dict[str, Sequence[torch.device]] = {}
        self._failed: defaultdict[tuple[str, str], list[int]] = defaultdict(list)  # batch sizes, by name and failure
        _pools.add(self)

    def use_reserve(self) -> None:
        self._reserve.clear()

    def attempt(self, name: str, rows: int, capture: verify.Check, devices: Sequence[torch.device] = ()) -> str | None:
        """Run the capture and the check of one shape. A failure is noted and returned, and costs no other shape."""

        def check() -> str | None:
            try:
                return capture()
            except Uncapturable as reason:
                return f"isn't possible, because {reason}"

        self._devices_of[name] = devices = devices or self.devices
        if failure := verify.run_check(name, devices, check):
            self._failed[name, failure].append(rows)
        else:
            self._passed.add(name)
        return failure

    def turn_off(self, name: str, failure: str) -> None:
        """Note that none of a fast path's graphs is used. Without the steps' graphs, all the memory is freed."""
        self._passed.discard(name)
        for key in [key for key in self._failed if key[0] == name]:
            del self._failed[key]
        self._failed[name, failure] = []
        if name == NAME:
            self.steps, self.lanes, self._graphs = {}, {}, []

    def take_notes(self) -> list[Finding]:
        """One for each cause of failure since the last call."""
        notes = []
        for (name, failure), rows in self._failed.items():
            sizes = ", ".join(map(str, sorted(set(rows))))
            which = f" for {len(rows)} of its shapes (batch size {sizes})" if name in self._passed else ""
            notes.append(verify.turned_off(name + which, listing(map(str, self._devices_of[name])), failure))
        self._failed.clear()
        return notes

    def require_room(self, lane: Hashable, device: torch.device, size: float) -> None:
        if not self._has_room(lane, device, size):
            raise Uncapturable(_NO_ROOM)

    def _has_room(self, lane: Hashable, device: torch.device, size: float) -> bool:
        index = device.index
        reusable = self.lanes[lane].free[index] if lane in self.lanes else 0
        return _FRAGMENTATION * size <= self._room[index] - self._reserve[index] + reusable

    def record(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        lane: Hashable = 0,
        modules: Sequence[nn.Module] = (),
        afresh: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Program:
        """Run `function(*inputs)` twice, as a warm-up and as a capture. Call it within `attempt`.

        `modules` are those that may run eagerly, inside `afresh`.
        """
        eager: set[nn.Module] = set()

        def run(pool: Any) -> Program:
            fixed = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
            tracer = CaptureMode(recorder := Recorder(fixed, pool), eager)
            try:
                with scoped_value(current_recorder, recorder), tracer.watching(modules, afresh):
                    result = tracer.checked(function(*fixed))
                recorder.catch_up()
            except torch.cuda.OutOfMemoryError as error:
                if recorder.is_warmup:
                    raise Uncapturable(_NO_ROOM) from error
                raise
            finally:
                recorder.abandon()
                self._graphs += recorder.graphs
            held = [*recorder.held.values()]
            return Program(fixed, recorder.actions, result, frozenset(eager), frozenset(recorder.devices), held)

        if lane not in self.lanes:
            self.lanes[lane] = _Lane([_unused_stream(device) for device in self.devices])
        with _on_streams(self.lanes[lane].streams):
            for device in self.devices:
                torch.cuda.reset_peak_memory_stats(device)
            run(None)
            has_room = all(self._has_room(lane, device, _peak_above_live(device)) for device in self.devices)
            if self.agree:  # NCCL requires that a collective which one rank captures is captured by all
                own = has_room, [at for at, module in enumerate(modules) if module in eager]
                verdicts = [json.loads(each) for each in self.agree(json.dumps(own))]
                has_room = all(room for room, _ in verdicts)
                eager.update(modules[at] for _, indices in verdicts for at in indices)
            if not has_room:
                raise Uncapturable(_NO_ROOM)
            with self._charged_to(lane):
                return run(self.lanes[lane].handle)

    @contextmanager
    def _charged_to(self, lane: Hashable) -> Iterator[None]:
        """Take what a capture reserves from the room. After one that broke off, its memory pool gets no more."""
        before = self._memory()
        try:
            yield
        except Exception:
            self.lanes[lane] = _Lane(self.lanes[lane].streams)
            for index, (reserved, _) in before.items():
                self._room[index] -= torch.cuda.memory_reserved(index) - reserved
            raise
        for index, (reserved, allocated) in self._memory().items():
            self._room[index] -= (grown := reserved - before[index][0])
            self.lanes[lane].free[index] += grown - (allocated - before[index][1])

    def _memory(self) -> dict[int, tuple[int, int]]:
        """Reserved and allocated bytes. It empties the allocator's cache, which a capture couldn't do for itself."""
        torch.cuda.empty_cache()
        return {index: (torch.cuda.memory_reserved(index), torch.cuda.memory_allocated(index)) for index in self._room}


def _peak_above_live(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """One that no other graphs were captured on, since the first to end would free the others' cuBLAS workspace."""
    taken = [stream for pool in _pools for lane in pool.lanes.values() for stream in lane.streams]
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

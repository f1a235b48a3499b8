"""`torch.cuda.CUDAGraph`. A capture records kernels and computes nothing; a replay runs them on the same addresses."""

import itertools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch

from spanwise.findings import listing
from spanwise.simulator import memory
from spanwise.simulator.pools import Pool
from spanwise.simulator.queues import Work
from spanwise.simulator.rig import Rig, cuda_error
from spanwise.utils.scoped import patched

_handles = ((0, number) for number in itertools.count(1))


@contextmanager
def virtual_graphs(rig: Rig) -> Iterator[None]:
    @contextmanager
    def graph(cuda_graph: _Graph, pool: Any = None, stream: Any = None, **options: Any) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream or torch.cuda.Stream()):
            cuda_graph.capture_begin(pool, **options)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    with (
        patched(_Graph, rig=rig, pools=weakref.WeakValueDictionary()),
        patched(
            torch.cuda,
            CUDAGraph=_Graph,
            graph=graph,
            graph_pool_handle=partial(next, _handles),
            is_current_stream_capturing=lambda: rig.thread.capture is not None,
        ),
    ):
        yield


class _Capture:
    def __init__(self, rig: Rig, pool: Pool) -> None:
        self.pool, self.index, self.stream = pool, rig.index(), torch.cuda.current_stream()
        self.nodes: list[Work] = []
        self.is_valid = True
        self.has_collectives = False
        self._outside: dict[int, tuple[weakref.ref[Any], torch.UntypedStorage, bool]] = {}

    def add(self, index: int, work: Work) -> None:
        if index != self.index or torch.cuda.current_stream(index) is not self.stream:
            self.invalidate()
        self.nodes.append(work)

    def invalidate(self) -> NoReturn:
        self.is_valid = False
        raise cuda_error("operation not permitted when stream is capturing")

    def uses(self, tensor: torch.Tensor) -> None:
        """A graph has only the address of a tensor from outside its pool, and doesn't keep that tensor alive."""
        backing = getattr(tensor.untyped_storage(), "backing", None)
        if isinstance(backing, memory.HostBacking):
            self._outside[id(backing.host)] = weakref.ref(backing), backing.host, tensor.is_floating_point()

    def freed(self) -> list[Work]:
        """The work of whoever has been given those addresses since."""
        return [partial(memory.scribble, host, nan) for alive, host, nan in self._outside.values() if alive() is None]


class _Graph:
    rig: ClassVar[Rig]
    pools: ClassVar[weakref.WeakValueDictionary[Any, Pool]]

    def __init__(self, keep_graph: bool = False) -> None:
        self._captured: _Capture | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        rig, index = self.rig, self.rig.index()
        rig.check_context()
        if self._captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if index not in rig.thread.streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if rig.thread.capture:
            rig.thread.capture.invalidate()
        rig.queues[index].drain()
        self._handle = pool or next(_handles)
        rig.thread.capture = _Capture(rig, self.pools.setdefault((self._handle, index), Pool(rig, index)))

    def capture_end(self) -> None:
        capture = self.rig.thread.capture
        if not isinstance(capture, _Capture) or torch.cuda.current_stream() is not capture.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self.rig.thread.capture = None
        if not capture.is_valid:
            raise cuda_error("operation failed due to a previous error during capture")
        self._captured = capture

    def replay(self) -> None:
        self.rig.check_context()
        if (captured := self._captured) is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self.rig.count_launch()
        self.rig.submit(captured.index, partial(_run, self.rig, captured.index, [*captured.freed(), *captured.nodes]))
        if captured.has_collectives:  # other ranks wait for it, whether or not this host does
            self.rig.queues[captured.index].drain()

    def pool(self) -> Any:
        return self._handle

    def reset(self) -> None:
        self._captured = None


def _run(rig: Rig, index: int, nodes: list[Work]) -> None:
    before = rig.interpreted.copy()
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        for node in nodes:
            node()
    if kernels := rig.interpreted - before:
        rig.interpreted_in_replays += kernels
        counts = listing(f"{count} {name}" for name, count in sorted(kernels.items()))
        print(f"Simulator: a graph on cuda:{index} ran {counts} in Triton's interpreter.", file=sys.stderr)

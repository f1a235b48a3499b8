"""Streams, events and pinned memory, as `torch.cuda` has them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch.nn.parallel import _functions

from spanwise.simulator import memory
from spanwise.simulator.rig import Rig
from spanwise.utils.scoped import patched
from spanwise.utils.torch_internals import FunctionProxy

_FACTORIES = ("empty", "empty_like", "full", "ones", "tensor", "zeros")


@contextmanager
def virtual_streams(rig: Rig) -> Iterator[None]:
    defaults = [_Stream.__new__(_Stream) for _ in rig.cards]
    for index, stream in enumerate(defaults):
        stream.device = torch.device("cuda", index)

    def current_stream(device: Any = None) -> _Stream:
        return rig.thread.streams.get(rig.index(device), defaults[rig.index(device)])

    def set_stream(stream: _Stream) -> None:
        rig.switch(index := stream.device.index)
        rig.thread.streams[index] = stream
        if stream is defaults[index]:
            del rig.thread.streams[index]

    @contextmanager
    def on_stream(stream: _Stream | None) -> Iterator[None]:
        """Its GPU is the current one meanwhile."""
        before = current_stream(stream and stream.device), current_stream()
        set_stream(stream or before[0])
        try:
            yield
        finally:
            for each in before:
                set_stream(each)

    with (
        patched(_Stream, rig=rig),
        patched(
            torch.cuda,
            current_stream=current_stream,
            default_stream=lambda device=None: defaults[rig.index(device)],
            set_stream=set_stream,
            stream=on_stream,
            Stream=_Stream,
            Event=_Event,
        ),
        patched(
            torch.Tensor,
            pin_memory=lambda tensor, device=None: tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone()),
            is_pinned=lambda tensor, device=None: memory.is_pinned(tensor),
            record_stream=lambda tensor, stream: None,
        ),
        patched(_functions, _get_stream=_Stream),  # DataParallel's stream for inputs from the host
        patched(torch, Event=_Event, **{name: FunctionProxy(getattr(torch, name), _make) for name in _FACTORIES}),
    ):
        yield


def _make(factory: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
    tensor = factory(*args, **kwargs)
    return memory.pin(tensor) if pin_memory else tensor


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0
        self._gpu: int | None = None
        self._mark = 0

    def record(self, stream: Any = None) -> None:
        gpu = _Stream.rig.index(stream and stream.device)
        if self._gpu not in (None, gpu):
            raise RuntimeError(f"Event device {self._gpu} does not match recording stream's device {gpu}.")
        self._time, self._gpu, self._mark = time.perf_counter(), gpu, _Stream.rig.queues[gpu].mark()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        _Stream.rig.queues[self._gpu or 0].drain(self._mark)
        return True

    def wait(self, stream: Any = None) -> None:
        rig = _Stream.rig
        if (waiting := rig.index(stream and stream.device)) != self._gpu:
            rig.submit(waiting, partial(rig.queues[self._gpu or 0].drain, self._mark), late=True)

    def synchronize(self) -> None:
        _Stream.rig.wait(self._gpu or 0, self._mark)


class _Stream:
    rig: ClassVar[Rig]
    cuda_stream = 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = torch.device("cuda", self.rig.index(device))

    def __enter__(self) -> "_Stream":
        entered: Any = torch.cuda.stream(cast(Any, self))
        entered.__enter__()
        self.rig.thread.entered.append(entered)
        return self

    def __exit__(self, *error: Any) -> None:
        self.rig.thread.entered.pop().__exit__(*error)

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def is_capturing(self) -> bool:
        capture: Any = self.rig.thread.capture
        return capture is not None and capture.stream is self

    def wait_event(self, event: _Event) -> None:
        event.wait(self)

    def wait_stream(self, other: "_Stream") -> None:
        other.record_event().wait(self)

    def synchronize(self) -> None:
        self.rig.wait(self.device.index)

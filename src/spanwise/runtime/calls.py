"""What happens when a placed model, or one of its blocks, is called."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spanwise.machine.attention import asked_kernel
from spanwise.patching import setting
from spanwise.planning.blocks import named_tensors
from spanwise.runtime.ferry import map_tensors, memory_of, tensors_in
from spanwise.runtime.net import Net, is_device_mismatch
from spanwise.runtime.rewind import Rewind, layer_index, rewind_point
from spanwise.runtime.routes import move, proven_links, safe_copies
from spanwise.torch_internals import innermost_mode, pop_mode, push_mode

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Thread(threading.local):
    net: Net | None = None


_thread = _Thread()


@dataclass(frozen=True)
class Conduct:
    """How one placed model is called."""

    attention: str = "auto"
    dtype: torch.dtype | None = None  # what 16-bit inputs become, if it isn't the dtype that the model was saved in
    links: frozenset[tuple[int, int]] = frozenset()  # those that tensors may take directly
    compiles: bool = False  # the whole model is on one device, so torch.compile may look past the wrappers


class Wrapper:
    """Takes the place of one method on one module. A class, so that the module can still be copied and pickled."""

    conduct = Conduct()

    def __init__(self, module: nn.Module, name: str, device: torch.device) -> None:
        self.module, self.__name__, self.device = module, name, device
        self.own = vars(module).get(name)  # set if someone else has replaced the method already
        setattr(module, name, self)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `generate()` reads its signature through this."""
        return self.own or getattr(type(self.module), self.__name__).__get__(self.module)

    def remove(self) -> None:
        delattr(self.module, self.__name__)
        if self.own:
            setattr(self.module, self.__name__, self.own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.conduct.compiles:
            return self.__wrapped__(*args, **kwargs)
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Entry(Wrapper):
    """A way into the model: inputs go home from wherever they are, and results go back to the caller's device."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        net = _thread.net
        if net is not None and net.device == self.device:
            try:
                return self._checked(net, self.__wrapped__(*args, **kwargs))
            finally:
                net.ferry.forget()
        caller = next((tensor.device for tensor in tensors_in((args, kwargs))), self.device)
        with netted(self) as net:
            moved = net.ferry.carry_all((args, kwargs), self.device)
            moved_args, moved_kwargs = map_tensors(moved, self._cast) if self.conduct.dtype else moved
            result = self._checked(net, self.__wrapped__(*moved_args, **moved_kwargs))
        return map_tensors(result, lambda tensor: move(tensor, caller))

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.conduct.dtype) if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    def _checked(self, net: Net, result: Any) -> Any:
        logits = getattr(result, "logits", None)
        if isinstance(logits, torch.Tensor) and not self.module.training:
            net.trail.check(net.model, logits)
        return result


class BlockCall(Wrapper):
    """Runs a block on its device, with its inputs moved there.

    A block runs under the net until it has run clean with one kind of arguments. From then on it is exempt for
    that kind, as long as its cache can be rewound: if a stray turns up after all, the call is simply made again.
    """

    def __init__(self, module: nn.Module, device: torch.device, send_to: torch.device | None) -> None:
        super().__init__(module, "forward", device)
        self.send_to = send_to
        self.layer = layer_index(module)
        self.clean: dict[tuple[Any, ...], bool] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        net = _thread.net
        if net is None:
            with netted(self):
                return self.call(args, kwargs)
        if innermost_mode() is not net:
            return self._on_device(net, args, kwargs, lifted=False)
        pop_mode()
        try:
            return self._on_device(net, args, kwargs, lifted=True)
        finally:
            push_mode(net)

    def _on_device(self, net: Net, args: Any, kwargs: Any, lifted: bool) -> Any:
        device, carry = self.device, net.ferry.carry
        args = [carry(value, device) for value in args]
        kwargs = {name: carry(value, device) for name, value in kwargs.items()}
        values = [*args, *kwargs.values()]
        kind = _kind_of_call(values)
        with _current(device):
            if lifted and self.clean.get(kind) and (rewinds := self._rewinds(values)) is not None:
                try:
                    result = self.__wrapped__(*args, **kwargs)
                    net.trail.mark(self.module, result)
                    return self._send(result)
                except RuntimeError as error:
                    if not is_device_mismatch(error):
                        raise
                self.clean[kind] = False
                for rewind in rewinds:
                    rewind()
            result, clean = self._under_net(net, args, kwargs, values, lifted)
            net.trail.mark(self.module, result)
        self.clean[kind] = clean and self.clean.get(kind, True)
        return self._send(result)

    def _under_net(self, net: Net, args: Any, kwargs: Any, values: list[Any], lifted: bool) -> tuple[Any, bool]:
        """The result, and whether the block needed no repair and wrote only to tensors that it made itself."""
        outer, repairs = (net.device, net.in_block, net.writes), net.repairs
        net.device, net.in_block, net.writes = self.device, True, set()
        try:
            with ExitStack() as stack:
                for value in values:
                    if isinstance(value, list | MutableMapping):
                        stack.enter_context(net.ferry.lend(value, self.device))
                with net if lifted else nullcontext():
                    result = self.__wrapped__(*args, **kwargs)
            lasting = [*tensors_in(values), *(tensor for _, tensor in named_tensors(self.module))] if net.writes else []
            return result, net.repairs == repairs and net.writes.isdisjoint(map(memory_of, lasting))
        finally:
            net.device, net.in_block, net.writes = outer

    def _rewinds(self, values: Any) -> list[Rewind] | None:
        """How to undo a call with these arguments, or None if it could change something that can't be put back."""
        rewinds: list[Rewind] = []
        for value in values:
            if isinstance(value, (torch.Tensor, *_PLAIN)):
                continue
            if isinstance(value, tuple):
                more = self._rewinds(value)
            else:
                more = [rewind] if (rewind := rewind_point(value, self.layer)) else None
            if more is None:
                return None
            rewinds += more
        return rewinds

    def _send(self, result: Any) -> Any:
        """At the end of a stack the hidden state, a block's first result, comes home. A cache beside it stays."""
        home = self.send_to
        if home is None:
            return result
        if type(result) in (tuple, list) and result:
            return type(result)([self._send(result[0]), *result[1:]])
        return map_tensors(result, lambda tensor: move(tensor, home))


def _kind_of_call(values: list[Any]) -> tuple[Any, ...]:
    """What a block's code is likely to branch on: its arguments' types, and a prompt against a single token."""
    first = values[0] if values else None
    return isinstance(first, torch.Tensor) and first.shape[1:2] == (1,), *map(type, values)


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton kernels launch on the current device, whatever their arguments."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


@contextmanager
def netted(entry: Wrapper) -> Iterator[Net]:
    """What is in force throughout one outermost call."""
    outer, net, conduct = _thread.net, Net(entry.module, entry.device), entry.conduct
    _thread.net = net
    try:
        with (
            _current(entry.device),
            setting(asked_kernel, conduct.attention),
            setting(proven_links, conduct.links),
            nullcontext() if conduct.compiles else safe_copies.held(),  # a copy of a model may outlive the model's hold
            net,
        ):
            yield net
    finally:
        _thread.net = outer
        net.ferry.forget()

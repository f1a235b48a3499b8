"""The parts of PyTorch's private API that Spanwise uses, apart from the simulator's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_ALLOCATOR_BLOCK = 512
# The methods of a tensor that don't read its data.
READS_NO_VALUES = frozenset({"size", "dim", "numel", "__len__", "get_device", "is_floating_point", "__hash__"})
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})

pop_mode = torch._C._pop_torch_function_stack
push_mode = torch._C._push_on_torch_function_stack
without_dispatch_modes = torch._C._DisableTorchDispatch
without_subclasses = torch._C.DisableTorchFunctionSubclass
parse_to: Any = torch._C._nn._parse_to


class FunctionProxy:
    """Replaces a function such as `torch.zeros`, and calls `replacement(original, ...)`.

    `torch.device(...)` blocks and TorchScript recognise those functions by identity, so it compares equal to the
    original.
    """

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement = original, replacement
        torch.jit._builtins._register_builtin(self, f"aten::{original.__name__}")
        _PROXIES.append(self)  # TorchScript's table goes by id(), which must not be reused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._original

    def __hash__(self) -> int:
        return hash(self._original)


_PROXIES: list[FunctionProxy] = []


def innermost_mode() -> object:
    """The `TorchFunctionMode` that this thread entered last, or None."""
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def allocation_size(size: int) -> int:
    """What CUDA's caching allocator counts for a request of `size` bytes."""
    return -(-size // _ALLOCATOR_BLOCK) * _ALLOCATOR_BLOCK


@functools.cache
def describe_op(func: Any) -> tuple[str, bool]:
    """The name of what `__torch_function__` was called for, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return name, in_place or name in _WRITING_OPERATORS


def fastest_call(op: Any) -> Callable[..., Any]:
    """An op of `torch.ops`, without its wrapper in Python."""
    return op._op


def writes_operands(op: Any) -> bool:
    """Whether an op of `torch.ops` changes the values of one of its operands, and not just its shape."""
    return op._schema.is_mutable and torch.Tag.inplace_view not in op.tags


@functools.cache
def out_variant(op: Any) -> Any:
    """The overload of an op with one result that takes the same arguments, and `out`. None if there is none."""

    def arguments(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in overloads if arguments(each) == [*arguments(op), ("out", "Tensor")]), None)


def is_transformed() -> bool:
    """Whether ops are being traced, compiled, batched or differentiated forwards, so only PyTorch's own may run."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # make_fx
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_amx() -> bool:
    return getattr(torch.cpu, "_is_amx_tile_supported", bool)()


def onednn_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

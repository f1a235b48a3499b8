"""Runs a model without its weights, and reports what it would allocate.

Every tensor is a meta tensor that claims to be on the CPU. Those that don't depend on a weight (ids, masks,
positions, pixels) also carry their values, so code that branches on them goes the way that it really would.
Where code needs a value that does depend on a weight, it gets zeros.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spanwise.machine.attention import Capability, sdpa_scratch
from spanwise.patching import patched
from spanwise.planning.ledger import Ledger
from spanwise.torch_internals import TorchDispatchMode, parse_to, without_dispatch_modes
from spanwise.units import MiB

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
_IS_CUDA = inspect.getattr_static(torch.Tensor, "is_cuda")
LARGEST_VALUE = 64 * MiB
MOST_OPS = 15_000


class TooManyOps(Exception):
    """The model loops over the tokens in Python."""


@contextmanager
def ghostly(ledger: Ledger, capability: Capability, most_ops: int = MOST_OPS) -> Iterator[None]:
    with torch.no_grad(), _Shapes(ledger, most_ops), _Disguise(ledger, capability), _without_triton():
        yield


@contextmanager
def _without_triton() -> Iterator[None]:
    """A Triton kernel writes into tensors that its caller made, so on ghosts there is nothing for it to do."""

    def skipping(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            None if any(t.is_meta for t in deep_list((args, kwargs))) else run(*args, **kwargs)
        )

    with ExitStack() as stack:
        for module, name in (
            ("jit", "JITFunction"),
            ("interpreter", "InterpretedFunction"),
            ("autotuner", "Autotuner"),
        ):
            if kind := getattr(sys.modules.get(f"triton.runtime.{module}"), name, None):
                stack.enter_context(patched(kind, run=skipping(kind.run)))
        yield


def deep_map(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(deep_map(item, change) for item in value))
    if isinstance(value, list | tuple):
        return type(value)([deep_map(item, change) for item in value])
    if type(value) is dict:
        return {name: deep_map(item, change) for name, item in value.items()}
    return value


def deep_list(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    deep_map(value, found.append)
    return found


def _known(ghost: torch.Tensor) -> torch.Tensor | None:
    """A ghost's values. They ride on its storage, so its views have them too."""
    storage = getattr(ghost.untyped_storage(), "known", None)
    if storage is None:
        return None
    return torch.empty(0, dtype=ghost.dtype, device=CPU).set_(
        storage, ghost.storage_offset(), ghost.shape, ghost.stride()
    )


def _values(ghost: torch.Tensor) -> torch.Tensor:
    known = _known(ghost)
    return torch.zeros((), dtype=ghost.dtype, device=CPU).expand(ghost.shape) if known is None else known


def _teach(ghost: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    storage: Any = ghost.untyped_storage()
    storage.known = torch.empty(storage.nbytes(), dtype=torch.uint8, device=CPU).untyped_storage()
    _values(ghost).copy_(values)
    return ghost


def _ghost_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else _teach(torch.empty_like(tensor, device=META), tensor)


class _Shapes(TorchDispatchMode):
    def __init__(self, ledger: Ledger, most_ops: int) -> None:
        super().__init__()
        self._ledger, self._ops_left = ledger, most_ops

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise TooManyOps
        args, kwargs = deep_map((args, kwargs or {}), _ghost_of)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": META, "pin_memory": None}
        result = op(*args, **kwargs) if op.is_view else self._run(op, args, kwargs)
        for tensor in deep_list(result):
            self._ledger.record(tensor, made_from=args if op.is_view or op._schema.is_mutable else ())
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def for_real() -> Any:
            return op(
                *deep_map(args, _values), **deep_map(kwargs, _values) | ({"device": CPU} if "device" in kwargs else {})
            )

        inputs = deep_list((args, kwargs))
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        try:
            result = _shapes_of(op, args, kwargs)
        except (RuntimeError, NotImplementedError):  # the result's shape depends on the data
            return args[0] if op._schema.is_mutable else deep_map(for_real(), _ghost_of)

        outputs = deep_list(result)
        knowable = (
            all(hasattr(tensor.untyped_storage(), "known") for tensor in inputs)
            and all(tensor.nbytes <= LARGEST_VALUE for tensor in outputs)
            and torch.Tag.nondeterministic_seeded not in op.tags  # the user's random state is not ours to use
        )
        if knowable:
            with suppress(RuntimeError, IndexError):
                values = deep_list(for_real())
                if not op._schema.is_mutable:
                    for ghost, value in zip(outputs, values, strict=True):
                        _teach(ghost, value)
        elif op is aten.argmax.default:
            _teach(result, _values(result))  # the chosen token, which generate() needs in order to stop
        elif op is aten.topk.default and args[0].shape[:-1] == outputs[1].shape[:-1]:
            _teach(outputs[1], torch.arange(args[1], device=CPU))  # the worst routing: all to the same experts
        return result


def _shapes_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is aten.index.Tensor:  # a mask selects as many entries as it has true
        indices = []
        for index in args[1]:
            masks = index is not None and index.dtype == torch.bool
            chosen = torch.empty(int(_values(index).sum()), dtype=torch.long, device=META) if masks else None
            indices += [chosen] * index.dim() if masks else [index]
        return op(args[0], indices)
    if op.name() == "aten::_grouped_mm" and args[0].dim() == 2:  # whose meta kernel takes only bfloat16
        return args[0].new_empty(len(args[0]), args[1].shape[-1])
    return op(*args, **kwargs)


class _Disguise(TorchFunctionMode):
    """Hides the meta device from the model's code, and stands in for the kernels that a GPU has fused."""

    def __init__(self, ledger: Ledger, capability: Capability) -> None:
        super().__init__()
        self._ledger, self._capability = ledger, capability

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            result = func.__self__ is _IS_CUDA or func(*args)  # FlashAttention branches assert that
            return CPU if isinstance(result, torch.device) else result
        if name in ("cpu", "cuda"):
            return args[0]
        if name == "to":
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            return args[0].to(parse_to(*args[1:4], **options)[1] or args[0].dtype, copy=kwargs.get("copy", False))
        if name in ("tolist", "numpy", "__array__", "__format__") and args[0].is_meta:
            with without_dispatch_modes():
                return func(_values(args[0]).clone(), *args[1:], **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor") and not isinstance(args[-1], torch.Tensor):
            data = deep_map(args[-1], lambda item: self.__torch_function__(torch.Tensor.tolist, (), (item,)))
            return torch.tensor(data, dtype=kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None))
        if name == "_is_all_true":  # a distribution that checks its arguments
            return torch.tensor(True)
        if name == "rms_norm":
            return torch.empty_like(args[0])
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        return func(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))

    def _attention(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Fused kernels write their result in the query's layout, which decides whether the caller copies it."""
        same_size = query.shape[-1] == value.shape[-1]
        result = torch.empty_like(query) if same_size else query.new_empty(*query.shape[:-1], value.shape[-1])
        self._ledger.scratch(sdpa_scratch(self._capability, query, key, value, *args, **kwargs))
        return result

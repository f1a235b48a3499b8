"""Runs a model without its weights, and records what it would allocate.

A fake tensor is a meta tensor that claims to be on the CPU. Those that don't depend on a weight (ids, masks, positions,
pixels) also carry their values, so code that branches on them goes the way that it really would. Where code needs a
value that does depend on a weight, it gets zeros.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spanwise.hardware.attention import Capability, sdpa_scratch
from spanwise.patches import no_triton_on_fake_tensors
from spanwise.planning.tracing.allocations import AllocationTrace
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.torch_internals import TorchDispatchMode, parse_to, without_dispatch_modes
from spanwise.utils.units import MiB

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
_IS_CUDA = inspect.getattr_static(torch.Tensor, "is_cuda")
LARGEST_VALUE = 64 * MiB
MAX_OPS = 15_000


class TooManyOps(Exception):
    """The trace was given up, as for a model that loops over the tokens in Python."""


@contextmanager
def fake_tensor_mode(trace: AllocationTrace, capability: Capability, max_ops: int = MAX_OPS) -> Iterator[None]:
    with torch.no_grad(), _ShapeMode(trace, max_ops), _DeviceMode(trace, capability), no_triton_on_fake_tensors.held():
        yield


def _attached_values(fake: torch.Tensor) -> torch.Tensor | None:
    """A fake tensor's values, if they are known. They are attached to its storage, so its views have them too."""
    storage = getattr(fake.untyped_storage(), "known", None)
    if storage is None:
        return None
    return torch.empty(0, dtype=fake.dtype, device=CPU).set_(storage, fake.storage_offset(), fake.shape, fake.stride())


def _values(fake: torch.Tensor) -> torch.Tensor:
    known = _attached_values(fake)
    return torch.zeros((), dtype=fake.dtype, device=CPU).expand(fake.shape) if known is None else known


def _attach_values(fake: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    storage: Any = fake.untyped_storage()
    storage.known = torch.empty(storage.nbytes(), dtype=torch.uint8, device=CPU).untyped_storage()
    _values(fake).copy_(values)
    return fake


def _as_fake(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else _attach_values(torch.empty_like(tensor, device=META), tensor)


class _ShapeMode(TorchDispatchMode):
    """Runs each op for its shapes alone, and for its values too where those of all its inputs are known."""

    def __init__(self, trace: AllocationTrace, max_ops: int) -> None:
        super().__init__()
        self._trace, self._ops_left = trace, max_ops

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise TooManyOps
        args, kwargs = map_leaves((args, kwargs or {}), _as_fake)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": META, "pin_memory": None}
        result = op(*args, **kwargs) if op.is_view else self._run(op, args, kwargs)
        for tensor in leaves(result):
            self._trace.record(tensor, made_from=args if op.is_view or op._schema.is_mutable else ())
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def for_real() -> Any:
            return op(
                *map_leaves(args, _values),
                **map_leaves(kwargs, _values) | ({"device": CPU} if "device" in kwargs else {}),
            )

        inputs = list(leaves((args, kwargs)))
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        try:
            result = _shapes_of(op, args, kwargs)
        except (RuntimeError, NotImplementedError):  # the result's shape depends on the data
            return args[0] if op._schema.is_mutable else map_leaves(for_real(), _as_fake)

        outputs = list(leaves(result))
        knowable = (
            all(hasattr(tensor.untyped_storage(), "known") for tensor in inputs)
            and all(tensor.nbytes <= LARGEST_VALUE for tensor in outputs)
            and torch.Tag.nondeterministic_seeded not in op.tags  # the user's random state is not ours to use
            and not (op is aten.empty.memory_format and result.is_floating_point() and result.nbytes > MiB)  # garbage
        )
        if knowable:
            with suppress(RuntimeError, IndexError):
                values = list(leaves(for_real()))
                if not op._schema.is_mutable:
                    for fake, value in zip(outputs, values, strict=True):
                        _attach_values(fake, value)
        elif op is aten.argmax.default:
            _attach_values(result, _values(result))  # the chosen token, which generate() needs in order to stop
        elif op is aten.topk.default and args[0].shape[:-1] == outputs[1].shape[:-1]:
            _attach_values(outputs[1], torch.arange(args[1], device=CPU))  # the worst routing: all to the same experts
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


class _DeviceMode(TorchFunctionMode):
    """Hides the meta device from the model's code, and imitates the memory use of a GPU's fused kernels."""

    def __init__(self, trace: AllocationTrace, capability: Capability) -> None:
        super().__init__()
        self._trace, self._capability = trace, capability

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
            data = map_leaves(args[-1], lambda item: self.__torch_function__(torch.Tensor.tolist, (), (item,)))
            return torch.tensor(data, dtype=kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None))
        if name == "_is_all_true":  # a distribution that checks its arguments
            return torch.tensor(True)
        if name == "rms_norm":
            return torch.empty_like(args[0])
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        return func(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))

    def _attention(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """SDPA. Fused kernels write their result in the query's layout, which decides whether the caller copies it."""
        same_size = query.shape[-1] == value.shape[-1]
        result = torch.empty_like(query) if same_size else query.new_empty(*query.shape[:-1], value.shape[-1])
        self._trace.scratch(sdpa_scratch(self._capability, query, key, value, *args, any_length=True, **kwargs))
        return result

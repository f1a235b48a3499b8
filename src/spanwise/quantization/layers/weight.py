"""The `weight` of a packed layer. Reading it expands it, and a write to it or to a view unpacks the layer.

All of a layer's views that are alive share one expansion. A write goes to that, which then becomes the layer's weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.torch_internals import READS_NO_VALUES, describe_op, without_subclasses

_ABOUT_THE_TENSOR = READS_NO_VALUES | {"__get__", "element_size", "is_complex", "is_contiguous", "requires_grad_"}
_VIEW_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real"})
# These hand out the memory itself, and nothing would see a write to it.
_ADDRESSES = frozenset({"data_ptr", "untyped_storage", "storage"})
_ARRAYS = frozenset({"numpy", "__array__"})
_EXPORTS = frozenset({"__dlpack__", "__cuda_array_interface__"})
_COPIES = frozenset({"__deepcopy__", "__reduce_ex__", "__repr__"})  # which look at the class
_share_memory: Any = torch._C._is_alias_of  # type: ignore[attr-defined]


class LazyWeight(Tensor):
    """Its shape, dtype and device cost nothing. So do its `data` and `detach()`."""

    layer: Any
    is_detached: bool
    kept: Tensor | None = None  # the values, once their address or their gradient has been asked for

    def __new__(cls, layer: Any, like: tuple[Any, torch.dtype, torch.device], is_detached: bool = False) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, like[0], dtype=like[1], device=like[2])
        weight.layer, weight.is_detached = layer, is_detached
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, attribute = kwargs or {}, describe_op(func)[0], _attribute(func)
        first: Any = args[0] if args else None
        if name in ("embedding", "__getitem__") and (rows := _looked_up(name, args, kwargs)) is not None:
            return rows
        if isinstance(first, cls):
            if name == "detach" or (name, attribute) == ("__get__", "data"):
                return cls(first.layer, (first.shape, first.dtype, first.device), is_detached=True)
            trains = _turns_gradient_on(func, args, kwargs)
            if trains or (name, attribute) == ("__set__", "data"):
                _unpack(first.layer)
            elif _is_packed(first.layer) and name in _ABOUT_THE_TENSOR | {"__set__"} and not _reads_memory(func):
                with without_subclasses():
                    return func(*args, **kwargs)
            if trains or name in _ADDRESSES:
                first.kept = first.resolved()
        return _run_watching(func, args, kwargs, lambda weight: weight.resolved(), cls)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, such as TorchScript's."""
        kwargs = kwargs or {}
        for weight in leaves((args, kwargs), cls):
            if op.is_view or _is_written(weight, op, args, kwargs):
                _unpack(weight.layer)
        args, kwargs = map_leaves((args, kwargs), cls.resolved, cls)
        return op(*args, **kwargs)

    def resolved(self) -> Tensor:
        if self.kept is not None:
            return self.kept
        if _is_packed(self.layer):
            return self.layer.expansion()
        return self.layer.weight.detach() if self.is_detached else self.layer.weight


class _View(Tensor):
    """An ordinary view of a layer's expansion, whose writes are noticed."""

    layer: Any
    expansion: Tensor  # which lives as long as any view does

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(view: Tensor) -> Tensor:
            with without_subclasses():
                return view.as_subclass(Tensor)

        if LazyWeight in types:
            return NotImplemented
        if describe_op(func)[0] in _COPIES or any(kind not in (cls, Tensor, torch.nn.Parameter) for kind in types):
            return _run_watching(func, args, kwargs or {}, plain, cls)
        with without_subclasses():
            return _run_watching(func, args, kwargs or {}, lambda view: view, cls)


def _run_watching(func: Any, args: Any, kwargs: dict[str, Any], resolve: Callable[[Any], Tensor], kind: type) -> Any:
    """Run an op on the values of its operands of that `kind`. Unpack the layers that it writes to. Mark its views."""
    name, writes_first = describe_op(func)
    weights = {id(weight): weight for weight in leaves((args, kwargs), kind)}
    for weight in leaves((args or [*kwargs.values()])[:1] if writes_first else kwargs.get("out"), kind):
        _unpack(weight.layer)
    values = {key: resolve(weight) for key, weight in weights.items()}
    watched = {key: write_count(values[key]) for key, weight in weights.items() if _is_packed(weight.layer)}
    args, kwargs = map_leaves((args, kwargs), lambda weight: values[id(weight)], kind)
    result = func(*args, **kwargs)
    for key, version in watched.items():
        if write_count(values[key]) != version or {name, _attribute(func)} & _EXPORTS:
            _unpack(weights[key].layer)
    if name in _ARRAYS and watched and result.base is not None:
        result.flags.writeable = False

    def marked(tensor: Tensor) -> Tensor:
        for key, weight in weights.items():
            if tensor is values[key] and (kind is _View or name == "requires_grad_"):
                return weight
            if type(tensor) is Tensor and _is_packed(weight.layer) and _share_memory(tensor, values[key]):
                view = tensor.as_subclass(_View)
                view.layer, view.expansion = weight.layer, weight.expansion if kind is _View else values[key]
                return view
        return tensor

    return map_leaves(result, marked, within=(tuple, list))


def _looked_up(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The rows of a packed embedding that a call asks for, if that is all it does. No other row is expanded."""
    table = next(leaves((args, kwargs), LazyWeight))
    if not hasattr(table.layer, "look_up") or table.kept is not None or kwargs.get("max_norm") is not None:
        return None
    if name == "embedding":
        return table.layer.look_up(next(each for each in leaves((args, kwargs)) if each is not table))
    row, *columns = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
    if table.is_detached or type(row) is not int:
        return None
    with torch.inference_mode():  # it is no view, so PyTorch is to refuse a write to it
        return table.layer.look_up(torch.full((), range(len(table))[row], device=table.device))[tuple(columns)]


def _is_packed(layer: Any) -> bool:
    return hasattr(layer, "unpack_for_writing")


def _unpack(layer: Any) -> None:
    if _is_packed(layer):
        layer.unpack_for_writing()


def write_count(tensor: Tensor) -> int:
    """Counts the writes to a tensor, also by ops whose names don't tell, such as `relu(inplace=True)`."""
    return 0 if tensor.is_inference() else tensor._version


def _attribute(func: Any) -> str:
    """The name of the property that `func` gets or sets, if it does."""
    owner = getattr(func, "__self__", None) if describe_op(func)[0] in ("__get__", "__set__") else None
    return getattr(getattr(owner, "fget", owner), "__name__", "")


def _reads_memory(func: Any) -> bool:
    return _attribute(func) in _VIEW_ATTRIBUTES | _EXPORTS


def _turns_gradient_on(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = describe_op(func)[0]
    sets = name == "requires_grad_" or (name, _attribute(func)) == ("__set__", "requires_grad")
    return sets and bool([*args[1:], *kwargs.values(), True][0])


def _is_written(weight: Tensor, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return any(each is weight for each in leaves(written))

"""Runs a step's norms, RoPE and gated activations as one kernel each, wherever the model's code for them traces."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from spanwise import verify
from spanwise.kernels.rowwise.program import (
    Code,
    Launches,
    Mispredicted,
    Trace,
    example_layout,
    kind_of,
    launches_for,
    layout_of,
)
from spanwise.kernels.rowwise.symbolic import Untraceable
from spanwise.kernels.rowwise.watcher import Watcher
from spanwise.planning.blocks import find_blocks
from spanwise.quantization.layers.experts import is_experts
from spanwise.utils.rebinding import with_globals
from spanwise.worker.replacements import Replacement, Replacements

NAME = "fusion of small ops"
_MOST_TRACES = 16  # of one function. More would mean that its state changes all the time
_RECENT_LAYOUTS = 16
_GATE = "_apply_gate"  # what each of transformers' kernels for experts calls between its two products

# What the proofs have found: for each program and example, the order of the axes in the own code's results.
_orders: WeakKeyDictionary[Replacements, dict[Any, Any]] = WeakKeyDictionary()


def fuse_small_ops(model: nn.Module, replacements: Replacements) -> None:
    """For the modules inside the blocks, and those outside that have no children, such as the final norm."""
    inner = {module for block in find_blocks(model) for module in block.module.modules()}
    fuse_modules((each for each in model.modules() if each in inner or not [*each.children()]), replacements)


def fuse_modules(modules: Iterable[nn.Module], replacements: Replacements) -> None:
    """Each is traced at its first call in a step. A method that has been overridden already is left as it is."""
    for module in modules:
        name = _GATE if is_experts(module) else "forward"
        method = getattr(type(module), name, None)
        is_one_op = hasattr(module, "out_features") or getattr(method, "__module__", "torch.").startswith("torch.")
        if not (is_one_op or name in vars(module)):
            _FusedMethod(module, name, replacements)


def fused(function: Callable[..., Any], replacements: Replacements) -> Callable[..., Any]:
    """For a formula of Spanwise's own, which depends on nothing but its arguments."""
    return _Fused(lambda _: function, function, replacements)


class _Fused:
    """Stands for one function of a model's. A call runs its program if that has been proved, and otherwise `own`."""

    def __init__(self, code: Code, own: Callable[..., Any], replacements: Replacements) -> None:
        self._code, self._own, self._replacements = code, own, replacements
        self._orders = _orders.setdefault(replacements, {})
        self._traces: dict[Any, Trace] = {}  # by the arguments' kinds
        self._recent: dict[Any, tuple[Trace, Launches | None]] = {}  # by their layouts
        self._traces_left = _MOST_TRACES
        self.has_given_up = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        try:
            key = (*map(layout_of, values), *kwargs)
            found = self._recent.get(key)
            trace, launches = found if found and found[0].holds() else self._prepare(key, args, kwargs)
            if launches:
                return launches((*values, *trace.weights), trace.layers)
        except Untraceable:
            self.has_given_up |= not self._traces
        except Mispredicted:
            self._traces, self._recent, self._traces_left, self.has_given_up = {}, {}, 0, True
        return self._own(*args, **kwargs)

    def _prepare(self, key: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Trace, Launches | None]:
        layouts = key[: len(args) + len(kwargs)]
        trace = self._trace((*map(kind_of, layouts), *kwargs), args, kwargs)
        if len(self._recent) >= _RECENT_LAYOUTS:
            self._recent.clear()
        self._recent[key] = trace, None
        self._recent[key] = trace, self._proved(trace, (*layouts, *trace.weight_layouts))
        return self._recent[key]

    def _trace(self, kinds: Any, args: Any, kwargs: dict[str, Any]) -> Trace:
        if (known := self._traces.get(kinds)) and known.holds():
            return known
        if not self._traces_left:
            raise Untraceable
        self._traces_left -= 1
        try:
            self._traces[kinds] = Trace(self._code, args, kwargs)
        except Exception as error:  # code that does anything else fails on the stand-ins in any way
            raise Untraceable from error
        return self._traces[kinds]

    def _proved(self, trace: Trace, layouts: tuple[Any, ...]) -> Launches | None:
        variant = trace.program, (examples := tuple(map(example_layout, layouts)))
        if variant not in self._orders:
            device = launches_for(trace.program, layouts).device  # which raises for layouts that no kernel takes
            if not self._replacements.proves(NAME, device, variant, partial(self._check, trace, examples)):
                return None
        return launches_for(trace.program, layouts, self._orders[variant])

    def _check(self, trace: Trace, examples: tuple[Any, ...]) -> str | None:
        pairs, orders = trace.try_out(examples)
        for actual, expected in pairs:
            ours, theirs = (each.cpu().nan_to_num(0, 0, 0) for each in (actual, expected))
            if actual.dtype != expected.dtype or not verify.matches(ours, theirs, trace.coarsest_dtype):
                return "gave wrong numbers"
        self._orders[trace.program, examples] = orders
        return None


class _FusedMethod(Replacement):
    """The whole method is fused if it traces. Otherwise the functions that it calls may be, as attention's RoPE is."""

    is_fusion = True

    def __init__(self, module: nn.Module, name: str, replacements: Replacements) -> None:
        super().__init__(module, name, replacements)
        self._whole = _Fused(lambda watcher: watcher.attribute(module, name), self._with_helpers, replacements)
        self._helpers: dict[Any, _Fused] = {}
        self._method: Any = None
        self._rebound: Any = None

    def in_step(self, /, *args: Any, **kwargs: Any) -> Any:
        result = (self._with_helpers if self._whole.has_given_up else self._whole)(*args, **kwargs)
        is_useless = self._whole.has_given_up and all(each.has_given_up for each in self._helpers.values())
        if is_useless and vars(self.module).get(self.__name__) is self:
            self.remove()
        return result

    def _with_helpers(self, /, *args: Any, **kwargs: Any) -> Any:
        if (method := getattr(type(self.module), self.__name__)) is not self._method:
            self._method, self._rebound = method, with_globals(method, self._helper)
        return self._rebound(self.module, *args, **kwargs)

    def _helper(self, name: str, value: Any) -> Any:
        """A function that takes any keywords is no formula, and may be one that is passed on and compared."""
        is_function = type(value) is FunctionType and not value.__code__.co_flags & inspect.CO_VARKEYWORDS
        if not (is_function or (isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"))):
            return value
        if value not in self._helpers:
            function = value if is_function else _function_in(value, self.module)
            code = partial(Watcher.watched, value=function)
            self._helpers[value] = _Fused(code, value, self.replacements)
        return value if (helper := self._helpers[value]).has_given_up else helper


def _function_in(wrapper: nn.Module, caller: nn.Module) -> Any:
    """If the `kernels` package is installed, it makes a module of RoPE. None if a kernel of its own has taken over."""
    wrappers = wrapper, *getattr(caller, "_kernel_funcs", {}).values()
    if any("forward" in vars(each) for each in wrappers):
        return None
    return inspect.getclosurevars(type(wrapper).forward).nonlocals.get("func")

"""Runs a recurrent layer's own code with fused kernels in place of the functions that it calls for its states.

In a step with draft tokens, the state after each token is kept. A kernel stores those itself, and transformers' code
gives them when the cache asks. The few layers that can do neither are called token by token.
"""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.kernels.recurrent import convolution, delta_rule, gates, scan
from spanwise.kernels.recurrent.proof import Comparisons, Original
from spanwise.kernels.recurrent.states import kernel_keeps_states, takes_stored_states, verifies_drafts
from spanwise.runtime.hooks import MethodHook
from spanwise.utils.nested import map_leaves
from spanwise.utils.rebinding import with_globals
from spanwise.utils.scoped import patched, scoped_value
from spanwise.worker.cache.views import DynamicCacheView, current_view
from spanwise.worker.fusion import fused
from spanwise.worker.replacements import Replacement, Replacements

# Each of transformers' families has its own copies of these functions. A name only says which proof to try.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": convolution.stand_in,
    "torch_chunk_gated_delta_rule": delta_rule.stand_in,
    "torch_recurrent_gated_delta_rule": delta_rule.stand_in,
    "chunk_kimi_delta_attention": delta_rule.stand_in,
    "recurrent_kimi_delta_attention": delta_rule.stand_in,
    "mamba_scan_forward": scan.MAMBA.stand_in,
    "mamba2_scan_forward": scan.MAMBA2.stand_in,
}
# A step with draft tokens must give what decode steps would, so it has their function in place of the chunked one.
_DECODE_FORMS = {
    "torch_chunk_gated_delta_rule": "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention": "recurrent_kimi_delta_attention",
}


def fuse_recurrences(model: nn.Module, replacements: Replacements) -> None:
    """A module whose `forward` another library has replaced is left as it is."""
    for module in model.modules():
        names = _names_in_forward(module)
        if "forward" not in vars(module) and not _STAND_INS.keys().isdisjoint(names):
            _FusedRecurrence(module, "forward", replacements)
        if "update_recurrent_state" in names and "get_recurrent_states_to_keep" not in names:
            _TokenByToken(module, "forward", torch.device("meta"))


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that its code uses."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


class _TokenByToken(MethodHook):
    """For a layer whose code gives only its last state. In a step with drafts it gets one call for each token."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        view = next((each for each in (*args, *kwargs.values()) if isinstance(each, DynamicCacheView)), None)
        if view is None or not view.access.keeps_every_state:
            return self.__wrapped__(*args, **kwargs)
        shape, results = (len(view.access.metadata.rows), view.access.count), []

        def part(token: int, tensor: Tensor) -> Tensor:
            return tensor[:, token : token + 1] if tensor.shape[:2] == shape else tensor

        for token in range(view.access.count):
            own, named = map_leaves((args, kwargs), partial(part, token))
            with view.only_token(token):
                results.append(self.__wrapped__(*own, **named))
        if isinstance(results[0], tuple):
            return tuple(torch.cat(pieces, dim=1) for pieces in zip(*results, strict=True))
        return torch.cat(results, dim=1)


class _FusedRecurrence(Replacement):
    def in_step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Watching for the gates takes the host longer than launching them, so it pays only in a graph."""
        view = current_view.get()
        is_captured = view is not None and view.access.metadata.is_captured
        with (
            scoped_value(takes_stored_states, True),
            scoped_value(kernel_keeps_states, self._has_delta_rule),
            self._postponing if is_captured else nullcontext(),
        ):
            return self._forward(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_forward", "_postponing", "_fused")}

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        return with_globals(type(self.module).forward, self._substitute)

    @cached_property
    def _has_delta_rule(self) -> bool:
        return not _DECODE_FORMS.keys().isdisjoint(_names_in_forward(self.module))

    @cached_property
    def _postponing(self) -> gates.PostponingMode:
        return gates.PostponingMode(
            {size for each in self.module.parameters(recurse=False) for size in each.shape[-1:]}
        )

    @cached_property
    def _fused(self) -> Callable[[Hashable], Callable[..., Any]]:
        """Gives the kernel for some formulas."""
        return cache(lambda formulas: fused(partial(gates.evaluate, formulas), self.replacements))

    def _substitute(self, function: str, own: Any) -> Any:
        return partial(self._call, function, own) if function in _STAND_INS else own

    def _call(self, function: str, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in _DECODE_FORMS and verifies_drafts(kwargs.get("initial_state")):
            function = _DECODE_FORMS[function]
            own = inspect.unwrap(type(self.module).forward).__globals__[function]
        with patched(self._postponing, widths=()):
            if postponed := {name: each for name, each in kwargs.items() if isinstance(each, gates.Postponed)}:
                formulas, inputs = gates.formulas_of([*postponed.values()])
                kwargs.update(zip(postponed, self._fused(formulas)(*inputs), strict=True))
            return _STAND_INS[function](Original(own, partial(self._proves, function)), *args, **kwargs)

    def _proves(
        self, function: str, name: str, like: Tensor, variant: Hashable, run: Callable[[], Comparisons]
    ) -> bool:
        """`like` is an input, whose dtype says how much rounding is allowed."""

        def check() -> str | None:
            agree = (ours.dtype == own.dtype and verify.matches(ours, own, like.dtype) for ours, own in run())
            return None if all(agree) else "gave other numbers than the model's own code"

        key: tuple[Any, ...] = type(self.module), function, variant
        return self.replacements.proves(name, like.device, key, check)

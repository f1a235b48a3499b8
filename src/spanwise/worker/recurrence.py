"""Runs a recurrent layer's own code with fused kernels in place of the functions that it calls for its states."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor, nn

from spanwise import verify
from spanwise.kernels.recurrent import convolution, delta_rule, gates, scan
from spanwise.kernels.recurrent.proof import Comparisons, Original
from spanwise.kernels.recurrent.states import takes_stored_states
from spanwise.utils.rebinding import with_globals
from spanwise.utils.scoped import patched, scoped_value
from spanwise.worker.cache.views import current_view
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


def fuse_recurrences(model: nn.Module, replacements: Replacements) -> None:
    """A module whose `forward` another library has replaced is left as it is."""
    for module in model.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "forward" not in vars(module) and not _STAND_INS.keys().isdisjoint(code.co_names):
            _FusedRecurrence(module, "forward", replacements)


class _FusedRecurrence(Replacement):
    def in_step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Watching for the gates takes the host longer than launching them, so it pays only in a graph."""
        view = current_view.get()
        is_captured = view is not None and view.access.metadata.is_captured
        with scoped_value(takes_stored_states, True), self._postponing if is_captured else nullcontext():
            return self._forward(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_forward", "_postponing", "_fused")}

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        return with_globals(type(self.module).forward, self._substitute)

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

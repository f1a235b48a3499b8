"""The one way to put a fast path in the place of a module's method, for the engine's steps alone.

Outside a step the model's own code runs, which is what the start-up trial compares with. Each kernel proves itself
where it is first needed. The trial then covers them all together, and turns them off if it passes only without them.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from spanwise import verify
from spanwise.utils.override import Override
from spanwise.worker.cache.views import current_view
from spanwise.worker.graphs.recorder import unrecorded


class Replacements:
    """What one process knows of its part of a model. In `collective_rpc`, each rank gets its own."""

    def __init__(self, is_on: bool = True) -> None:
        self.is_on = is_on
        self.verifier = verify.Verifier()
        self._proved: dict[tuple[str, torch.device, Hashable], bool] = {}

    @property
    def in_use(self) -> set[tuple[str, str]]:
        return {(name, str(device)) for (name, device, _), passed in self._proved.items() if passed and self.is_on}

    def proves(self, name: str, device: torch.device, variant: Hashable, check: verify.Check) -> bool:
        """Whether this variant of a kernel may be used. It is checked once, outside any graph."""
        key = name, device, variant
        if key not in self._proved:
            with unrecorded():
                self._proved[key] = self.verifier.passes(name, device, check)
        return self._proved[key]


class Replacement(Override):
    """A subclass defines `in_step`, which falls back on `__wrapped__` for whatever it hasn't proved."""

    def __init__(self, module: nn.Module, name: str, replacements: Replacements) -> None:
        super().__init__(module, name)
        self.replacements = replacements

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_view.get() is None or not self.replacements.is_on or torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self.in_step(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model runs its own code."""
        state = {"module": self.module, "__name__": self.__name__, "function": None, "replaced": self.replaced}
        return object.__new__, (Override,), state

    def in_step(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
